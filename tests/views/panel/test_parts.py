from dataclasses import replace

from jupyter_rnnprof.results.batch import SequencePadding
from jupyter_rnnprof.results.cost import Cost
from jupyter_rnnprof.results.decoding import Decoding
from jupyter_rnnprof.results.phase import Phase
from jupyter_rnnprof.views import text
from jupyter_rnnprof.views.panel import parts
from jupyter_rnnprof.views.panel.sections import build
from tests.views.handmade import NOTHING, tagger
from tests.views.panel.test_panel import column, headline

DECODING = Decoding(Cost(3000, 2700), Cost(1000, 800), 30, 5, 150, 0.5, 1.5)
SOURCE, TARGET = SequencePadding("source", 30, 40), SequencePadding("target", 10, 40)
TRAINING = Phase(True, (0,), Cost(3000, 2700), Cost(6000, 6000), 3.0, (SOURCE, TARGET))
VALIDATION = Phase(False, (1,), Cost(1000, 800), NOTHING, 1.0, (replace(SOURCE, real_positions=10),))


def test_a_plain_run_has_no_parts():
    assert parts.tables(tagger()) == []


def test_generation_is_split_and_its_ended_rows_are_priced():
    result = tagger(decoding=DECODING)
    (table,) = parts.tables(result)
    assert column(table, "Waste") == ["10%", "20%"]
    assert "5 more tokens, which cost 300 FLOP, or 15% of decoding" in table.caption
    assert headline(result)["Generation"] == ("15 tokens/s", "measured")
    assert table in build(result)[0].sections[0].blocks
    assert "Prefill" in text.summary(result)


def test_unknown_ends_are_not_shown_as_none():
    result = tagger(decoding=replace(DECODING, tokens=None, finished=None, finished_macs=None))
    assert headline(result)["Generation"] == ("unknown", "unknown")
    assert parts.tables(result)[0].caption.endswith("is unknown.")


def test_phases_and_sequences_have_their_own_shares_and_the_headline_covers_all():
    result = tagger(phases=(TRAINING, VALIDATION))
    phases, sequences = parts.tables(result)
    assert (column(phases, "Waste"), column(phases, "Padding")) == (["10%", "20%"], ["50%", "75%"])
    assert column(sequences, "Padding") == ["50%", "75%"]
    assert result.padding_share == 1 - 50 / 120
