import pytest

from jupyter_rnnprof.report import markup, outputs
from jupyter_rnnprof.report.images import ImageFolder
from jupyter_rnnprof.views.document.html import Report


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
        '<svg><use href="//far#a"/><image href="//far"/></svg>',
        '<div data-rnnprof-panel="far">',
    ],
)
def test_nothing_that_runs_or_fetches_is_kept(source):
    assert "far" not in markup.from_html(source, None, {})


def test_tags_left_open_or_closed_too_often_cannot_reach_the_rest_of_the_page():
    assert markup.from_html("<textarea><table><tr><td>x", None, {}).count("<textarea") == 0
    cleaned = markup.from_html("</div></div></main><b>x", None, {})
    assert cleaned == "<div></div><b>x</b>"


def test_only_images_are_read_from_disk(tmp_path):
    (tmp_path / "notes.txt").write_text("private")
    assert "base64" not in markup.from_markdown("![](notes.txt)", ImageFolder(tmp_path), {})


def test_a_stream_is_escaped_and_shows_only_the_end_of_a_redrawn_line():
    stream = {"output_type": "stream", "name": "stdout", "text": "10%\r100% <b>\r\ndone\n"}
    assert outputs.output(stream, Report(""), None) == '<pre class="output stdout">100% &lt;b&gt;\ndone</pre>'


def test_html_that_was_only_a_script_gives_way_to_the_image():
    data = {"text/html": "<div id='a'></div><script>draw()</script>", "image/png": "AAAA\n"}
    shown = outputs.output({"output_type": "display_data", "data": data}, Report(""), None)
    assert 'src="data:image/png;base64,AAAA"' in shown
