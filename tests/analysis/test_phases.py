import pytest
import torch

import jupyter_rnnprof as rp
from tests.profiling import HEAD_MACS, LSTM_MACS, POSITIONS, Tagger, ids

POSITION_MACS = LSTM_MACS + HEAD_MACS


@pytest.mark.parametrize("gradients", [False, True], ids=["under no_grad", "with no change of mode"])
def test_steps_with_no_backward_are_a_phase_of_their_own(gradients):
    model = Tagger()
    with rp.profile() as run:
        for _ in range(2):
            model(ids()).sum().backward()
            with torch.set_grad_enabled(gradients):
                model(ids((5, 1), 5))
                model(ids((5, 1), 5))
    training, validation = run.phases
    assert (training.forward.useful_macs, training.backward) == (2 * POSITIONS * POSITION_MACS, run.backward)
    assert (validation.forward.useful_macs, validation.backward.macs) == (4 * 6 * POSITION_MACS, 0)
    assert (len(training.steps), len(validation.steps), validation.padding_share) == (2, 4, 0.4)
