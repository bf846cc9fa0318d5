"""The figures so far, as a small output that needs no viewer, no script and no widget."""

from html import escape

from ..results.so_far import Bounded, SoFar, WarmingUp
from ..support import formatting

# Only inline styles pass the sanitiser of an untrusted notebook, and colours are inherited to suit any theme.
_BOX = "box-sizing:border-box;max-width:1180px;padding:12px 20px;border:1px solid #8886;border-radius:10px"
_TILE = "display:inline-block;vertical-align:top;box-sizing:border-box;min-width:150px;padding:6px 24px 0 0"
_Tile = tuple[str, str, str]  # A label, a value, and what kind of figure that is.
_TITLE = "Profiling. The full panel follows when the cell ends."


def bundle(found: SoFar | WarmingUp) -> dict[str, str]:
    """As text and as HTML, by MIME type."""
    if isinstance(found, WarmingUp):
        return _output(f"Warming up, in step {found.step:,} of {found.steps:,}. Nothing is counted yet.")
    return _output(_TITLE, _figures(found))


def stopped(steps: int) -> dict[str, str]:
    return _output(f"Watching stopped after {formatting.plural(steps, 'step')}. The panel follows when the cell ends.")


def _output(title: str, figures: tuple[_Tile, ...] = ()) -> dict[str, str]:
    text = "; ".join(f"{label}: {value}" for label, value, _ in figures)
    tiles = "".join(
        f'<div style="{_TILE}">{escape(label)}<br><b style="font-size:1.35em">{escape(value)}</b><br>'
        f'<span style="opacity:0.8">{escape(detail)}</span></div>'
        for label, value, detail in figures
    )
    html = f'<div class="rnnprof-live tex2jax_ignore mathjax_ignore" style="{_BOX}"><div>{title}</div>{tiles}</div>'
    return {"text/plain": f"rnnprof: {title} {text}".strip(), "text/html": html}


def _figures(found: SoFar) -> tuple[_Tile, ...]:
    rate, padding, macs = found.rate, found.padding_share, found.macs
    whose = f"real {found.unit}" + (found.sequence and f' in "{formatting.printable(found.sequence)}"')
    throughput = formatting.rate(rate.value if rate else None, "tokens" if found.generating else found.unit)
    return (
        _figure("Steps", found.steps, f"{found.steps.value:,}", "counted so far"),
        _figure("Throughput", rate, throughput, f"{'generated' if found.generating else whose}, measured"),
        _figure("Forward", macs, formatting.macs_as_flops(macs.value), "counted"),
        _figure(
            "Padding", padding, formatting.percent(padding.value if padding else None), f"of {found.unit}, counted"
        ),
        _figure(
            "Time",
            None if found.seconds is None else Bounded(found.seconds),
            formatting.seconds(found.seconds),
            "measured",
        ),
    )


def _figure(label: str, figure: Bounded | None, digits: str, detail: str) -> _Tile:
    if figure is None:
        return label, formatting.UNKNOWN, "so far"
    return label, f"{figure.bound} {digits}".strip(), detail
