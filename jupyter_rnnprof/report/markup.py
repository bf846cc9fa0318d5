"""A notebook's Markdown and HTML, made fit for a page that runs none of its scripts and fetches nothing.

What would need either is first embedded, or replaced by a line that says so. nh3 then has the last word.
"""

import base64
import mimetypes
import re
import uuid
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup, Tag
from bs4.element import NavigableString, Stylesheet
from markupsafe import Markup
from nbconvert.filters.markdown_mistune import MISTUNE_V3, IPythonRenderer, MarkdownWithMath

from . import figures, sanitiser, tex
from .draft import CannotShow, Draft
from .images import MAX_IMAGE_BYTES
from .markdown_tables import read_tables

NO_SCRIPTS = "a report runs no script of a notebook's. Show it as an image or with plotly"
# These load plotly or MathJax, or work the hidden buttons beside a table on Colab.
_DRAWS_NOTHING = re.compile(
    r"window\.PlotlyConfig|\* plotly\.js v|cdn\.plot\.ly/|/mathjax[/@]|MathJax\.Hub\.Config"
    r"|\.colab-df-|google\.colab\.kernel\.accessAllowed"
)
_MEDIA = {"img": "An image", "image": "An image", "audio": "A sound", "video": "A video"}
_LITERAL = {"pre", "code", "style", "script", "textarea", "svg", "math"}
_NOT_TYPESET = {"rp-maths", "tex2jax_ignore", "mathjax_ignore"}


def from_markdown(source: str, draft: Draft, attachments: Mapping[str, Any] | None = None) -> Markup:
    """Markdown as Jupyter reads it."""
    markdown = MarkdownWithMath(renderer=_Renderer(escape=False, exclude_anchor_links=True))
    if MISTUNE_V3:
        read_tables(markdown)
    return from_html(markdown.render(source), draft, attachments)


def from_html(
    source: str, draft: Draft, attachments: Mapping[str, Any] | None = None, *, must_show: bool = False
) -> Markup:
    """HTML with its tags balanced and its images and figures inside it, or none if it shows nothing.

    With ``must_show``, HTML that is nothing without its scripts raises ``CannotShow``.
    """
    soup = BeautifulSoup(f"<div>{source}</div>", "html.parser")
    slots = _take_figures(soup, draft)
    scripts = [each for each in soup.find_all("script") if _may_draw(each)]
    for tag in soup.find_all(["script", "noscript", "template"]):
        tag.extract()
    _mark_maths(soup)
    for tag in soup.find_all(True):
        _adapt(tag, draft, attachments or {})
    shows = slots or soup.get_text().strip() or soup.find([*_MEDIA, "svg", "hr", "progress", "meter", "input", "table"])
    painted = soup.find(style=re.compile("background|border")) or (soup.style and soup.find(class_=True))
    if scripts and must_show and not shows:
        raise CannotShow(script_output(str(scripts)), NO_SCRIPTS)
    cleaned = sanitiser.clean(soup.decode().encode(errors="replace").decode()) if shows or painted else ""
    for key, figure in slots.items():
        cleaned = cleaned.replace(f'<div {sanitiser.SLOT}="{key}"></div>', figure)
    return Markup(cleaned) + (draft.omit(script_output(str(scripts)), NO_SCRIPTS) if scripts else "")


def script_output(clue: str) -> str:
    """What to call the work of a script, or an output of this MIME type."""
    library = re.search(r"vega(?=-|lite|embed|\.v\d)|bokeh", clue, re.I)
    return f"A {library[0].title()} chart" if library else "What a script draws"


def data_uri(mime_type: str, content: Any) -> str:
    """The address of an image as a notebook stores it: SVG as text, and the rest as base64."""
    text = "".join(content)
    if "<" not in text:
        return f"data:{mime_type};base64,{''.join(text.split())}"
    # Jupyter shows SVG that does not name its namespace. An img element does not.
    text = re.sub(r"<svg(?![^>]*\sxmlns\s*=)", '<svg xmlns="http://www.w3.org/2000/svg"', text.strip(), count=1)
    return f"data:{mime_type};base64,{base64.b64encode(text.encode(errors='replace')).decode()}"


class _Renderer(IPythonRenderer):
    def block_math(self, body: str) -> str:
        return str(tex.maths(body, display=True))

    def inline_math(self, body: str) -> str:
        return str(tex.maths(body, display=False))

    def latex_environment(self, name: str, body: str) -> str:
        return str(tex.maths(f"\\begin{{{name}}}{body}\\end{{{name}}}", display=True))

    def _embed_image_or_attachment(self, src: str) -> str:
        return src  # from_html embeds every image, and a missing one does not stop the report.


def _nodes(markup: Markup) -> BeautifulSoup:
    return BeautifulSoup(markup, "html.parser")


def _take_figures(soup: BeautifulSoup, draft: Draft) -> dict[str, Markup]:
    """Put a slot in the place of each plotly figure, under a key that no notebook can guess."""
    slots = {}
    for script in soup.find_all("script"):
        drawn = figures.in_script(script.get_text())
        for name, figure in drawn.items():
            key = uuid.uuid4().hex
            slots[key] = draft.or_line("A figure", figures.figure, figure, draft)
            slot = soup.new_tag("div", attrs={sanitiser.SLOT: key})
            host = soup.find("div", id=name)
            if host is None or host in script.parents:
                script.insert_before(slot)
            else:
                host.replace_with(slot)
                if slot.parent and not slot.parent.get_text().strip():
                    del slot.parent["style"]  # plotly's own wrapper, whose fixed size a narrow page cannot hold.
        if drawn:
            script.extract()
    return slots


def _may_draw(script: Tag) -> bool:
    is_data = str(script.get("type", "")).endswith("json")
    source = f"{script.get('src', '')}{script.get_text()}"
    return bool(source.strip()) and not is_data and not _DRAWS_NOTHING.search(source)


def _mark_maths(soup: BeautifulSoup) -> None:
    """Jupyter typesets TeX wherever it stands in a page, also inside HTML, where Markdown's parser does not look."""
    for quoted in soup.select("code .rp-maths, pre .rp-maths"):
        quoted.replace_with(f"${quoted.get_text()}$")
    for text in soup.find_all(string=re.compile(r"[$\\]")):
        literal = any(
            each.name in _LITERAL or _NOT_TYPESET & {*each.get_attribute_list("class")} for each in text.parents
        )
        if type(text) is NavigableString and not literal and (marked := tex.in_prose(str(text))):
            text.replace_with(_nodes(marked))


def _adapt(tag: Tag, draft: Draft, attachments: Mapping[str, Any]) -> None:
    if tag.name == "style":
        sheet = Stylesheet(sanitiser.scoped(tag.get_text()))
        tag.clear()
        tag.append(sheet)
    elif tag.name in ("iframe", "object", "embed"):
        address = str(tag.get("src") or tag.get("data") or "")
        _omit(tag, draft, "An embedded page", "a report fetches and runs nothing", address)
    elif tag.name in _MEDIA:
        _embed(tag, draft, attachments)
    elif tag.name == "pre" and "mermaid" in tag.get_attribute_list("class"):
        tag.insert_after(_nodes(draft.omit("A Mermaid diagram", "its source stands in its place")))
    elif re.fullmatch("h[1-6]", tag.name) and not tag.get("id"):
        tag["id"] = tag.get_text().strip().replace(" ", "-")  # As Jupyter does, so that links to headings work.


def _embed(tag: Tag, draft: Draft, attachments: Mapping[str, Any]) -> None:
    what, plays = _MEDIA[tag.name], tag.name in ("audio", "video")
    sources = [(each, name) for each in (tag, *tag.find_all("source")) for name in ("src", "href", "xlink:href")]
    addresses = [(each, name, str(each[name]).strip()) for each, name in sources if each.get(name)]
    for each, name, address in addresses:
        if embedded := _embedded(address, draft, attachments):
            each[name] = embedded
            if plays:
                tag["controls"] = ""
                tag.insert_after(_nodes(draft.omit(what, "only the HTML report can play it", only_in_print=True)))
            return
    if not addresses:
        tag.extract()
    elif _is_remote(address := addresses[0][2]):
        _omit(tag, draft, f"{what} on the web", "a report fetches nothing", address)
    else:
        unread = f"its file is missing, over {MAX_IMAGE_BYTES // 10**6} MB, or not at a relative path that may be read"
        why = "only images are read from files. Embed it with IPython.display" if plays else unread
        _omit(tag, draft, f"{what}, {address[:200]},", why, "")


def _embedded(address: str, draft: Draft, attachments: Mapping[str, Any]) -> str:
    if address.startswith("data:"):
        return address
    if address.startswith("attachment:"):
        bundle = attachments.get(unquote(address.removeprefix("attachment:")), {})
        return next((data_uri(kind, content) for kind, content in bundle.items() if kind.startswith("image/")), "")
    try:
        parts = urlsplit(address)
        mime_type = mimetypes.guess_type(parts.path)[0] or ""
        if draft.folder is None or parts.scheme or parts.netloc or not mime_type.startswith("image/"):
            return ""
        content = draft.folder.read(unquote(parts.path))
        return "" if content is None else f"data:{mime_type};base64,{base64.b64encode(content).decode()}"
    except (OSError, ValueError):
        return ""


def _is_remote(address: str) -> bool:
    return address.lower().startswith(("http://", "https://"))


def _omit(tag: Tag, draft: Draft, what: str, why: str, address: str) -> None:
    # A link cannot stand inside another, nor a line inside a drawing.
    link = address if _is_remote(address) and not tag.find_parent("a") else ""
    label = str(tag.get("alt") or ("" if address.startswith("data:") else address))[:200]
    drawings = tag.find_parents("svg")
    (drawings[-1] if drawings else tag).insert_after(_nodes(draft.omit(what, why, link=link, label=label)))
    tag.extract()
