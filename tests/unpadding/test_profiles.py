"""A profile of an unpadded model counts what ran, and one of a padded model says what unpad would do."""

import copy
import os

import pytest
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import jupyter_rnnprof as rp
from jupyter_rnnprof.predict.observed import observed_in
from jupyter_rnnprof.support.errors import InputError
from tests.unpadding.agreement import FIRST, LATER, messages
from tests.unpadding.test_hugging_face import MODELS, batches, bert
from tests.unpadding.test_models import EXACT

pytestmark = pytest.mark.filterwarnings("ignore")
CASES = {name: MODELS[name] for name in ("tagger", "checkpoints", "GPT-2", "LoRA", "T5")} | {
    name: EXACT[name] for name in ("fixed width", "mean over labels", "convolutions", "encoder, time first")
}


def profile_of(model, data, **options):
    with rp.profile(**options) as run:
        for arguments, results in data:
            found = results(model(**arguments))[-1]
            if found.requires_grad:
                found.sum().backward()
    assert run._result.failure is None
    return run


def pair(model, batch, lengths=(FIRST, *LATER)):
    data, twin = list(map(batch, lengths)), rp.unpad(copy.deepcopy(model))
    with messages() as said:
        runs = profile_of(model, data), profile_of(twin, data)
    assert said == []
    return runs


@pytest.mark.parametrize("name", CASES)
def test_the_useful_work_is_the_padded_model_s_and_the_waste_falls(name):
    padded, unpadded = pair(*CASES[name]())
    assert padded.forward.useful_macs
    assert (unpadded.forward.useful_macs, unpadded.backward.useful_macs) == (
        padded.forward.useful_macs,
        padded.backward.useful_macs,
    )
    assert unpadded.forward.waste < 0.75 * padded.forward.waste
    assert (unpadded.padding_share, unpadded.uncounted) == (padded.padding_share, {})
    assert len(unpadded._result.steps) == len(padded._result.steps) == 4
    assert unpadded.leaks() == padded.leaks()


def test_the_executed_work_is_what_torch_counts():
    model, data = rp.unpad(bert(attn_implementation="eager")), [batches("tags")(FIRST)]
    run = profile_of(model, data)
    with FlopCounterMode(display=False) as counter:
        model(**data[0][0]).loss.backward()
    assert run.forward.flops + run.backward.flops == counter.get_total_flops()


def test_without_reruns_the_waste_of_an_unpadded_model_is_unknown():
    run = profile_of(rp.unpad(bert()), [batches("tags")(FIRST)], rerun=False)
    assert run.forward.macs
    assert run.forward.waste is None


def test_the_check_is_no_part_of_the_model_s_time(monkeypatch):
    from jupyter_rnnprof.capture.ledger import timeline
    from jupyter_rnnprof.support import clocks
    from jupyter_rnnprof.unpadding import unpadder

    passed, in_child, now = [0.0], unpadder._in_child, clocks.perf_counter
    for module in (timeline, clocks):
        monkeypatch.setattr(module, "perf_counter", lambda: now() + passed[0])
    monkeypatch.setattr(unpadder, "_in_child", lambda *args: (passed.insert(0, 1000.0), in_child(*args))[1])
    timing = profile_of(rp.unpad(bert()), [batches("tags")(FIRST)]).timing
    assert timing.forward < 1000 <= timing.profiler


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert, self.head = bert("Model"), nn.Linear(16, 3)

    def forward(self, input_ids, attention_mask, labels):
        self.logits = None
        return self.head(self.bert(input_ids, attention_mask).last_hidden_state)


def test_a_part_that_is_unpadded_leaves_the_rest_s_waste():
    model = Outer()
    data = [(arguments := batches(None)(FIRST)[0], lambda output: [output[arguments["attention_mask"].bool()]])]
    padded = profile_of(model, data)
    rp.unpad(model.bert)
    unpadded = profile_of(model, data)
    assert unpadded.forward.useful_macs == padded.forward.useful_macs
    assert unpadded.layers[-1].forward == padded.layers[-1].forward
    assert unpadded.forward.macs < padded.forward.macs


@pytest.mark.parametrize("name", ["tagger", "checkpoints", "convolutions"])
def test_predicted_flops_are_those_that_it_then_runs(name):
    lengths = (30, 4, 9, 2, 17, 5, 5, 12)
    padded, unpadded = pair(*CASES[name](), [lengths])
    for run, way in ((padded, "unpadded"), (unpadded, None)):
        run._session.calibrate(budget=0.1)
        predicted = run.what_if(lengths, batch_size=8, way=way)
        assert (predicted.macs, predicted.useful_macs) == (unpadded.forward.macs, unpadded.forward.useful_macs)
    assert unpadded.what_if(lengths, batch_size=8, way="dense").macs == padded.forward.macs


def test_a_transformer_is_compared_and_offered_the_fix(tmp_path):
    padded, unpadded = pair(bert(), batches("tags"))
    for run, written in ((padded, "dense"), (unpadded, "unpadded")):
        comparison = run.compare(budget=0.5)
        run._session.calibrate(budget=0.5)
        assert (list(comparison.seconds), comparison.written) == (["dense", "unpadded"], written)
        assert comparison.macs[written] == run.forward.macs
        assert "rp.unpad" in str(run)
    option = next(option for option in padded.verdict().options if option.name == "unpad")
    assert "rp.unpad(model)" in option.code
    assert (option.harmful, option.basis) == (False, "measured")
    assert not any("unpad" in option.name for option in unpadded.verdict().options)
    padded.save(tmp_path / "run.json")
    assert rp.load(tmp_path / "run.json").what_if(way="unpadded") == padded.what_if(way="unpadded")
    assert padded._session.measurer()(observed_in(padded._result).epoch, option.change.variant, None)


def test_a_model_that_would_run_as_before_is_not_offered_it():
    run = profile_of(MODELS["GPT-2"]()[0], [batches(None, left=True)(FIRST)])
    assert "would run as before" in run.compare().verdict
    run._session.calibrate(budget=0.1)
    assert not any("unpad" in option.name for option in run.verdict().options)
    predicted = run.what_if(way="unpadded")
    assert (predicted.macs, predicted.seconds) == (None, None)
    assert "would run as before" in predicted.notes[0]
    with pytest.raises(InputError, match="no RNN"):
        run.what_if(way="packed")


def test_it_is_harmful_where_the_cell_s_loss_reads_padding():
    model, arguments = bert(), batches(None)(FIRST)[0]
    with rp.profile() as run:
        nn.functional.cross_entropy(model(**arguments).logits.mT, arguments["input_ids"] % 3).backward()
    run._session.measure(budget=0.5)
    assert next(option for option in run.verdict().options if option.name == "unpad").harmful


def _crash(*args, **kwargs):
    os._exit(1)


@pytest.mark.parametrize("task", ["check_unpadding", "calibrate_unpadded"])
def test_a_child_that_is_lost_over_unpad_costs_no_other_prediction(monkeypatch, task):
    model, batch = EXACT["pooled"]()
    run = profile_of(model, [batch(FIRST)])
    monkeypatch.setattr(f"jupyter_rnnprof.unpadded_variant.{task}", _crash)
    run._session.calibrate(budget=1.0)
    assert run.what_if().seconds > 0
    assert run.what_if(way="unpadded").seconds is None
