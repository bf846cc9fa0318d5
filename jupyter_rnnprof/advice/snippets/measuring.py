"""Expressions for a batch's lengths, and lines that cut a batch's padding off."""

from collections.abc import Iterator

from ...results.loop import LengthsSource, PaddedGroup, Variable

_LISTS = ("rows", "words", "text", "split text")


def number(value: float) -> str:
    return repr(int(value)) if value.is_integer() else repr(value)


def lengths_tensor(source: LengthsSource, prefix: str = "") -> str:
    """For any source that is no list of rows. ``prefix`` is what its path begins with."""
    part = prefix + source.path if source.is_tensor else f"torch.as_tensor({prefix}{source.path})"
    if source.kind == "lengths":
        return part
    real, time = f"({part} != {number(source.fill)})", min(source.axes[1], 1)
    if source.dims == 3:
        real += f".any({3 - sum(source.axes)})"
    if source.kind == "mask":
        return f"{real}.sum({time})"
    # The pad value may also stand within a row, as it does if it is the unknown word's.
    return (
        f"({real}.cumsum({time}) > 0).sum({time})"
        if source.side == "left"
        else f"{real}.cumsum({time}).argmax({time}) + 1"
    )


def lengths_list(source: LengthsSource, tokenizer: Variable | None) -> str:
    """Of all the rows that the source holds."""
    if source.kind in _LISTS:
        return f"[{_length_of_row(source, 'row', tokenizer)} for row in {source.path}]"
    return f"[int(length) for length in {source.path if source.kind == 'lengths' else lengths_tensor(source)}]"


def length_alone(source: LengthsSource, tokenizer: Variable | None, is_wide: bool) -> str:
    """Of the one row in ``batch``. Unless it ``is_wide``, such a batch has no padding."""
    part = f"batch{source.path}"
    if source.kind in _LISTS:
        return _length_of_row(source, f"{part}[0]", tokenizer)
    if source.kind == "packed sequence":
        return f"len({part}.data)"
    if source.kind == "lengths":
        return f"int({part}[0])"
    return f"int({lengths_tensor(source, 'batch')})" if is_wide else f"{part}.shape[{source.axes[1]}]"


def _length_of_row(source: LengthsSource, row: str, tokenizer: Variable | None) -> str:
    row += source.item
    if source.kind in ("rows", "words") or tokenizer is None:
        return f"len({row}.split())" if source.kind == "words" else f"len({row})"
    split = ", is_split_into_words=True" if source.kind == "split text" else ""
    return f'len({tokenizer.path}({row}{split})["input_ids"])'


def tokenizer_for(source: LengthsSource, tokenizer: Variable | None) -> Variable | None:
    """The variable that measuring it uses."""
    return tokenizer if source.kind in ("text", "split text") else None


def cutting(groups: tuple[PaddedGroup, ...], prefix: str, trims: bool, cut: int | None, width: str) -> Iterator[str]:
    """``width`` names the variable that the lines may use. Only the first sequence is ``cut``."""
    for group in groups if trims else groups[:1]:
        if trims:
            longest = _longest(group.lengths, prefix)
            yield f"{width} = {longest if cut is None else f'min({longest}, {cut})'}"
        end = width if trims else cut
        kept = f"-{end}:" if group.lengths.side == "left" else f":{end}"
        for path, time in group.tensors.items():
            yield f"{prefix}{path} = {prefix}{path}[{':, ' * time}{kept}].contiguous()"
        for path in (prefix + each for each in group.counts if cut is not None):
            is_list = path == prefix + group.lengths.path and not group.lengths.is_tensor
            yield (
                f"{path} = [min(length, {cut}) for length in {path}]"
                if is_list
                else f"{path} = {path}.clamp(max={cut})"
            )
        cut = None


def _longest(source: LengthsSource, prefix: str) -> str:
    if source.kind == "lengths" and not source.is_tensor:
        return f"int(max({prefix}{source.path}))"
    last = (lengths := lengths_tensor(source, prefix)).removesuffix(" + 1")
    return f"int({last}.max()){lengths.removeprefix(last)}"
