"""A notebook's Markdown and HTML, made fit for a page that runs none of its scripts and fetches nothing."""

import base64
import mimetypes
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup, Tag
from bs4.element import PreformattedString
from markupsafe import Markup
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

from .images import ImageFolder

_KEPT = re.compile(
    "a|abbr|b|blockquote|br|caption|center|cite|code|col|colgroup|dd|del|details|div|dl|dt|em|figcaption|figure|font"
    "|h[1-6]|hr|i|img|input|ins|kbd|label|li|mark|ol|p|pre|progress|q|s|samp|small|span|strike|strong|style|sub"
    "|summary|sup|table|tbody|td|tfoot|th|thead|tr|tt|u|ul|var|audio|video|source"
    "|svg|g|defs|use|clippath|path|rect|circle|ellipse|line|polyline|polygon|text|tspan|lineargradient|stop"
    "|math|mi|mn|mo|mrow|mfrac|msqrt|mroot|msub|msup|msubsup|mtext|mspace|mtable|mtr|mtd|munder|mover|munderover"
)
_DROPPED = {"script", "noscript", "template", "title", "link", "meta", "base"}
_EMBEDS = {"iframe", "object", "embed"}
_REFUSED_ATTRIBUTE = re.compile(r"on.*|data-rnnprof.*|srcset|background|poster|ping|form.*|autofocus|autoplay")
_FETCHING_CSS = re.compile(r"""@import[^;]*;?|(?:url|image-set)\((?!\s*['"]?(?:data:|#))[^)]*\)?""", re.I)


def maths(tex: str, *, display: bool) -> Markup:
    """TeX for the page to typeset."""
    return Markup('<span class="rp-maths{}">{}</span>').format(" rp-display" if display else "", tex)


def from_markdown(source: str, folder: ImageFolder | None, attachments: Mapping[str, Any]) -> Markup:
    """Markdown as Jupyter reads it."""
    renderer = _Renderer(escape=False, exclude_anchor_links=True)
    return from_html(MarkdownWithMath(renderer=renderer).render(source), folder, attachments)


def from_html(source: str, folder: ImageFolder | None, attachments: Mapping[str, Any]) -> Markup:
    """HTML with its tags balanced and its images inside it. Files are read only through ``folder``."""
    soup = BeautifulSoup(f"<div>{source}</div>", "html.parser")
    for node in [each for each in soup.descendants if isinstance(each, PreformattedString)]:
        node.extract()
    for tag in reversed(soup.find_all(True)):
        if tag.name in _DROPPED:
            tag.decompose()
        elif tag.name in _EMBEDS:
            _replace_with_note(soup, tag, "Embedded page", str(tag.get("src") or tag.get("data") or ""))
        elif tag.name == "style":
            # Scoped, so that one output's rules cannot restyle the report.
            tag.string = "@scope {" + _FETCHING_CSS.sub("", tag.get_text()).replace("<", "\\3c ") + "}"
            tag.attrs = {}
        elif _KEPT.fullmatch(tag.name):
            _clean(soup, tag, folder, attachments)
        else:
            tag.unwrap()
    return Markup(soup.decode())


def data_uri(mime_type: str, content: Any) -> str:
    """The address of an image as a notebook stores it: SVG as text, and the rest as base64."""
    text = "".join(content)
    encoded = base64.b64encode(text.encode(errors="replace")).decode() if "<" in text else "".join(text.split())
    return f"data:{mime_type};base64,{encoded}"


class _Renderer(IPythonRenderer):
    def block_math(self, body: str) -> str:
        return str(maths(body, display=True))

    def inline_math(self, body: str) -> str:
        return str(maths(body, display=False))

    def latex_environment(self, name: str, body: str) -> str:
        return str(maths(f"\\begin{{{name}}}{body}\\end{{{name}}}", display=True))

    def _embed_image_or_attachment(self, src: str) -> str:
        return src  # from_html embeds every image, and a missing one does not stop the report.


def _clean(soup: BeautifulSoup, tag: Tag, folder: ImageFolder | None, attachments: Mapping[str, Any]) -> None:
    for name, value in list(tag.attrs.items()):
        if _REFUSED_ATTRIBUTE.fullmatch(name) or not re.fullmatch(r"[\w:-]+", name):
            del tag[name]
        elif name.endswith("href"):
            if not (str(value).startswith("#") or (tag.name == "a" and _is_link(str(value)))):
                del tag[name]
        elif isinstance(value, str):
            tag[name] = _FETCHING_CSS.sub("none", value)
    if re.fullmatch("h[1-6]", tag.name) and not tag.get("id"):
        tag["id"] = tag.get_text().strip().replace(" ", "-")  # As Jupyter does, so that links to headings work.
    address = str(tag.get("src", "data:"))
    if not address.startswith("data:"):
        if embedded := _embedded(address, folder, attachments):
            tag["src"] = embedded
        else:
            _replace_with_note(soup, tag, str(tag.get("alt") or "Image or media"), address)


def _is_link(address: str) -> bool:
    return bool(re.match(r"https?:|mailto:|[^:]*$", address, re.I))


def _embedded(address: str, folder: ImageFolder | None, attachments: Mapping[str, Any]) -> str:
    if address.startswith("attachment:"):
        bundle = attachments.get(unquote(address.removeprefix("attachment:")), {})
        return next((data_uri(kind, content) for kind, content in bundle.items() if kind.startswith("image/")), "")
    try:
        parts = urlsplit(address)
        mime_type = mimetypes.guess_type(parts.path)[0] or ""
        if folder is None or parts.scheme or parts.netloc or not mime_type.startswith("image/"):
            return ""
        content = folder.read(unquote(parts.path))
        return "" if content is None else f"data:{mime_type};base64,{base64.b64encode(content).decode()}"
    except (OSError, ValueError):
        return ""


def _replace_with_note(soup: BeautifulSoup, tag: Tag, what: str, address: str) -> None:
    remote = address.startswith(("http://", "https://"))
    note = soup.new_tag("a" if remote else "span", attrs={"class": "omitted", **({"href": address} if remote else {})})
    note.string = f"{what} (not included{': ' + address[:200] if address and not remote else ''})"
    tag.replace_with(note)
