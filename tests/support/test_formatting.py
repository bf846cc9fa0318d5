import pytest

from jupyter_rnnprof.support import formatting

FORMATS = [
    formatting.compact,
    formatting.flops,
    formatting.macs_as_flops,
    formatting.size,
    formatting.rate,
    formatting.seconds,
]


@pytest.mark.parametrize("formatted", [*FORMATS, formatting.percent, formatting.ratio])
@pytest.mark.parametrize("value", [None, float("nan"), float("inf")])
def test_unknown_is_never_a_number(formatted, value):
    assert formatted(value) == "unknown"


@pytest.mark.parametrize(
    ("formatted", "value", "text"),
    [
        (formatting.flops, 0, "0 FLOP"),
        (formatting.flops, 999, "999 FLOP"),
        (formatting.flops, 149_760, "150 kFLOP"),
        (formatting.flops, 999_700, "1.00 MFLOP"),
        (formatting.macs_as_flops, 620_000_000, "1.24 GFLOP"),
        (formatting.count, 149_760, "149,760"),
        (formatting.compact, 12_500, "12.5k"),
        (formatting.size, 3 * 2**19, "1.50 MiB"),
        (formatting.rate, 9.996, "10.0 positions/s"),
        (formatting.seconds, 0.00084, "840 µs"),
        (formatting.seconds, 0.9999, "1.00 s"),
        (formatting.seconds, 270, "4.50 min"),
        (formatting.seconds, 259_200, "3.00 days"),
        (formatting.ratio, 1.054, "1.05×"),
        (formatting.ratio, 18.7, "19×"),
        (formatting.ratio, 0.004, "0.004×"),
        (formatting.flop_unit, 2.5e9, (10**9, "GFLOP")),
        (formatting.flop_unit, 0, (1, "FLOP")),
    ],
)
def test_figures_keep_three_digits_in_the_nearest_unit(formatted, value, text):
    assert formatted(value) == text


def test_only_none_and_all_round_to_none_and_all():
    shares = [0, 1e-9, 0.035, 0.42, 0.996, 1 - 1e-9, 1]
    assert [formatting.percent(each) for each in shares] == ["0%", "<0.1%", "3.5%", "42%", "99.6%", ">99.9%", "100%"]


def test_control_characters_are_spelled_out():
    assert formatting.printable("é\x1b[2J\n\u202e層") == "é\\x1b[2J\\n\\u202e層"
