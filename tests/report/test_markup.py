import re

import pytest
from bs4 import BeautifulSoup

from jupyter_rnnprof.report import markup
from jupyter_rnnprof.report.draft import Draft
from jupyter_rnnprof.report.images import ImageFolder
from jupyter_rnnprof.views.document.html import Report


def shown(source):
    return markup.from_html(source, Draft(Report("")))


@pytest.mark.parametrize(
    "source",
    [
        "<script>fetch('//far')</script>",
        '<b onmouseover="far()">',
        '<a href=" javascript:far()">',
        '<link rel="stylesheet" href="//far">',
        '<meta http-equiv="refresh" content="0;//far">',
        '<img src="data:," srcset="//far 2x">',
        '<video poster="//far">',
        '<div style="background:URL( //far )">',
        "<style>@import '//far'; b {background: url('//far')}</style>",
        '<svg><use href="//far#a"/></svg>',
        '<svg><a xlink:href="javascript:far()"><set attributeName="href" to="//far"/></a></svg>',
        '<a href="data:text/html,far">',
        '<input type="image" src="https://far">',
        '<div data-rnnprof-panel="far">',
    ],
)
def test_nothing_that_runs_or_fetches_is_kept(source):
    assert "far" not in shown(f"text {source}")


def test_tags_left_open_or_closed_too_often_cannot_reach_the_rest_of_the_page():
    assert shown("<textarea><table><tr><td>x").count("<textarea") == 0
    cleaned = shown("</div></div></main><b>x")
    assert cleaned == "<div></div><b>x</b>"


def test_only_images_are_read_from_disk(tmp_path):
    (tmp_path / "notes.txt").write_text("private")
    assert "base64" not in markup.from_markdown("![](notes.txt)", Draft(Report(""), ImageFolder(tmp_path)))


def test_an_image_inside_a_drawing_is_not_fetched_and_its_line_stands_after_the_drawing():
    assert shown('<svg><image href="//far"/></svg>').startswith(
        '<div><svg></svg><span class="omitted">An image, //far,'
    )


@pytest.mark.parametrize(
    ("source", "typeset"),
    [
        (r"<div>$\alpha$ and $x$ and \(y\)</div>", [r"\alpha", "x", "y"]),
        (r"as \eqref{one} shows", [r"\eqref{one}"]),
        ("<p>from $5 to $6, or $my_var and $other</p>", []),
        (r"<code>$\alpha$</code>", []),
    ],
)
def test_tex_is_found_inside_html_and_money_is_left_alone(source, typeset):
    assert re.findall(r'class="rp-maths">(.*?)<', markup.from_markdown(source, Draft(Report("")))) == typeset


@pytest.mark.parametrize(
    ("source", "last"),
    [
        ("| a | b |\n|---|--:|\n| $P(y|x)$ | `c\\|d` |", ["P(y|x)", "c|d"]),
        ("| a | b |\n|---|---|\n| $5 | $6 |", ["$5", "$6"]),
        ("Text\n| a | b |\n|---|---|\n| 1 |\n\nMore", ["1", ""]),
        ("a | b\n-|-\n| 1 | 2\nMore", ["1", "2"]),
        ("- Item\n\n  | a | b |\n  |-|-|\n  | 1 | 2 |", ["1", "2"]),
        ("> | a | b |\n> |-|-|\n> | 1 | 2 |", ["1", "2"]),
    ],
)
def test_a_table_stays_a_table_wherever_jupyter_shows_one(source, last):
    rows = BeautifulSoup(markup.from_markdown(source, Draft(Report(""))), "html.parser").find_all("tr")
    assert [[cell.get_text() for cell in row.find_all(["th", "td"])] for row in rows] == [["a", "b"], last]
