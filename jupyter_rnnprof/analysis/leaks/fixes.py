"""Each cause of a leak in words, with the few lines that mend it."""

from typing import NamedTuple

from ...results.batch import Side
from ...results.leak import Cause


class Fix(NamedTuple):
    words: str  # The cause, then the fix.
    code: str = ""


_REAL = {
    "right": "columns = torch.arange(x.size({0}), device=x.device)\nreal = columns < lengths.to(x.device)[:, None]",
    "left": "to_end = torch.arange(x.size({0}), 0, -1).to(x.device)\nreal = to_end <= lengths.to(x.device)[:, None]",
}
_FEATURES = "# x: (rows, positions, features)\n"
_CHANNELS = "# x: (rows, channels, positions)\n"
_PACK = """\
packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
out, state = rnn(packed)
out, _ = torch.nn.utils.rnn.pad_packed_sequence(out, batch_first=True, total_length=x.size(1))"""
_TO_THE_RIGHT = """\
pads = (x.size(1) - lengths).tolist()
x = torch.stack([row.roll(-pad, 0) for row, pad in zip(x, pads)])  # now padded on the right
"""
_BACK = "\nout = torch.stack([row.roll(pad, 0) for row, pad in zip(out, pads)])  # and on the left again"
_EACH_ROW = """\
out = torch.zeros_like(x)
for row, kept in enumerate(real):
    out[row, :, kept] = norm(x[row : row + 1, :, kept])[0]"""
_MASK = """\
out, _ = attention(x, x, x, key_padding_mask=~real)
# Hugging Face: attention_mask=real
# nn.TransformerEncoder: src_key_padding_mask=~real
# Your own softmax: -inf at keys that are not real"""
_ROW_BY_ROW = "Normalise each row over its real positions, or use a layer norm."

_FIXES = {
    Cause.LAST_COLUMN: Fix(
        "The last column is padding in every row but the longest. Take each row's last real position.",
        _FEATURES + "out = x[torch.arange(len(x)), lengths - 1]",
    ),
    Cause.FIRST_COLUMN: Fix(
        "The rows are padded on the left, so an index from the first column lands in the padding, or too early. "
        "Count from each row's first real position.",
        _FEATURES + "out = x[torch.arange(len(x)), x.size(1) - lengths]  # the first; the last is x[:, -1]",
    ),
    Cause.FINAL_STATE: Fix(
        "The final state is taken after the padding has been read. Pack the rows.",
        _FEATURES + _PACK,
    ),
    Cause.LOOP: Fix(
        "A loop over the positions runs over the padded ones too. Keep each row's state as it is at those, "
        "or pass the layer its mask.",
        _FEATURES + "{real1}\nfor position in range(x.size(1)):\n"
        "    state = torch.where(real[:, position, None], cell(x[:, position], state), state)",
    ),
    Cause.REVERSE_DIRECTION: Fix(
        "The reverse direction reads the padding before it reaches the row. Pack the rows.", _FEATURES + _PACK
    ),
    Cause.MEAN: Fix(
        "The mean or sum takes in the padding, or divides by the width. "
        "Add up the real positions, and divide by each row's length.",
        _FEATURES
        + "{real1}\ntotal = x.masked_fill(~real[..., None], 0).sum(1)\nout = total / real.sum(1, keepdim=True)",
    ),
    Cause.MAX: Fix(
        "The maximum can come from a padded position. Mask those first.",
        _FEATURES + "{real1}\nout = x.masked_fill(~real[..., None], -torch.inf).amax(1)",
    ),
    Cause.SOFTMAX: Fix(
        "The softmax runs along the positions, and gives weight to the padded ones. Mask their scores first.",
        "# x: the scores, (rows, positions)\n{real1}\nout = x.masked_fill(~real, -torch.inf).softmax(1)",
    ),
    Cause.BATCH_NORM: Fix(
        "Batch norm takes its mean and variance over padded positions too. Give it the real ones only.",
        _CHANNELS + "{real2}\nout = torch.zeros_like(x)\nout.mT[real] = norm(x.mT[real])",
    ),
    Cause.GROUP_NORM: Fix(
        f"Group norm takes its mean and variance over the padded width. {_ROW_BY_ROW}",
        _CHANNELS + "{real2}\n" + _EACH_ROW,
    ),
    Cause.INSTANCE_NORM: Fix(
        f"Instance norm takes its mean and variance over the padded width. {_ROW_BY_ROW}",
        _CHANNELS + "{real2}\n" + _EACH_ROW,
    ),
    Cause.CONVOLUTION: Fix(
        "The convolution reads past the row's end, where it finds other values than its own padding would give. "
        "Zero the padded positions before each convolution.",
        _CHANNELS + "{real2}\nout = conv(x.masked_fill(~real[:, None], 0))",
    ),
    Cause.MISSING_MASK: Fix(
        "The attention reads padded positions: it has no mask, or one that does not hide them as keys. "
        "Pass one that does.",
        _FEATURES + "{real1}\n" + _MASK,
    ),
    Cause.INVERTED_MASK: Fix(
        "The mask is inverted: it hides the real positions and keeps the padding. Negate it.",
        _FEATURES + "{real1}\n" + _MASK,
    ),
    Cause.LEFT_POSITIONS: Fix(
        "The rows are padded on the left, which shifts their absolute positions. "
        "Count positions from each row's first real one, or pad on the right.",
        "{real1}\nposition_ids = (real.cumsum(1) - 1).clamp(min=0)  # a Hugging Face model takes position_ids=",
    ),
    Cause.LEFT_PACKED: Fix(
        "Packing keeps the start of each row, and these rows are padded on the left. Pad on the right.",
        _FEATURES + _TO_THE_RIGHT + _PACK + _BACK,
    ),
    Cause.LEFT_RECURRENT: Fix(
        "The rows are padded on the left, so the state has read the padding before the row begins. "
        "Pad on the right, and pack the rows.",
        _FEATURES + _TO_THE_RIGHT + _PACK + _BACK,
    ),
    Cause.RIGHT_PROMPTS: Fix(
        "The prompts are padded on the right, so generation goes on from the padding. Pad them on the left.",
        'tokenizer.padding_side = "left"  # before the prompts are tokenized',
    ),
    Cause.BATCH_FIRST: Fix(
        "The layer takes the rows for positions, so it runs across the batch and not along each row. "
        "Set its batch_first to match its input.",
        "layer.batch_first = not layer.batch_first  # better, where it is made: nn.LSTM(..., batch_first=True)",
    ),
    Cause.LOSS: Fix(
        "Padded positions are among its terms. Give their labels the loss's ignore_index, or mask the terms.",
        "# x: the labels, (rows, positions)\n{real1}\nlabels = x.masked_fill(~real, -100)  # the default ignore_index",
    ),
    Cause.OTHER: Fix("Its result at real positions depends on the padded ones, or on the width. Mask them there."),
}


def fix_for(cause: Cause, side: Side) -> Fix:
    """Its code reads ``x`` and ``lengths``, and most often gives ``out``."""
    words, code = _FIXES[cause]
    if cause is Cause.LOSS and side == "left":
        words += " With shifted labels, a row's first real one is predicted from padding, so ignore that too."
        code += "\nlabels[:, 1:][~real[:, :-1]] = -100  # only if the model shifts its labels"
    return Fix(words, code.format(real1=_REAL[side].format(1), real2=_REAL[side].format(2)))
