import pytest
from IPython.core.error import UsageError

from jupyter_rnnprof.jupyter.flags import parse


def test_without_flags_it_compares_for_three_seconds():
    flags = parse("")
    assert (flags.output, flags.lengths, flags.pad_id, flags.compare, flags.budget) == (None, None, None, True, 3.0)


@pytest.mark.parametrize(
    ("typed", "expression"),
    [
        ("lengths", "lengths"),
        ('batch["the sizes"]', 'batch["the sizes"]'),
        ("(ids != 0).sum(1)", "(ids != 0).sum(1)"),
        ("[5, 3, 2]", "[5, 3, 2]"),
        ("'sizes[:, -1]'", "sizes[:, -1]"),
        ("\"batch['#']\"", "batch['#']"),
    ],
)
def test_an_expression_is_taken_as_typed(typed, expression):
    flags = parse(f"--lengths {typed} -o run --budget=0.5  # a comment's fine")
    assert (flags.lengths, flags.output, flags.budget) == (expression, "run", 0.5)


def test_a_pad_id_may_be_negative():
    assert parse("--pad-id -100").pad_id == "-100"


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("run", "unrecognized arguments: run"),
        ("--no-comp", "unrecognized arguments"),
        ("-o", "expected one argument"),
        ("-o run.json", "not a variable name"),
        ("-o class", "not a variable name"),
        ("--lengths", "expected at least one argument"),
        ("--lengths a b", "not a Python expression"),
        ("--lengths 'open", "not a Python expression"),
        ("--skip -1", "whole number of 0 or more"),
        ("--steps 0", "whole number above 0"),
        ("--budget 0", "above 0"),
        ("--budget nan", "above 0"),
        ("--budget inf", "above 0"),
        ("--record-steps 2", "Add --record PATH"),
        ("--record file --record-steps 0", "whole number above 0"),
        ("--record file --record-limit -1", "above 0"),
        ("--help", "was not run"),
    ],
)
def test_a_wrong_flag_is_named_above_the_usage(line, reason):
    with pytest.raises(UsageError, match=f"{reason}.*\nusage: %%rnnprof"):
        parse(line)
