import subprocess
import sys

from jupyter_rnnprof.cli.main import main


def test_the_table_shows_each_policy_the_cut_and_the_zeros(tmp_path, capsys):
    (path := tmp_path / "pairs.csv").write_text("src_len,tgt_len\n1,0\n1,2\n1,4\n1,10\n")
    assert main(["lengths", str(path), "--column", "tgt_len", "--batch-size", "2", "--max-length", "6"]) == 0
    shown = capsys.readouterr()
    table = {line.split()[0]: line.split()[1:4] for line in shown.out.splitlines() if line}
    assert table["fixed"] == ["50.00%", "24", "2"]
    assert table["sorted"] == ["25.00%", "16", "2"]
    assert table["random"][0] == f"{1 - 12 / (4 * (2 + 2 * 4 + 3 * 6) / 6):.2%}"
    assert "1 of 4 rows have length zero" in shown.out
    assert "loses 4 positions" in shown.out
    assert not shown.err


def test_an_error_is_one_line_that_names_the_flag(tmp_path, capsys):
    (path := tmp_path / "pairs.csv").write_text("src_len,tgt_len\n1,2\n")
    assert main(["lengths", str(path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "pairs.csv" in line
    assert line.endswith("--column.")


def test_the_command_imports_neither_torch_nor_a_library_for_files():
    code = "import sys; from jupyter_rnnprof.cli.main import main; main(['lengths', 'ud-ewt']); print(*sys.modules)"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "89.74%" in shown
    assert not {"torch", "pandas", "pyarrow", "openpyxl", "ijson"} & set(shown.split())


def test_durations_ask_for_the_rate_flag_and_the_column_is_named(tmp_path, capsys):
    (path := tmp_path / "train.csv").write_text("ID,duration\na,1.5\nb,2.25\n")
    assert main(["lengths", str(path)]) == 2
    assert capsys.readouterr().err.endswith("--rate.\n")
    assert main(["lengths", str(path), "--rate", "100"]) == 0
    assert 'column "duration" at 100 positions a second: 2 rows, 375 positions' in capsys.readouterr().out


def test_the_flag_is_named_in_the_advice_and_the_files_own_name_is_kept(tmp_path, capsys):
    (path := tmp_path / "column=2.csv").write_text("src_len,tgt_len\n3,4\n")
    assert main(["lengths", str(path)]) == 2
    line = capsys.readouterr().err
    assert "column=2.csv" in line
    assert line.endswith("--column.\n")
