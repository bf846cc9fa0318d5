"""Compiled code runs eagerly and compiles as before afterwards. Higher-order operators run as if unwatched."""

import threading
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.map import map as map_rows
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import jupyter_rnnprof as rp
from jupyter_rnnprof.capture.hooks.compiled import compiled_code_runs_eagerly
from jupyter_rnnprof.session import Session

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS, WIDTH, SIZE = 2, 3, 4
LINEAR = ROWS * WIDTH * SIZE * SIZE


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


class CountingBackend:
    def __init__(self):
        self.graphs = self.calls = 0

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*args):
            self.calls += 1
            return graph.forward(*args)

        return run


class Around(nn.Module):
    """The operator closes over ``inner`` and ``bias``."""

    def __init__(self, operator):
        super().__init__()
        self.operator, self.bias = operator, nn.Parameter(torch.randn(WIDTH))
        self.inner, self.last = nn.Linear(SIZE, SIZE), nn.Linear(SIZE, SIZE)

    def forward(self, x):
        return self.last(self.operator(self, x))


def attend(model, x, attention=flex_attention):
    return attention(x[:, None], x[:, None], x[:, None], score_mod=lambda score, b, h, i, j: score + model.bias[j])


def recur(model, x):
    def step(state, row):
        state = (model.inner(state) + row).tanh()
        return state, state.clone()

    return scan(step, torch.zeros(WIDTH, SIZE), x)[1]


OPERATORS = {
    "flex_attention": attend,
    "cond": lambda model, x: torch.cond(x.sum() > 0, model.inner, lambda x: model.inner(x).cos(), (x,)),
    "while_loop": lambda model, x: while_loop(
        lambda i, x: i < 2, lambda i, x: (i + 1, model.inner(x)), (torch.tensor(0), x)
    )[1],
    "scan": recur,
    "map": lambda model, x: map_rows(lambda row: model.inner(row).tanh(), x),
}


def train(model, call, x):
    model.zero_grad()
    output = call(x)
    output.pow(2).sum().backward()
    return [output, *(weight.grad for weight in model.parameters() if weight.grad is not None)]


def watched(work, **options):
    """The result of the work, and the figures without any re-run."""
    session = Session(**options)
    session.start()
    try:
        output = work()
    finally:
        session.stop()
    return output, session.snapshot()


def assert_identical(got, expected):
    assert len(got) == len(expected) > 3
    assert all(map(torch.equal, got, expected))


@pytest.mark.parametrize("name", OPERATORS)
def test_a_higher_order_operator_keeps_its_gradients_and_is_counted_or_listed(name):
    model, x = Around(OPERATORS[name]), torch.randn(ROWS, WIDTH, SIZE)
    expected = train(model, model, x)
    for call in (model, torch.compile(model, backend="eager", fullgraph=True)):
        got, result = watched(lambda call=call: train(model, call, x))
        assert_identical(got, expected)
        mixing = ROWS * WIDTH * WIDTH * SIZE if name == "flex_attention" else 0
        assert result.uncounted == ({} if mixing else {name: 1, f"{name} backward": 1})
        assert (result.forward.macs, result.backward.macs) == (LINEAR + 2 * mixing, 2 * LINEAR + mixing)


def test_a_checkpoint_around_one_counts_no_traced_work():
    model, x = Around(lambda model, x: OPERATORS["cond"](model, model.last(x))), torch.randn(ROWS, WIDTH, SIZE)

    def call(x):
        return model.last(checkpoint(model.operator, model, x, use_reentrant=False))

    expected = train(model, call, x)
    got, result = watched(lambda: train(model, call, x))
    assert_identical(got, expected)
    assert (result.backward.macs, sum(layer.recomputed_macs for layer in result.layers)) == (3 * LINEAR, LINEAR)


def test_flex_attention_that_is_compiled_alone_stays_compiled():
    backend = CountingBackend()
    fused = torch.compile(flex_attention, backend=backend)
    model, x = Around(lambda model, x: attend(model, x, fused)), torch.randn(ROWS, WIDTH, SIZE)
    got, result = watched(lambda: train(model, model, x))
    assert_identical(got, train(model, model, x))
    assert (backend.graphs, backend.calls, result.uncounted) == (1, 2, {})
    assert not any("eagerly" in note.text for note in result.notes)


def test_one_in_another_thread_is_right_too():
    model, x, got = Around(OPERATORS["cond"]), torch.randn(ROWS, WIDTH, SIZE), []
    thread = threading.Thread(target=lambda: got.extend(train(model, model, x)))
    _, result = watched(lambda: (thread.start(), thread.join()))
    assert_identical(got, train(model, model, x))
    assert result.uncounted["cond in another thread"] == 1


def test_counting_goes_on_after_one_fails():
    layer, x = nn.Linear(SIZE, SIZE), torch.randn(ROWS, WIDTH, SIZE)

    def work():
        with pytest.raises(RuntimeError):
            torch.cond(x.sum() > 0, lambda x: x @ x, torch.sin, (x,))
        layer(x)

    assert watched(work)[1].forward.macs == LINEAR


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_model_first_called_while_watched_compiles_afterwards(fullgraph):
    backend, x = CountingBackend(), torch.randn(ROWS, WIDTH, SIZE)
    model = torch.compile(nn.Sequential(nn.Linear(SIZE, SIZE)), backend=backend, fullgraph=fullgraph)
    for calls in (0, 1):
        with rp.profile() as run, warnings.catch_warnings():
            warnings.simplefilter("error")
            model(x)
        assert (run.forward.macs, backend.calls) == (LINEAR, calls)
        assert any("eagerly" in note for note in run.notes)
        model(x)
    assert (backend.graphs, backend.calls) == (1, 2)


def test_a_strict_export_works_while_watched():
    model, x = nn.Sequential(nn.Linear(SIZE, SIZE)), torch.randn(ROWS, WIDTH, SIZE)
    program, result = watched(lambda: torch.export.export(model, (x,), strict=True))
    assert torch.equal(program.module()(x), model(x))
    assert (result.forward.macs, result.uncounted) == (0, {})


def test_a_stance_that_the_user_sets_while_watched_stays():
    backend = CountingBackend()
    function = torch.compile(lambda x: x + 1, backend=backend)
    with torch.compiler.set_stance("force_eager"):
        with compiled_code_runs_eagerly():
            torch.compiler.set_stance("default")
            function(torch.ones(2))
        assert backend.calls == 0
        function(torch.ones(2))
    assert backend.calls == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_the_run_goes_on_when_the_last_step_ends_inside_inference_mode_or_compiled_code(compiled):
    backend, switch = CountingBackend(), torch._dynamo.eval_frame._maybe_set_eval_frame
    model = nn.Sequential(nn.Linear(SIZE, SIZE))
    model = torch.compile(model, backend=backend) if compiled else model

    def loop():
        for _ in range(3):
            with torch.no_grad() if compiled else torch.inference_mode():
                model(torch.ones(ROWS, WIDTH, SIZE))

    assert watched(loop, steps=1)[1].forward.macs == LINEAR
    assert backend.calls == compiled
    assert torch._dynamo.eval_frame._maybe_set_eval_frame is switch


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_is_recomputed_as_its_forward_ran_across_the_edge_of_a_profile(watched, reentrant):
    backend, x = CountingBackend(), torch.ones(ROWS, SIZE, requires_grad=True)
    model = torch.compile(nn.Sequential(nn.Linear(SIZE, SIZE), nn.Tanh()), backend=backend)
    with rp.profile() if watched == "forward" else nullcontext():
        output = checkpoint(model, x, use_reentrant=reentrant)
    with rp.profile() if watched == "backward" else nullcontext():
        output.sum().backward()
    assert backend.calls == (0 if watched == "forward" else 2)
    model(x)
    assert backend.calls == (1 if watched == "forward" else 3)
