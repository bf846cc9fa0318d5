"""The figures so far, read after every layer. Their oracles are closed forms and the run's own result."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from jupyter_rnnprof import running_totals
from jupyter_rnnprof.analysis import positions
from jupyter_rnnprof.capture.ledger import alarm
from jupyter_rnnprof.results.so_far import Bounded, WarmingUp
from jupyter_rnnprof.session import Session
from tests.capture.ledger.virtual_machine import CPU, GPU, MPS, Takes, VirtualMachine, placed
from tests.profiling import FEATURES, HIDDEN, Dense, Tagger, floats, ids, is_real

BATCHES = [(9, 4, 7, 2), (5, 5, 1, 3), (8, 2, 2, 6), (3, 3, 7, 4), (6, 1, 1, 2)]
PADDING = 1 - sum(map(sum, BATCHES)) / sum(4 * max(rows) for rows in BATCHES)


@pytest.fixture(autouse=True)
def _always_due(monkeypatch):
    monkeypatch.setattr(alarm, "_INTERVAL", 0)
    monkeypatch.setattr(alarm, "thread_time", lambda: 0)


def watched(cell, during=lambda: None, **options):
    readings = []

    def read():
        readings.append(session.so_far())
        during()
        return True

    session = Session(rerun=False, on_alarm=read, **options)
    session.start()
    try:
        cell()
    finally:
        session.stop()
    assert session.result().failure is None
    return list(filter(None, readings)), session.result()


def training(model, lengths):
    model(ids(lengths, max(lengths))).sum().backward()


def same_batch_twice(model, lengths):
    tokens = ids(lengths, max(lengths))
    (model(tokens) - model(tokens)).sum().backward()


def with_a_teacher(model, lengths, teacher=Tagger()):  # noqa: B008
    tokens = ids(lengths, max(lengths))
    (model(tokens) - teacher(tokens)).sum().backward()


def layer_by_layer(model, lengths):
    model.head(model.rnn(model.embed(ids(lengths, max(lengths))))[0]).sum().backward()


def inference(model, lengths):
    with torch.no_grad():
        model(ids(lengths, max(lengths)), torch.tensor(lengths))


def cell_loop(_, lengths, cell=nn.GRUCell(FEATURES, HIDDEN)):  # noqa: B008
    state = None
    for frame in pad_sequence([torch.randn(length, FEATURES) for length in lengths]):
        state = cell(frame, state)
    state.sum().backward()


@pytest.mark.parametrize("step", [training, same_batch_twice, with_a_teacher, layer_by_layer, inference, cell_loop])
def test_the_figures_so_far_lead_up_to_the_final_ones(step):
    model = Tagger()
    readings, result = watched(lambda: [step(model, lengths) for lengths in (*BATCHES, BATCHES[0])])
    counts = [each.steps.value for each in readings]
    assert counts == sorted(counts)
    assert counts[-1] == len(result.steps) == len(BATCHES) + 1
    assert readings[-1].macs == Bounded(result.forward.macs)
    assert readings[-1].unit == result.unit
    in_last_step = next(each for each in readings if each.steps.value == counts[-1])
    assert in_last_step.padding_share == Bounded(pytest.approx(PADDING))


@pytest.fixture
def machine(monkeypatch):
    machine = VirtualMachine(monkeypatch)
    for module in (alarm, running_totals):
        monkeypatch.setattr(module, "perf_counter", lambda: machine.now)
    return machine


def timed_steps(machine, device, count=6):
    model = Takes(machine, 1, 2, device, launch=0.01 * (device != CPU))

    def cell():
        machine.work(100)  # Loading a model, say.
        for _ in range(count):
            model(placed(torch.ones(4, 9, 1), device)).sum().backward()

    return cell


def test_the_rate_is_of_whole_steps_and_the_readings_are_not_the_users_time(machine):
    machine.holding_memory = []
    readings, _ = watched(timed_steps(machine, CPU), lengths=BATCHES[0])
    assert {each.rate for each in readings} == {None, Bounded(sum(BATCHES[0]) / 3)}
    readings, result = watched(timed_steps(machine, CPU), lambda: machine.work(5), lengths=BATCHES[0])
    assert (result.timing.wall, result.timing.forward, result.timing.backward) == (118, 6, 12)
    assert readings[-1].seconds == 116


def test_a_device_is_not_waited_for_and_work_that_it_has_not_done_is_not_in_the_rate(machine):
    waits = []
    readings, _ = watched(timed_steps(machine, GPU, 20), lambda: waits.extend(machine.waits), lengths=BATCHES[0])
    assert readings[-1].steps.value == 20
    assert waits == []
    assert all(each.rate is None or each.rate.value <= sum(BATCHES[0]) / 3 for each in readings)


def test_a_device_with_no_clock_has_no_time_and_no_rate(machine):
    last = watched(timed_steps(machine, MPS), lengths=BATCHES[0])[0][-1]
    assert (last.seconds, last.rate, last.steps.value) == (None, None, 6)


def test_unknown_lengths_give_no_padding_and_no_rate():
    model = Dense()
    readings, _ = watched(lambda: [model(floats(fill=None)).sum().backward() for _ in range(4)])
    assert {(each.padding_share, each.rate) for each in readings} == {(None, None)}


def test_batches_that_may_have_had_no_padding_make_the_share_a_lower_bound():
    model, batches = Dense(), [BATCHES[0], (9, 9, 9, 9)] * 2
    readings, result = watched(lambda: [model(floats(rows)).sum().backward() for rows in (*batches, batches[0])])
    assert readings[-1].padding_share == Bounded(pytest.approx(14 / 72), "≥")
    assert readings[-1].rate.bound == "≥"
    assert result.padding_share == pytest.approx(3 * 14 / 180)


def test_a_list_of_lengths_that_may_belong_to_other_calls_is_not_used():
    model = Dense()

    def cell():
        for _ in range(3):
            (model(floats(fill=None)) + model(floats(fill=None))).sum().backward()

    assert watched(cell, lengths=[*BATCHES, BATCHES[0]])[0][-1].padding_share is None


def test_calls_that_one_backward_joins_are_never_shown_as_steps():
    model = Dense()
    readings, result = watched(lambda: sum(model(floats()).sum() for _ in range(8)).backward())
    assert len(result.steps) == max(each.steps.value for each in readings) == 1


def test_warm_up_is_said_and_nothing_is_read_past_the_last_step():
    model = Tagger()
    readings, result = watched(lambda: [training(model, lengths) for lengths in BATCHES], skip=2, steps=2)
    assert list(dict.fromkeys(readings))[:2] == [WarmingUp(1, 2), WarmingUp(2, 2)]
    assert (readings[-1].steps, readings[-1].macs) == (Bounded(2), Bounded(result.forward.macs))


def test_one_generate_call_has_figures_that_its_result_bears_out(monkeypatch):
    monkeypatch.setattr(running_totals, "_seconds", lambda *_: (1.0, 1.0))  # The rate is then the count.
    config = transformers.GPT2Config(vocab_size=40, n_embd=8, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=1)
    model, prompts = transformers.GPT2LMHeadModel(config).eval(), ids(left=True)
    options = {"attention_mask": is_real(left=True).long(), "min_new_tokens": 12, "max_new_tokens": 12}
    readings, result = watched(lambda: model.generate(prompts, pad_token_id=0, **options))
    last = readings[-1]
    assert (last.generating, last.steps, last.macs) == (True, Bounded(1), Bounded(result.forward.macs))
    assert (last.rate, result.decoding.tokens) == (Bounded(4 * 11, "≤"), 4 * 12)
    assert last.padding_share.bound == "≥"
    assert 0.9 * result.padding_share < last.padding_share.value <= result.padding_share


def test_a_reading_looks_only_at_the_latest_calls(monkeypatch):
    seen, sequences_of = [0], positions.sequences_of

    def counting(axes):
        seen[-1] += 1
        return sequences_of(axes)

    monkeypatch.setattr(positions, "sequences_of", counting)
    model = Tagger()
    watched(lambda: [inference(model, BATCHES[0]) for _ in range(30)], lambda: seen.append(0))
    assert 0 < max(seen[:-1]) <= 3


def test_readings_that_take_long_are_made_less_often(monkeypatch):
    clock = iter([0.0, 0.1])
    monkeypatch.setattr(alarm, "thread_time", lambda: next(clock))
    monkeypatch.setattr(alarm, "perf_counter", lambda: 7.0)
    slow = alarm.Alarm(lambda: True)
    slow.ring()
    assert 0.1 / (slow.due - 7) < 0.01
