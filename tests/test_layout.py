"""The rules of docs/architecture.md that import-linter cannot hold."""

import ast
from collections import Counter
from pathlib import Path

import jupyter_rnnprof as rp
from jupyter_rnnprof.results.variant import Variant

ROOT = Path(rp.__file__).parent
TREES = {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py")}


def nodes(kind):
    return [(path, node) for path, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kind)]


def test_no_two_classes_share_a_name():
    names = Counter(node.name.lstrip("_") for _, node in nodes(ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_variants_are_spelled_in_one_file():
    other_uses = {"views/dataframe.py", "speedup/accelerate.py"}  # Two columns' names, and a word of a sentence.
    found = {path for path, node in nodes(ast.Constant) if node.value in list(Variant)}
    assert found - other_uses == {"results/variant.py"}


def test_the_architecture_page_has_a_line_for_each_package_and_names_only_real_files():
    spans = set((ROOT.parent / "docs" / "architecture.md").read_text("utf-8").split("`")[1::2])
    packages = {path.removesuffix("__init__.py") for path in TREES if path.endswith("/__init__.py")}
    assert packages - spans == set()
    files = {span for span in spans if span.endswith(".py")}
    assert [name for name in files if name not in TREES and not (ROOT.parent / name).exists()] == []
