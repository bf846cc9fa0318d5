"""Which loops over RNN cells a fused layer could replace, and what is promised for those."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import jupyter_rnnprof as rp
from jupyter_rnnprof.benchmark.cell_fusion import jobs_of, untimed_fusion
from jupyter_rnnprof.benchmark.turn_replay import TurnReplay

ROWS, TURNS, SIZE, WORDS = 3, 12, 5, 7


class Looped(nn.Module):
    def __init__(self, loop):
        super().__init__()
        self.loop, self.embed, self.head = loop, nn.Embedding(WORDS, SIZE), nn.Linear(SIZE, WORDS)
        self.lstm, self.gru = nn.LSTMCell(SIZE, SIZE), nn.GRUCell(SIZE, SIZE)
        self.rnn = nn.RNNCell(SIZE, SIZE, bias=False, nonlinearity="relu")

    def forward(self, tokens):
        return self.loop(self, tokens, self.embed(tokens))


def plain(model, tokens, x):
    state, outputs = None, []
    for position in range(x.size(1)):
        state = model.lstm(x[:, position], state)
        outputs.append(state[0])
    return model.head(torch.stack(outputs, 1))


def stacked(model, tokens, x):
    low = high = None
    for position in x.transpose(0, 1):
        low = model.gru(position, low)
        high = model.rnn(nn.functional.dropout(low, 0.1), high)
    return high


def two_directions(model, tokens, x):
    forward = backward = None
    for position in range(x.size(1)):
        forward = model.gru(x[:, position, :], forward)
    for position in reversed(range(x.size(1))):
        backward = model.rnn(x.select(1, position), backward)
    return forward + backward


def all_in_the_loop(model, tokens, x):
    state, loss, scores = None, 0, torch.zeros(tokens.size(1), ROWS, WORDS)
    for position in range(tokens.size(1)):
        state = model.gru(model.embed(tokens[:, position]), state)
        scores[position] = each = model.head(state)
        loss += nn.functional.cross_entropy(each, tokens[:, position])
    return loss + scores.sum()


def one_row(model, tokens, x):
    state = None
    for position in x[0]:
        state = model.lstm(position, state)
    return state[0]


def with_gru(given=lambda model, x, state, position: x[:, position], kept=lambda new, old, position: new):
    def loop(model, tokens, x):
        state = torch.zeros(ROWS, SIZE)
        for position in range(x.size(1)):
            state = kept(model.gru(given(model, x, state, position), state), state, position)
        return state

    return loop


def attending(model, tokens, x):
    state, total = None, 0
    for position in range(x.size(1)):
        state = model.gru(x[:, position], state)
        total = total + (x * state[:, None]).sum(2).softmax(1)
    return total


def reading_the_cell_state(model, tokens, x):
    state, total = None, 0
    for position in range(x.size(1)):
        state = model.lstm(x[:, position], state)
        total = total + state[1]
    return total


def fed_from_above(model, tokens, x):
    low = high = torch.zeros(ROWS, SIZE)
    for position in range(x.size(1)):
        low = model.gru(x[:, position] + high, low)
        high = model.rnn(low, high)
    return high


def sampling_late(model, tokens, x):
    state, token = None, tokens[:, 0]
    for position in range(x.size(1)):
        state = model.gru(model.embed(token), state)
        best = model.head(state).argmax(1)
        token = best if position == TURNS - 2 else tokens[:, position]
    return state


FUSABLE = {
    plain: {"lstm": "LSTM"},
    stacked: {"gru": "GRU", "rnn": "RNN_RELU"},
    two_directions: {"gru": "GRU", "rnn": "RNN_RELU"},
    all_in_the_loop: {"gru": "GRU"},
    one_row: {"lstm": "LSTM"},
    with_gru(): {"gru": "GRU"},
}
UNFUSABLE = {
    "input feeding": with_gru(given=lambda model, x, state, position: x[:, position] + state.detach()),
    "greedy": with_gru(given=lambda model, x, state, position: model.embed(model.head(state).argmax(1))),
    "through Python": with_gru(given=lambda model, x, state, position: x[:, position] * state.sum().item()),
    "masked": with_gru(kept=lambda new, old, position: torch.where(torch.ones(ROWS, 1) > 0, new, old)),
    "masked late": with_gru(kept=lambda new, old, position: new if position < 9 else 0.5 * (new + old)),
    "detached once": with_gru(kept=lambda new, old, position: new.detach() if position == 9 else new),
    "changed in place": with_gru(kept=lambda new, old, position: new.mul_(0.9)),
    "attention": attending,
    "cell state": reading_the_cell_state,
    "fed from above": fed_from_above,
    "scheduled sampling": sampling_late,
}
MODES = {"training": nullcontext, "inference": torch.inference_mode}


def run_on(model, mode="training", as_module=True, widths=(TURNS, TURNS), **options):
    with rp.profile(**options) as run:
        for width in widths:
            with MODES[mode]():
                output = (model if as_module else model.forward)(torch.randint(WORDS, (ROWS, width)))
            if output.requires_grad:
                output.sum().backward()
    return run


def jobs_in(run):
    return jobs_of(run._session._watcher.ledger.cell_loops.fusable())


@pytest.mark.parametrize(("mode", "as_module"), [("training", True), ("training", False), ("inference", True)])
@pytest.mark.parametrize("loop", FUSABLE, ids=lambda loop: loop.__name__)
def test_a_loop_is_found_and_both_forms_of_its_replay_do_its_work(loop, mode, as_module):
    model = Looped(loop)
    jobs = jobs_in(run := run_on(model, mode, as_module, rerun=False))
    if loop is one_row and mode == "inference":  # There a view does not tell whose it is.
        assert jobs == []
        return
    assert {cell.name.split(".")[-1]: cell.mode for cell in untimed_fusion(jobs).cells} == FUSABLE[loop]
    assert {(job.turns, job.all_turns, job.trained) for job in jobs} == {(TURNS, 2 * TURNS, mode == "training")}
    outside = ROWS * TURNS * SIZE * WORDS * (loop is plain)
    for form in (TurnReplay.looped, TurnReplay.fused):
        replays = [TurnReplay(job.turn, job.turns) for job in jobs]
        with rp.profile(rerun=False) as replayed, torch.set_grad_enabled(jobs[0].grad):
            for replay in replays:
                replay.backward(form(replay))
        assert replayed.forward.macs == run.forward.macs // 2 - outside
        assert bool(replayed.backward.macs) == (mode == "training")


@pytest.mark.parametrize(("mode", "as_module"), [("training", True), ("training", False), ("inference", True)])
@pytest.mark.parametrize("name", UNFUSABLE)
def test_a_loop_whose_turns_need_one_another_is_not_offered(name, mode, as_module):
    assert jobs_in(run_on(Looped(UNFUSABLE[name]), mode, as_module, rerun=False)) == []


def test_warm_up_is_left_out_and_each_loop_counts_by_its_turns():
    (job,) = jobs_in(run_on(Looped(plain), widths=(30, 5, 15, 2), skip=1, rerun=False))
    assert (job.turns, job.all_turns) == (round((5**2 + 15**2 + 2**2) / 22), 22)


def test_tracing_leaves_the_gradients_bit_for_bit():
    watched = Looped(stacked)
    bare, tokens = copy.deepcopy(watched), torch.randint(WORDS, (ROWS, TURNS))
    for model, block in ((watched, rp.profile(rerun=False)), (bare, nullcontext())):
        torch.manual_seed(0)
        with block:
            model(tokens).sum().backward()
    assert torch.equal(watched.embed.weight.grad, bare.embed.weight.grad)


def test_the_option_is_measured_saved_and_gives_code_that_shares_the_weights(tmp_path):
    model = Looped(plain)
    run = run_on(model)
    run._session.measure(0.1)
    tried = run.trial("fuse-cells", budget=0.1)
    assert tried.same_results is True
    assert tried.interval[0] < tried.gain < tried.interval[1]
    run.save(tmp_path / "run.json")
    loaded = rp.load(tmp_path / "run.json")
    (option,) = [option for option in loaded.verdict().options if option.name == "fuse-cells"]
    assert option.gain == loaded.trial("fuse-cells").gain == pytest.approx(tried.gain)
    exec(option.code, names := {"model": model})
    tokens = torch.randint(WORDS, (ROWS, TURNS))
    torch.testing.assert_close(model.head(names["fused_lstm"](model.embed(tokens))[0]), model(tokens))
    assert {id(one) for one in names["fused_lstm"].parameters()} == {id(one) for one in model.lstm.parameters()}


def test_without_reruns_it_is_offered_with_no_gain():
    model = Looped(plain)
    run = run_on(model, rerun=False)
    (option,) = [option for option in run.verdict().options if option.name == "fuse-cells"]
    assert (option.gain, option.basis) == (None, "unknown")
    with pytest.raises(ValueError, match="re-runs were turned off"):
        run.trial("fuse-cells")
