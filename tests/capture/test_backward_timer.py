"""Each layer's backward time, on a machine whose clocks move only in nodes of known lengths."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jupyter_rnnprof as rp
from jupyter_rnnprof.capture import backward_timer
from jupyter_rnnprof.capture.hooks import node_makers
from jupyter_rnnprof.session import Session
from jupyter_rnnprof.support import torch_internals
from tests.capture.ledger.virtual_machine import CPU, GPU, MPS, VirtualMachine, placed
from tests.profiling import LENGTHS, Tagger, ids


@pytest.fixture
def machine(monkeypatch):
    return VirtualMachine(monkeypatch)


class Work(torch.autograd.Function):
    @staticmethod
    def forward(context, x, work):
        context.work = work
        context.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        context.work()
        return gradient * x, None


def taking(machine, seconds, x, device=CPU):
    return Work.apply(x, lambda: machine.work(seconds, device))


class Slow(nn.Linear):
    def __init__(self, machine, backward, forward=0, device=CPU):
        super().__init__(2, 2)
        self.machine, self.backward, self.seconds, self.place = machine, backward, forward, device

    def forward(self, x):
        self.machine.work(self.seconds, self.place)
        return taking(self.machine, self.backward, super().forward(placed(x, self.place)), self.place)


class Around(nn.Module):
    """Its own code is ``body(self, x)``."""

    def __init__(self, body, **layers):
        super().__init__()
        self.body = body
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.body(self, x)


def batch():
    return torch.ones(1, 2, requires_grad=True)


def watched(step, steps=1):
    session = Session()
    session.start()
    try:
        for _ in range(steps):
            step()
    finally:
        session.stop()
    result = session.snapshot()
    assert result.failure is None
    return result


def times(result):
    """By the last part of each name; the model's own is under ""."""
    return {layer.name.partition(".")[2]: layer.backward_seconds for layer in result.layers}


@pytest.mark.parametrize("device", [CPU, GPU], ids=str)
def test_each_layer_gets_its_own_nodes_and_a_loss_outside_gets_none(machine, device):
    def body(self, x):
        shared = taking(machine, 1000, self.a(x), device)
        return self.a(self.b(shared)) + self.c(shared) + self.unused(x).detach()

    layers = {name: Slow(machine, seconds, 7, device) for name, seconds in {"a": 1, "b": 10, "c": 100}.items()}
    model = Around(body, **layers, unused=Slow(machine, 5, 7, device))
    result = watched(lambda: taking(machine, 10_000, model(batch()), device).sum().backward(), 2)
    assert times(result) == {"": 2000, "a": 4, "b": 20, "c": 200, "unused": 0}
    assert result.timing.backward == 22_224
    assert machine.waits == [GPU] * (device == GPU)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_s_recomputation_goes_to_the_layers_that_it_calls_again(machine, reentrant):
    def block(x):
        machine.work(5000)
        return model.b(model.a(x))

    def body(self, x):
        return self.c(checkpoint(block, x, use_reentrant=reentrant))

    model = Around(body, a=Slow(machine, 1, 10), b=Slow(machine, 2, 200), c=Slow(machine, 4, 70))
    result = watched(lambda: model(batch()).sum().backward())
    assert times(result) == {"": 5000 * reentrant, "a": 11, "b": 202, "c": 4}
    assert result.timing.backward == 5217
    assert "__enter__" not in vars(torch_internals.Recomputation)


def test_a_pass_for_some_gradients_only_times_the_nodes_that_ran(machine):
    def body(self, x):
        hidden = self.b(x)
        return taking(machine, 10, hidden) + self.a(x) + taking(machine, 100, self.b(x)) * taking(machine, 1000, x * 2)

    model = Around(body, a=Slow(machine, 1), b=Slow(machine, 2))
    result = watched(lambda: torch.autograd.grad(model(batch()).sum(), model.b.weight))
    assert times(result) == {"": 110, "a": 0, "b": 4}


def test_the_nodes_that_a_gradient_penalty_makes_are_their_layer_s(machine):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: taking(machine, 30, gradient))

    def step():
        (slope,) = torch.autograd.grad(model(x := batch()).sum(), x, create_graph=True)
        slope.sum().backward()

    model = nn.Sequential(Around(lambda _, x: Twice.apply(x)), nn.Linear(2, 2))
    assert [layer.backward_seconds for layer in watched(step, 8).layers[:3]] == [0, 240, 0]


def test_small_passes_are_sampled_and_each_kind_stands_for_its_own(machine):
    def step():
        for model in models:
            model(batch()).sum().backward()

    tick = 1e-6
    models = nn.ModuleList(nn.Sequential(Slow(machine, n * tick), Slow(machine, 3 * n * tick)) for n in (1, 10))
    result = watched(step, 40)
    found = [layer.backward_seconds / tick for layer in result.layers if layer.parameters]
    assert found == pytest.approx([40, 120, 400, 1200])
    assert 0.8 < result.estimated_backward / result.timing.backward < 1


def test_a_slow_first_pass_stands_for_no_other(machine):
    def step():
        model(batch()).sum().backward()
        model[0].backward = 1e-6

    model = nn.Sequential(Slow(machine, 5), Slow(machine, 1e-6))
    assert times(watched(step, 20)) == pytest.approx({"": 0, "0": 5 + 19e-6, "1": 20e-6})


def test_large_passes_are_all_timed(machine):
    def step():
        model[0].backward += 1
        model(batch()).sum().backward()

    model = nn.Sequential(Slow(machine, 0), Slow(machine, 1))
    result = watched(step, 10)
    assert (times(result), result.estimated_backward) == ({"": 0, "0": 55, "1": 10}, 0)


def test_an_optimiser_and_a_wait_for_other_ranks_are_no_layer_s_time(machine):
    def gradient_ready(_):
        optimizer.step()
        torch_internals.after_last_node(lambda: machine.work(100))

    model = nn.Sequential(Slow(machine, 1), Slow(machine, 2))
    optimizer = machine.optimizer(model, 10, CPU)
    model[1].weight.register_post_accumulate_grad_hook(gradient_ready)
    result = watched(lambda: model(batch()).sum().backward())
    assert (times(result), result.timing.backward, result.timing.optimizer) == ({"": 0, "0": 1, "1": 2}, 103, 10)


@pytest.mark.parametrize("accelerated", [False, True])
def test_a_packed_layer_gets_the_time_up_to_its_weights_gradients(machine, accelerated):
    model = rp.accelerate(Tagger()) if accelerated else Tagger()
    for seconds, weight in ((1, model.embed.weight), (10, model.rnn.weight_hh_l0), (100, model.head.weight)):
        weight.register_hook(lambda _, seconds=seconds: machine.work(seconds))
    result = watched(lambda: model(ids(), torch.tensor(LENGTHS)).sum().backward())
    assert times(result) == {"": 0, "embed": 1, "drop": 0, "rnn": 10, "head": 100}


def test_attention_s_output_projection_gets_its_own_times(machine):
    model, x = nn.MultiheadAttention(4, 2), torch.ones(3, 2, 4)
    model.out_proj.bias.register_hook(lambda _: machine.work(1))
    model.in_proj_bias.register_hook(lambda _: machine.work(10))
    result = watched(lambda: model(x, x, x)[0].sum().backward())
    assert times(result) == {"": 10, "out_proj": 1}
    assert [layer.seconds for layer in result.layers] == [0, 0]


def test_the_layers_inside_one_with_a_rule_have_no_time_of_their_own(machine, own_rules):
    class Ruled(nn.Sequential):
        pass

    model = Ruled(Slow(machine, 1), nn.Tanh())
    rp.register_rule(Ruled)(lambda *_: 4)
    assert times(watched(lambda: model(batch()).sum().backward())) == {"": 1, "0": None, "1": None}


def test_the_times_are_unknown_on_a_device_without_a_timer(machine):
    model = nn.Sequential(Slow(machine, 1, device=MPS))
    assert set(times(watched(lambda: model(placed(batch(), MPS)).sum().backward())).values()) == {None}


def test_the_times_are_unknown_for_a_graph_too_long_to_remember(machine, monkeypatch):
    monkeypatch.setattr(node_makers, "_MOST_CHANGES", 2)
    model = nn.Sequential(*(Slow(machine, 1) for _ in range(6)))
    result = watched(lambda: model(batch()).sum().backward())
    assert (set(times(result).values()), result.timing.backward) == ({None}, 6)


@pytest.mark.parametrize(("moves", "expected"), [("before", [0, 1, 0, 2]), ("during", [None] * 4)])
def test_the_times_are_known_only_if_one_thread_runs_the_nodes(machine, monkeypatch, moves, expected):
    def move(when):
        if when == moves:
            monkeypatch.setattr(backward_timer, "get_ident", lambda: 0)

    def step():
        loss = model(batch()).sum()
        loss.register_hook(lambda _: move("before"))
        loss.backward()

    between = Around(lambda _, x: Work.apply(x, lambda: move("during")))
    model = nn.Sequential(Slow(machine, 1), between, Slow(machine, 2))
    assert list(times(watched(step)).values()) == expected


def test_no_hook_stays_on_a_graph_that_is_kept(machine):
    model, kept = nn.Sequential(Slow(machine, 1), Slow(machine, 2)), []

    def step():
        kept.append(model(batch()).sum())
        kept[0].backward(retain_graph=True)
        kept[0].backward(retain_graph=True)

    assert times(watched(step)) == {"": 0, "0": 2, "1": 4}
    probe = kept[0].grad_fn.register_prehook(print)
    assert len(probe.hooks_dict_ref()) == 1
