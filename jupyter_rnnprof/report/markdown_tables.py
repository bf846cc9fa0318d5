"""Markdown tables as Jupyter reads them. mistune's own rule turns a whole table into a paragraph for one uneven row."""

import re
from itertools import zip_longest
from typing import Any

_DASHES = r"[ \t]*:?-+:?[ \t]*"
_TABLE = (
    rf"^ {{0,3}}(?=\S)[^\n]*\|[^\n]*\n(?=[^\n]*\|) {{0,3}}\|?{_DASHES}(?:\|{_DASHES})*\|?[ \t]*(?:\n|\Z)"
    r"(?:[^\n]*\|[^\n]*(?:\n|\Z))*"
)
_ALIGN = {(True, True): "center", (True, False): "left", (False, True): "right"}


def read_tables(markdown: Any) -> None:
    """Put this rule in the place of mistune's, also inside lists and quotes."""
    block = markdown.block
    block.register("table", _TABLE, _parse)
    for rules in (block.rules, block.list_rules, block.block_quote_rules):
        rules[:] = [*(each for each in rules if each not in ("table", "nptable")), "table"]


def _parse(block: Any, found: re.Match[str], state: Any) -> int:
    head, dashes, *body = found[0].strip().split("\n")
    aligns = [_ALIGN.get((each.startswith(":"), each.endswith(":"))) for each in _cells(dashes, len(dashes))]

    def row(line: str, kind: str) -> dict[str, Any]:
        texts = _cells(line, len(aligns))
        cells = [
            {"type": "table_cell", "text": text, "attrs": {"align": align, "head": kind == "table_head"}}
            for text, align in zip_longest(texts, aligns, fillvalue="")
        ]
        return {"type": kind, "children": cells}

    rows = {"type": "table_body", "children": [row(line, "table_row") for line in body]}
    state.append_token({"type": "table", "children": [row(head, "table_head"), rows]})
    return found.end()


def _cells(line: str, width: int) -> list[str]:
    """In a row with too many bars, those between dollar signs belong to a formula."""
    line = re.sub(r"^\||(?<!\\)\|$", "", line.strip()) + "|"
    cells = re.findall(r"((?:\\\||[^|])*)\|", line)
    if len(cells) > width:
        cells = re.findall(r"((?:\$[^$]+\$|\\\||[^|])*)\|", line)
    return [re.sub(r"`[^`]+`", lambda code: code[0].replace("\\|", "|"), each.strip()) for each in cells]
