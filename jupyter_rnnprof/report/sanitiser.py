"""What nh3 lets through of a notebook's HTML. The page's content security policy is the second guard."""

import re

import nh3

_MORE_HTML = "audio video source button input label progress meter font big section address tfoot style fieldset legend"
_SVG = """svg g defs use symbol marker pattern mask clipPath linearGradient radialGradient stop image path rect circle
    ellipse line polyline polygon text tspan textPath foreignObject"""
_MATHML = """math semantics mi mn mo ms mtext mspace mrow mfrac msqrt mroot msub msup msubsup munder mover munderover
    mtable mtr mtd mstyle mpadded mphantom"""
_ATTRIBUTES = """id class style title lang dir role hidden href src alt width height align valign bgcolor border
    color face size colspan rowspan scope span start reversed open controls loop type value min max checked disabled
    for viewBox preserveAspectRatio transform d points x y x1 y1 x2 y2 cx cy r rx ry dx dy fx fy offset opacity
    mask visibility display refX refY orient startOffset side gradientUnits gradientTransform patternUnits
    patternTransform dominant-baseline alignment-baseline mathvariant displaystyle stretchy"""
_PREFIXES = {"aria-", "stroke", "fill", "font-", "text-", "marker", "clip", "stop-"}
# nh3 does not read CSS.
_FETCHING_CSS = re.compile(r"""@import[^;]*;?|(?:url|image-set)\((?!\s*['"]?(?:data:|#))[^)]*\)?""", re.I)
SLOT = "data-slot"


def scoped(css: str) -> str:
    """A style sheet that fetches nothing, and that styles only the output it is in."""
    return "@scope {" + _FETCHING_CSS.sub("", css).replace("<", "\\3c ") + "}"


def _filter(tag: str, name: str, value: str) -> str | None:
    if name == "href" and tag == "a":
        return None if value.strip().lower().startswith("data:") else value
    if name in ("href", "src"):
        return value if value.startswith("data:" if name == "src" or tag == "image" else "#") else None
    return _FETCHING_CSS.sub("none", value)


clean = nh3.Cleaner(
    tags=(nh3.ALLOWED_TAGS - {"area", "map"}) | {*_MORE_HTML.split(), *_SVG.split(), *_MATHML.split()},
    clean_content_tags={"script", "noscript", "template", "title", "desc", "metadata", "annotation"},
    attributes={"*": {SLOT, *_ATTRIBUTES.split()}, "a": {"name"}},
    generic_attribute_prefixes=_PREFIXES,
    attribute_filter=_filter,
    url_schemes={"http", "https", "mailto", "data"},
).clean
