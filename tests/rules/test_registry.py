"""Users' rules."""

import pytest
import torch
from torch import nn

import jupyter_rnnprof as rp
from tests.profiling import FEATURES, POSITIONS, ROWS, WIDTH, floats, profiled

pytestmark = pytest.mark.usefixtures("own_rules")


@torch.library.custom_op("rnnprof_tests::scan", mutates_args=())
def scan(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(1)


class Scan(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(FEATURES, FEATURES)

    def forward(self, x, scale=1.0):
        return scan(x) * scale + self.inner(x)


class SubScan(Scan):
    pass


LINEAR = ROWS * WIDTH * FEATURES * FEATURES


def test_an_unknown_operator_is_listed_until_it_has_a_rule():
    assert profiled(Scan(), floats()).uncounted == {"rnnprof_tests.scan": 1}
    rp.register_rule(scan)(lambda operator, inputs, output: output.numel())
    run = profiled(Scan(), floats())
    assert (run.uncounted, run.forward.macs) == ({}, LINEAR + ROWS * WIDTH * FEATURES)


def test_a_class_rule_replaces_what_runs_inside_and_is_inherited():
    @rp.register_rule((Scan, nn.Mish))
    def cost(layer, inputs, output):
        return 7 * inputs[0].size(0) * inputs[0].size(1)

    run = profiled(nn.Sequential(SubScan(), nn.Mish()), floats())
    assert (run.forward.macs, run.forward.useful_macs, run.uncounted) == (14 * ROWS * WIDTH, 14 * POSITIONS, {})
    assert [layer.formula for layer in run.layers] == ["0", "7*B*T", "0", "7*B*T"]


def test_keywords_reach_a_rule_in_their_places_and_a_pair_gives_backward():
    rp.register_rule(Scan)(lambda layer, inputs, output: (int(inputs[1]), 11))
    run = profiled(Scan(), scale=5.0, x=floats(), backward=True)
    assert (run.forward.macs, run.backward.macs) == (5, 11)


def test_a_second_rule_is_refused_unless_it_asks_to_replace():
    rp.register_rule(Scan)(lambda *call: 1)
    with pytest.raises(ValueError, match="Scan already has a rule"):
        rp.register_rule(Scan)(lambda *call: 2)
    with pytest.raises(ValueError, match=r"aten\.mm already has a rule"):
        rp.register_rule(torch.ops.aten.mm.default)(lambda *call: 2)
    rp.register_rule(Scan, replace=True)(lambda *call: 3)
    assert profiled(Scan(), floats()).forward.macs == 3


def test_running_a_cell_again_or_editing_it_is_no_trap():
    scope = {"rp": rp, "Scan": Scan, "__name__": "__main__"}
    for name, macs in (("cell 1", 1), ("cell 1", 1), ("cell 2", 2)):
        exec(compile(f"@rp.register_rule(Scan)\ndef cost(*call): return {macs}", name, "exec"), scope)
    assert profiled(Scan(), floats()).forward.macs == 2


def test_a_rule_for_one_of_torchs_operators_applies_inside_any_function():
    rp.register_rule(torch.ops.aten._softmax)(lambda operator, inputs, output: output.numel())
    rp.register_rule(torch.ops.aten.addmm, replace=True)(lambda *call: 1000)
    assert profiled(nn.Sequential(nn.Linear(2, 3), nn.Softmax(1)), torch.randn(5, 2)).forward.macs == 1015


@pytest.mark.parametrize("rule", [lambda *call: 1 / 0, lambda *call: -1, lambda *call: "many"])
def test_a_rule_that_fails_leaves_its_layer_uncounted_and_says_so(rule):
    rp.register_rule(Scan)(rule)
    run = profiled(Scan(), floats())
    assert run.uncounted == {"Scan": 1}
    assert "The rule for Scan failed" in run.notes[0]


@pytest.mark.parametrize("target", ["LSTM", int, nn.ReLU(), ()])
def test_only_classes_and_operators_take_rules(target):
    with pytest.raises(ValueError, match="Pass "):
        rp.register_rule(target)
