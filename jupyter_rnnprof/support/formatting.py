"""Figures and names as people read them. ``None`` is "unknown", and rounding never turns some into none or all."""

import math
import unicodedata
from collections.abc import Sequence
from traceback import TracebackException

UNKNOWN = "unknown"
_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


def significant(value: float) -> str:
    """Three significant digits, or every whole digit if there are more: ``0.0123``, ``1.20``, ``12,345``."""
    if not value or not math.isfinite(value):
        return "0" if not value else UNKNOWN
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:.2e}" if exponent < -4 else f"{value:,.{max(0, 2 - exponent)}f}"


def _scaled(value: float | None, units: Sequence[str], base: int = 1000) -> str:
    if value is None or not math.isfinite(value):
        return UNKNOWN
    power = 0
    while power < len(units) - 1 and abs(value) / base**power >= 999.5:
        power += 1
    digits = str(int(value)) if not power and value == int(value) else significant(value / base**power)
    return digits + units[power]


def count(value: int | None) -> str:
    """Every digit: ``149,760``."""
    return UNKNOWN if value is None else f"{value:,}"


def compact(value: float | None) -> str:
    """A large count, shortened: ``1.24M``."""
    return _scaled(value, _PREFIXES)


def flops(value: float | None) -> str:
    """``1.24 GFLOP``, from FLOPs (two for each MAC)."""
    return _scaled(value, [f" {prefix}FLOP" for prefix in _PREFIXES])


def macs_as_flops(macs: float | None) -> str:
    """``1.24 GFLOP``, from MACs."""
    return flops(None if macs is None else 2 * macs)


def flop_unit(largest: float) -> tuple[int, str]:
    """The divisor and the name of the unit for an axis that reaches ``largest`` FLOPs: ``(10**9, "GFLOP")``."""
    power = min(len(_PREFIXES) - 1, int(math.log10(max(1, largest))) // 3)
    return 1000**power, f"{_PREFIXES[power]}FLOP"


def size(value: float | None) -> str:
    """Bytes: ``12.5 MiB``."""
    return _scaled(value, (" B", " KiB", " MiB", " GiB", " TiB", " PiB"), 1024)


def rate(value: float | None, unit: str = "positions") -> str:
    """``12.5k tokens/s``."""
    text = compact(value)
    return text if text == UNKNOWN else f"{text} {unit}/s"


def seconds(value: float | None) -> str:
    """``840 µs``, ``12.5 ms``, ``3.20 s``, ``4.50 min``, ``2.10 h`` or ``3.00 days``."""
    if value is None or not math.isfinite(value):
        return UNKNOWN
    if not value:
        return "0 s"
    units = ((999.5e-6, 1e-6, "µs"), (0.9995, 1e-3, "ms"), (120, 1, "s"), (7200, 60, "min"), (172800, 3600, "h"))
    unit, name = next(((unit, name) for limit, unit, name in units if abs(value) < limit), (86400, "days"))
    return f"{significant(value / unit)} {name}"


def percent(value: float | None, decimals: int | None = None) -> str:
    """A fraction as a percentage: ``42%``, ``3.5%``, ``<0.1%``. Only exactly none or all is ``0%`` or ``100%``.

    ``decimals`` fixes the digits instead, for figures that are read against each other.
    """
    if value is None or not math.isfinite(value):
        return UNKNOWN
    if decimals is not None:
        return f"{value:.{decimals}%}"
    if value < 0:
        return "-" + percent(-value)
    if not is_in_digits(value):
        return "<0.1%" if value < 0.5 else ">99.9%"
    return f"{value:.1%}" if 0 < value < 0.0995 or 0.99 < value < 1 else f"{value:,.0%}"


def percent_range(least: float, most: float) -> str:
    """``12–19%``, rounded outwards so that it holds all that lies between the two."""
    if least == most:
        return percent(least)
    return f"{math.floor(round(100 * least, 9))}–{math.ceil(round(100 * most, 9))}%"


def is_in_digits(share: float) -> bool:
    """False for a share so near to none or all that ``percent`` gives it as a bound."""
    return not (0 < share < 0.001 or 0.999 < share < 1)


def ratio(value: float | None) -> str:
    """``1.05×``, ``2.4×``, ``19×``."""
    if value is None or not math.isfinite(value):
        return UNKNOWN
    if 0 < value < 0.1:
        return f"{value:.2g}×"
    return f"{value:,.{2 if value < 1.995 else 1 if value < 9.95 else 0}f}×"


def plural(number: int, noun: str, nouns: str = "") -> str:
    """``1 layer``, ``2 layers``; give ``nouns`` where an "s" will not do: ``plural(3, "batch", "batches")``."""
    return f"{number:,} {noun if number == 1 else nouns or noun + 's'}"


def printable(text: str) -> str:
    """A user's text on one line, with control and direction characters written as escapes, safe for a terminal."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def shortened(name: str, length: int) -> str:
    """The end of a long name, which is the part that tells layers apart."""
    return name if len(name) <= length else "…" + name[1 - length :]


def listed(names: Sequence[str], most: int = 3) -> str:
    """``a, b and c``, or ``a, b, c and 2 more``."""
    shown = [*names[:most], *[f"{len(names) - most:,} more"] * (len(names) > most)]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def one_line(error: BaseException) -> str:
    """An exception as a note quotes it, even one whose ``__str__`` raises."""
    message = str(TracebackException(type(error), error, None, lookup_lines=False)).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """A line for each row, for a terminal. ``sides`` has "<" or ">" for each column. An empty column takes no room."""
    columns = []
    for column, side in zip(zip(*rows, strict=True), sides, strict=True):
        texts = [printable(text) for text in column]
        if width := max(map(_width, texts)):
            columns.append([f"{text:{side}{width - _width(text) + len(text)}}" for text in texts])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(each) else 1 + (unicodedata.east_asian_width(each) in "WF") for each in text)
