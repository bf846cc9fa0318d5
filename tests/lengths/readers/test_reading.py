import gzip
import io
import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import jupyter_rnnprof as rp
from jupyter_rnnprof.lengths.readers import reading, records, values
from jupyter_rnnprof.support.errors import InputError

ROWS = [12, 7, 30, 7, 1205, 12, 7]
HISTOGRAM = sorted(Counter(ROWS).items())
FRAME = pd.DataFrame({"id": [f"utt{i}" for i in range(7)], "text": 'a, "b"\nc 4', "length": ROWS, "label": 1})


def lines(template, header="", items=None):
    return header + "".join(template.format(*item) + "\n" for item in items or enumerate(ROWS))


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


TEXTS = {
    "one a line": lines("{1}"),
    "floats": lines("{1}.0"),
    "three decimals": lines("{1}.000"),
    "savetxt": lines("{1:.18e}", "# length\n"),
    "decimal commas": lines("{1},0", "length\n"),
    "quoted thousands": lines('"{1:,}"', "Length\n"),
    "any header": lines("{1}", "longueur\n"),
    "title with a year": lines("{1}", "Export of 2024\n\nlength\n"),
    "title alone": lines("{1}", "My data set, version 2\n"),
    "one line": ", ".join(map(str, ROWS)),
    "one line, quoted": ",".join(f'"{n}"' for n in ROWS),
    "empty rows": lines("u{0},{1}\n\n,", "\n\nid,length\n"),
    "histogram": lines("{},{}", "length,count\n", HISTOGRAM),
    "histogram, reversed": lines("{1};{0}", "Count;LENGTH\n", HISTOGRAM[::-1]),
    "histogram, titled": lines("{}\t{}", "Sequence lengths\t\nYear\t2024\nlen\tfrequency\n", HISTOGRAM),
    "histogram, commented header": lines("{} {}", "# length count\n", HISTOGRAM),
    "histogram with a note": lines("{},{},ok", "length,count,note\n", HISTOGRAM),
    "histogram with an index": pd.DataFrame(HISTOGRAM, columns=["length", "count"]).to_csv(),
    "value_counts": FRAME["length"].value_counts().to_csv(),
    "value_counts, no name": pd.Series(ROWS).value_counts().to_csv(),
    "groupby size": FRAME.groupby("length").size().to_csv(),
    "wide": FRAME.to_csv(index=False),
    "wide with an index": FRAME.to_csv(),
    "wide tabs": FRAME.to_csv(sep="\t"),
    "stray quotes in tabs": lines('"so\t{1}', "text\tlength\n"),
    "lists in tabs": lines("[1, 2]\t{1}\t[0, 1]", "tokens\tlength\ttags\n"),
    "series": pd.Series(ROWS).to_csv(),
    "shuffled series": pd.Series(ROWS, index=[4, 0, 6, 2, 1, 5, 3], name="length").to_csv(),
    "paths and frames": lines("clips/{0}.flac\t{1}"),
    "series, no header": pd.Series(ROWS).to_csv(header=False),
    "only candidate": lines("{0},a{0}.wav,{1},0.5", "id,path,size,score\n"),
    "semicolons": lines("u{0};{1},0;0,5", "sep=;\nid;NumFrames;score\n"),
    "row names without a heading": lines('"{0}" {1} 3', '"length" "label"\n'),
    "trailing delimiter": lines("u{0},{1},", "id,length\n"),
    "beside a maximum": lines("{1},2000", "n_tokens,max_length\n"),
    "rows that have a count": lines("u{0},{1},2", "id,length,count\n"),
    "joined files": lines("id,length\nu{0},{1}"),
    "kaldi": lines("103-1240-{0:04} {1}"),
    "kaldi, padded ids": lines("{0:03}7\t {1}"),
    "kaldi, titled": lines("u{0} {1}", "Lengths (frames)\n"),
    "spaces and quotes": lines('{0} "a b" {1}', ' text "Length (tokens)"\n'),
    "tabs below a comment": lines("{0}\t{1}\t1", "# made 2024\n\tLength (tokens)\tlabel\n"),
    "json by id, with lists": json.dumps({f"u{i}": {"tags": [1] * (i % 2), "size": n} for i, n in enumerate(ROWS)}),
    "json columns, with lists": pd.DataFrame({"size": ROWS, "tags": [[1] * (i % 2) for i in range(7)]}).to_json(),
    "json below a comment": "// exported today\n" + json.dumps({"lengths": ROWS}),
    "json": json.dumps(ROWS),
    "json, indented": json.dumps({"name": "train", "lengths": ROWS}, indent=2),
    "json with a summary": json.dumps({"num_samples": 7, "data": ROWS}),
    "json, nested": json.dumps({"train": {"lengths": ROWS}}),
    "json by id": json.dumps({f"u{i}": n for i, n in enumerate(ROWS)}),
    "json histogram": json.dumps([{"length": n, "count": c} for n, c in HISTOGRAM]),
    "json histogram columns": json.dumps({"length": [n for n, _ in HISTOGRAM], "count": [c for _, c in HISTOGRAM]}),
    "json counter": json.dumps({"histogram": Counter(ROWS)}),
    "json series": pd.Series(ROWS).to_json(),
    "json lines": FRAME.to_json(orient="records", lines=True),
    "json lines of tokens": lines('{{"input_ids": {1}, "label": 1}}\n', items=[(0, [9] * n) for n in ROWS]),
    "json lines of code": lines('{{"text": "a[i]; b", "length": {1}}}\n'),
    "json lines, nested": lines('{{"id": {0}, "audio": {{"frames": {1}.0}}}}\n'),
    **{f"json {form}": FRAME.to_json(orient=form) for form in ("records", "columns", "index", "split", "table")},
}


@pytest.mark.parametrize("form", TEXTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_way_of_saving_gives_the_same_lengths(read, form, encoding, newline):
    found = read(TEXTS[form].replace("\n", newline).encode(encoding))
    assert (found.count, found.total, found.longest) == (7, 1280, 1205)
    assert found.rows().tolist() == (ROWS if found.has_row_order else sorted(ROWS))


@pytest.mark.parametrize(
    "content",
    [
        npy(np.array(ROWS, dtype=">u2")),
        npy(np.array(ROWS, dtype=np.float32)[:, None]),
        npy(np.array(list(enumerate(ROWS)), dtype=[("id", "i4"), ("length", "i8")])),
        gzip.compress(TEXTS["json lines"].encode()),
        TEXTS["kaldi"].encode("utf-16-be"),
        lines("é{0};{1}", "clé;longueur\n").encode("cp1252"),
    ],
    ids=range(6),
)
def test_the_format_is_told_from_the_content(read, content):
    assert read(content).rows().tolist() == ROWS


@pytest.mark.parametrize("content", [lines("{} {}", "Sequence lengths\n", HISTOGRAM), '{"size": 32, "count": 1}'])
def test_a_title_is_no_header_and_a_record_no_map_of_ids(read, content):
    with pytest.raises(InputError, match="ambiguous"):
        read(content)


def test_whole_numbers_in_the_column_that_was_asked_for_are_lengths(read):
    assert read(lines("u{0},{1}", "id,duration\n"), column="duration").rows().tolist() == ROWS


def test_a_streamed_array_may_hold_pythons_nan(read, monkeypatch):
    monkeypatch.setattr(records, "STREAMED_CHARS", 10)
    scores = float("nan"), float("inf"), float("-inf")
    assert read(json.dumps([{"length": n, "score": scores[n % 3]} for n in ROWS])).rows().tolist() == ROWS


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("5\n\n-3\n", 3, "negative"),
        ("5\n2.5\n", 2, "fractional"),
        ("n/a\n5\n6\n", 1, "not a length"),
        ("length\nabc\n5\n", 2, "not a length"),
        ("length\nabc\n", 2, "not a length"),
        ("5\n6\nlength\n7\n", 3, "not a length"),
        ('length\n5\n""\n6\n', 3, "missing"),
        ("length\n5\n#N/A\n", 3, "not a length"),
        ("5\ninf\n", 2, "not a length"),
        ("5\n1e30\n", 2, "limit"),
        ("id,length\na,\nb,5\n", 2, "missing"),
        ('text,length\n"a\nb",5\nc,x\n', 4, "not a length"),
        ("id,length\na,5\nb,c,6\nd,7\n", 3, "3 cells"),
        ('id,length\na,5\n"b,6\nc,7\n', 4, "quotes"),
        ("id,length\na,5\nb,6\nTotal,11\n\n", 4, "summary"),
        ("id;length\na;512\nb;1.000\n", 3, "ambiguous"),
        ("length,count\n5,2\n6,-1\n", 3, "count"),
        ("u1 5\nu2\nu3 7\n", 2, "missing"),
        ("u1\nu2 5\nu3 7\n", 1, "missing"),
        ("u1 abc\nu2 5\nu3 7\n", 1, "not a length"),
        ("Export 2024\nu1 5\nu2 5\nu3 7\n", 1, "title"),
        ("[5,\n6", 2, "JSON"),
        ('{"length": 5}\n\n{"id": 1}\n', 3, "missing"),
        ('{"length": 5}\n{"length": }\n', 2, "JSON"),
        ("My data\n[5, 6, 7]", 2, "JSON"),
        ("512\n1.000\n730\n", 2, "ambiguous"),
        ("1.000\n2.000\n3.000\n4.000\n", 1, "ambiguous"),
        ("length,count\n5,512\n6,2.000\n", 3, "ambiguous"),
    ],
)
def test_a_bad_length_is_reported_with_file_and_line(read, content, line, cause):
    with pytest.raises(InputError, match=rf"lengths\.txt, line {line}: .*{cause}") as caught:
        read(content)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[\n5,\n-6\n]", "item 1: .*negative"),
        ("[1,\ntrue]", "item 1: .*not a length"),
        ('{"a": [],\n"lengths": [5,\nnull]}', "item 1: .*missing"),
        ('{"u1": 5,\n"u2": 1.5}', "key 'u2': .*fractional"),
        ('{"u1": 5,\n"u2": [3]}', "key 'u2': .*not a length"),
    ],
)
def test_a_bad_length_in_a_json_document_is_reported_with_its_item_or_key(read, content, message):
    with pytest.raises(InputError, match=rf"lengths\.txt, {message}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "column", "total"),
    [
        ("src_len,tgt_len\n5,6\n7,9\n", "TGT_LEN", 15),
        ("5,10\n7,3\n", 1, 13),
        ("Lengths\n5,10\n7,3\n", 0, 12),
        ('{"lengths": {"5": 2}, "about": {"year": 2024}}', "keys", 10),
        ("u1 5,80\nu2 7,80\n", 1, 12),
        ("split,length,count\na,5,2\nb,5,3\n", "length", 10),
        (lines("{0}0,{1}", "length,Anzahl\n", [(i, 2) for i in range(1, 9)]), "length", 360),
        ('{"5": 10, "7": 3}', "keys", 71),
        ('{"5": 10, "7": 3}', "values", 13),
        ('{"train": [5, 6], "dev": [7]}', "dev", 7),
        (npy(np.array([[5, 10], [7, 3]])), 0, 12),
        ("[[1, 2, 3], [4]]", 0, 4),
        ("[[80, 312], [80, 400]]", 1, 712),
        (",length\n7,3\n12,2\n30,1\n", "index", 75),
        (",length\n7,3\n12,2\n30,1\n", "length", 6),
        (",0\n7,2\n12,9\n30,4\n", 0, 242),
        (",index,length\n0,7,3\n1,12,2\n", "index", 45),
        ("a.wav,3\nb.wav,5\nc.wav,3\n", 1, 11),
        ('[["clips/a", 1], ["clips/b", 17]]', 1, 18),
        ("text,emotion\nyes,1\nno,2\nwell,1\n", "emotion", 4),
        ("id,size,pitch\na,5,0.5\nb,6,0.7\n", "size", 11),
        ('{"a.wav": 0, "b.wav": 4}', "values", 4),
        ("a.wav,19\nb.wav,26\nc.wav,19\nd.wav,26\n", 1, 90),
        ("[[[5, 6, 7], 3], [[5], 7]]", 0, 4),
    ],
    ids=range(24),
)
@pytest.mark.filterwarnings("ignore:.*length zero")
def test_doubt_is_an_error_that_column_settles(read, content, column, total):
    with pytest.raises(InputError, match=r"ambiguous.*column="):
        read(content)
    assert read(content, column=column).total == total


def test_naming_the_length_column_keeps_a_histogram_a_histogram(read):
    assert read(TEXTS["histogram"], column="length").count == 7


def test_kaldi_files_may_have_numbers_as_ids(read):
    assert read("1001 5\n1002 7\n", name="utt2num_frames").total == 12


def test_rows_of_length_zero_are_counted_and_reported(read):
    with pytest.warns(UserWarning, match="2 of 3 rows have length zero"):
        found = read("0\n5\n0\n")
    assert (found.count, found.zeros) == (3, 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no lengths"),
        ("length,count\n", "no lengths"),
        ("[]", "no lengths"),
        ("id,text\na,b\n", "length"),
        ("[" * 100_000, "nested too deeply"),
        ('{"a":' * 50 + "[1]" + "}" * 50, "nested too deeply"),
        ('{"u1": 5, "u1": 6}', "twice"),
        (b"PK\x03\x04rest", "zip"),
        (bytes(100), "binary"),
        (gzip.compress(b"5\n" * 1000)[:-12], "cannot be read"),
        (npy(np.array([5, None])), "Python objects"),
        (npy(np.arange(100))[:-8], "damaged"),
        (npy(np.array([5, -1])), "item 1.*negative"),
    ],
    ids=range(13),
)
def test_an_unusable_file_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(InputError, match=rf"lengths\.txt.*{cause}"):
        read(content)


def test_a_missing_file_or_column_is_named(read, tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv cannot be read"):
        rp.read_lengths(tmp_path / "absent.csv")
    with pytest.raises(InputError, match=r'no column "size".*"length", "count"'):
        read(TEXTS["histogram"], column="size")


@pytest.mark.parametrize(
    ("module", "limit", "content"),
    [
        (values, "MAX_FILE_ROWS", "5\n" * 200),
        (values, "MAX_FILE_ROWS", npy(np.ones(200))),
        (reading, "MAX_FILE_BYTES", "5\n" * 200),
        (reading, "MAX_FILE_BYTES", gzip.compress(b"5\n" * 2000)),
        (reading, "MAX_LINE_CHARS", "5 " * 100_000),
        (records, "MAX_OBJECT_PARTS", json.dumps({f"u{i}": 5 for i in range(200)})),
    ],
    ids=range(6),
)
def test_a_file_past_a_limit_is_refused(read, monkeypatch, module, limit, content):
    monkeypatch.setattr(module, limit, 100)
    with pytest.raises(InputError, match="limit"):
        read(content)


@pytest.mark.parametrize(
    ("opening", "template", "closing"),
    [
        ("id,length\n", "u{0},{1}\n", "z,{0}"),
        ("[\n", "{1},\n", "{0}]"),
        ("[\n", '{{"text": "}},],", "spans": [{{}},[],1], "length": {1}}},\n', '{{"length": {0}}}]'),
        ("\n", '{{"length": {1}}}\n', '{{"length": {0}}}'),
    ],
)
def test_files_of_many_blocks_keep_every_row_and_its_place(read, monkeypatch, opening, template, closing):
    monkeypatch.setattr(records, "STREAMED_CHARS", 1000)
    rows = np.random.default_rng(0).integers(1, 100_000, 60_000).tolist()
    body = opening + "".join(template.format(*item) for item in enumerate(rows))
    assert read(body + closing.format(9)).rows().tolist() == [*rows, 9]
    with pytest.raises(InputError, match="item 60000: " if opening == "[\n" else "line 60002: "):
        read(body + closing.format(-9))


def test_a_streamed_array_that_is_cut_short_is_refused(read, monkeypatch):
    monkeypatch.setattr(records, "STREAMED_CHARS", 100)
    with pytest.raises(InputError, match="not valid JSON"):
        read(json.dumps([5] * 2000)[:-1])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("12 a.txt\n7 b.txt\n19 total\n", "line 3.*summary"),
        ("length,label,count\n5,0,3\n5,1,2\n7,0,4\n", "may count the rows"),
        (pd.crosstab(FRAME["length"], [0, 1, 0, 1, 0, 1, 1]).to_csv(), "may count the rows"),
        (pd.DataFrame({"length": [*range(1, 9), 3], "path": "a"}).groupby("length").count().to_csv(), "may count"),
        ("wav_filename,wav_filesize,transcript\na.wav,51244,hi\nb.wav,9044,no\n", "no column of lengths"),
        ("length,size\n5,30\n7,20\n", "may count the rows"),
        ("length,proportion\n7,0.6\n5,0.4\n", "may count the rows"),
        ('{"format": "rnnprof.profile", "picture": {"lengths": [4, 2]}}', "saved profile"),
    ],
)
def test_a_file_that_only_looks_like_rows_is_refused(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_a_last_row_whose_text_is_total_is_a_row(read):
    assert read("length,word\n3,one\n4,four\n5,total\n").total == 12
