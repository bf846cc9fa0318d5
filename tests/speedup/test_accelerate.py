"""An accelerated model among the other things that people do to models."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.rnn import PackedSequence

import jupyter_rnnprof as rp
from jupyter_rnnprof.speedup.patch import restore
from jupyter_rnnprof.support.errors import InputError
from tests.speedup.batches import assert_same, ragged, results, results_and_gradients, twins

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
each_kind = pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.rnn = kind(6, 8, 2, bidirectional=True)
        self.head = nn.Linear(16, 3)

    def forward(self, data: torch.Tensor, batch_sizes: torch.Tensor):
        return self.head(self.rnn(PackedSequence(data, batch_sizes, None, None))[0].data)


class Subclass(nn.GRU):
    pass


def runs_fast(layer):
    return "PackedRnn" in type(layer(ragged())[0].data.grad_fn).__name__


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@each_kind
def test_the_model_keeps_its_parameters_keys_and_types(kind):
    model = Tagger(kind)
    params, keys = list(model.parameters()), list(model.state_dict())
    assert rp.accelerate(model) is model
    assert runs_fast(model.rnn)
    assert type(model.rnn) is kind
    assert all(a is b for a, b in zip(model.parameters(), params, strict=True))
    assert list(model.state_dict()) == keys


def test_undo_leaves_no_trace_even_after_two_calls():
    model = Tagger()
    before, text = set(vars(model.rnn)), repr(model)
    assert repr(rp.accelerate(rp.accelerate(model))).count("accelerated=True") == 1
    assert rp.accelerate(model, undo=True) is model
    assert (set(vars(model.rnn)), repr(model)) == (before, text)
    assert not runs_fast(model.rnn)


def test_undo_keeps_a_wrapper_that_was_added_later():
    layer = twins(nn.GRU, 6, 8)[1]
    inner = layer.forward
    wrapper = layer.forward = lambda packed: inner(packed)
    rp.accelerate(layer, undo=True)
    assert layer.forward is wrapper
    assert not runs_fast(layer)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_verbose_says_what_happened_to_each_layer(capsys):
    wrapped = nn.GRU(2, 2)
    wrapped.forward = lambda packed: packed
    layers = {
        "plain": nn.LSTM(2, 2),
        "short": nn.RNN(2, 2).half(),
        "precise": nn.GRU(2, 2).double(),
        "projected": nn.LSTM(2, 2, proj_size=1),
        "custom": Subclass(2, 2),
        "scripted": torch.jit.script(nn.GRU(2, 2)),
        "int8": torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(2, 2)))[0],
        "cell": nn.LSTMCell(2, 2),
        "wrapped": wrapped,
        "head": nn.Linear(2, 2),
    }
    rp.accelerate(nn.ModuleDict(layers), verbose=True)
    rp.accelerate(layers["head"], verbose=True)
    rp.accelerate(layers["plain"])
    assert capsys.readouterr().out.splitlines() == [
        "plain (LSTM): accelerated",
        "short (RNN): accelerated, but runs the stock kernel while it is in torch.float16",
        "precise (GRU): accelerated, but falls back on torch, because it is in torch.float64",
        "projected (LSTM): accelerated, but falls back on torch, because it has projections",
        "custom (Subclass): left alone, because it is a subclass, which may compute something else",
        "scripted (GRU): left alone, because it is compiled with TorchScript",
        "int8 (LSTM): left alone, because it is quantised",
        "cell (LSTMCell): left alone, because a cell takes no PackedSequence",
        "wrapped (GRU): left alone, because other code has replaced its forward method",
        "Linear has no recurrent layers.",
    ]


def test_anything_but_a_module_is_refused():
    with pytest.raises(InputError, match="not OrderedDict"):
        rp.accelerate(Tagger().state_dict())


@each_kind
def test_dense_input_is_untouched(kind):
    (stock, fast), dense = twins(kind, 6, 8, batch_first=True), torch.randn(3, 20, 6)
    assert torch.equal(fast(input=dense, hx=None)[0], stock(dense)[0])


@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        copy.copy,
        through_torch_save,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        lambda layer: layer._replicate_for_data_parallel(),
    ],
    ids=["deepcopy", "copy", "torch.save", "pickle", "DataParallel"],
)
def test_a_copy_is_accelerated_and_runs_as_itself(clone):
    stock, fast = twins(nn.LSTM, 6, 8, 2, dropout=0.5)
    twin = clone(fast).eval()
    assert fast.training
    assert runs_fast(twin)
    assert_same(results(twin, ragged()), results(stock.eval(), ragged()))
    rp.accelerate(twin, undo=True)
    assert runs_fast(fast)


def test_a_pickle_from_a_later_release_is_refused():
    with pytest.raises(InputError, match="newer"):
        restore(2, nn.LSTM)


@each_kind
def test_training_follows_the_same_loss_curve(kind):
    curves = []
    for model in twins(Tagger, kind):
        optimiser, losses = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9), []
        for seed in range(6):
            optimiser.zero_grad()
            losses.append((model(*ragged(seed=seed)[:2]) - 1).square().mean())
            losses[-1].backward()
            optimiser.step()
        curves.append(losses)
    assert_same(curves[1], curves[0])


def test_ddp_gets_every_gradient():
    stock, fast = twins(Tagger)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for model in (stock, nn.parallel.DistributedDataParallel(fast)):
            for seed in range(2):
                model(*ragged(seed=seed)[:2]).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_same([param.grad for param in fast.parameters()], [param.grad for param in stock.parameters()])


@each_kind
def test_scripting_works_and_leaves_the_original_accelerated(kind):
    (stock, fast), batch = twins(Tagger, kind), ragged()[:2]
    assert_same([torch.jit.script(fast)(*batch)], [stock(*batch)])
    assert runs_fast(fast.rnn)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", ["jit", "make_fx"])
def test_a_trace_is_right_on_other_data(tracer):
    (stock, fast), (data, batch_sizes) = twins(Tagger, nn.GRU), ragged(requires_grad=False)[:2]
    fast.requires_grad_(False)

    def run(data):
        return fast(data, batch_sizes)

    traced = (
        torch.jit.trace(run, (data,)) if tracer == "jit" else make_fx(run, _error_on_data_dependent_ops=False)(data)
    )
    assert_same([traced(data + 1)], [stock(data + 1, batch_sizes)])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_torch_compile_does_not_unroll_the_kernel(kind):
    graphs, seen = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def step(model, data, batch_sizes):
        return torch.autograd.grad(model(data, batch_sizes).sum(), list(model.parameters()))

    stock, fast = twins(Tagger, kind)
    try:
        for model, run in ((stock, step), (fast, torch.compile(step, backend=backend))):
            seen.append(run(model, *ragged()[:2]))
    finally:
        torch.compiler.reset()
    assert_same(seen[1], seen[0])
    assert sum(len(graph.graph.nodes) for graph in graphs) < 20


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_dynamic_quantisation_gives_the_same_int8_model():
    stock, fast = (torch.ao.quantization.quantize_dynamic(model) for model in twins(Tagger))
    batch = ragged(requires_grad=False)[:2]
    assert type(fast.rnn) is type(stock.rnn)
    assert torch.equal(fast(*batch), stock(*batch))


@each_kind
def test_autocast_gives_the_stock_result(kind):
    stock, fast = twins(kind, 6, 8)
    with torch.autocast("cpu"):
        assert all(map(torch.equal, results(fast, ragged()), results(stock, ragged())))


@each_kind
def test_functional_calls_vmap_and_forward_mode_give_the_stock_result(kind):
    packed, seen = ragged(requires_grad=False), []
    for layer in twins(kind, 6, 8):

        def loss(params, layer=layer):
            return torch.func.functional_call(layer, params, (packed,))[0].data.square().sum()

        with forward_ad.dual_level():
            dual = packed._replace(data=forward_ad.make_dual(packed.data, packed.data.cos()))
            tangent = forward_ad.unpack_dual(layer(dual)[0].data).tangent
        out = layer(packed)[0].data
        rows = torch.func.vmap(partial(torch.autograd.grad, out, layer.weight_hh_l0))(torch.stack([out, -out]).detach())
        doubled = {name: 2 * param for name, param in layer.named_parameters()}
        seen.append([loss(doubled), tangent, *rows])
    assert_same(seen[1], seen[0])


def test_a_default_device_does_not_reach_the_kernel():
    (stock, fast), packed = twins(nn.LSTM, 6, 8), ragged()
    with torch.device("meta"):
        outputs = results(fast, packed)
    assert_same(outputs, results(stock, packed))


@pytest.mark.parametrize("normalise", [parametrizations.weight_norm, nn.utils.weight_norm], ids=["new", "hooks"])
@pytest.mark.parametrize("first", ["accelerate", "normalise"])
def test_normalised_weights_are_accelerated(normalise, first):
    stock, fast = twins(nn.GRU, 6, 8)
    rp.accelerate(fast, undo=first != "accelerate")
    for layer in (stock, fast):
        normalise(layer, "weight_hh_l0")
    if first != "accelerate":
        rp.accelerate(fast)
    assert runs_fast(fast)
    assert_same(results_and_gradients(fast, ragged()), results_and_gradients(stock, ragged()))


def test_a_deep_copy_of_a_parametrised_layer_uses_its_own_weights():
    layer = twins(nn.GRU, 6, 8)[1]
    parametrize.register_parametrization(layer, "weight_hh_l0", nn.Identity())
    twin = copy.deepcopy(layer)
    twin(ragged())[0].data.sum().backward()
    assert runs_fast(twin)
    assert all(param.grad is None for param in layer.parameters())


def test_weight_drop_is_accelerated():
    seen = []
    for layer in twins(nn.LSTM, 6, 8):
        layer.raw = layer._parameters.pop("weight_hh_l0")
        torch.manual_seed(3)
        layer.weight_hh_l0 = nn.functional.dropout(layer.raw, 0.5)
        seen.append(results_and_gradients(layer, ragged()))
    assert runs_fast(layer)
    assert_same(seen[1], seen[0])
