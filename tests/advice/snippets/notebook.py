"""A notebook for tests to follow advice in, as its user would."""

import re
import textwrap

import pytest

from jupyter_rnnprof.advice.snippets import code_for
from jupyter_rnnprof.advice.verdict import verdict
from jupyter_rnnprof.predict.observed import observed_in
from jupyter_rnnprof.results import storage
from jupyter_rnnprof.results.change import Change

HERE = re.compile(r"^( *)# HERE$", re.MULTILINE)  # Where a test expects code that cannot have a cell of its own.


class Notebook:
    def __init__(self, shell):
        self.shell, self.names = shell, shell.user_ns

    def run(self, *cells):
        for cell in cells:
            self.shell.run_cell(textwrap.dedent(cell).strip("\n"), store_history=True).raise_error()

    def profile(self, cell, flags="--no-rerun"):
        """Re-runs take longer than all the rest, and only the leak check needs them."""
        self.cell, self.flags = textwrap.dedent(cell).strip("\n"), flags
        self.run(f"%%rnnprof -o run --no-compare {flags}\n{self.cell}")
        self.result = self.names["run"]._result
        assert self.result.failure is None
        storage.save(self.result, "run.json")  # It holds the loop's own numbers, such as pad values of -100.
        assert storage.read("run.json").loop == self.result.loop
        return self.result

    def code(self, change):
        return code_for(self.result, observed_in(self.result).setting, change)

    def paste(self, code):
        """Twice, and then the cell is profiled again."""
        assert code.startswith("# Put this") == bool(HERE.search(self.cell)), code
        if not HERE.search(self.cell):
            self.run(code, code)
        return self.profile(HERE.sub(lambda here: textwrap.indent(f"{code}\n{code}", here[1]), self.cell), self.flags)

    def apply(self, **change):
        return self.paste(self.code(Change(**change)))

    def follow(self, name):
        """Takes the verdict's option, and holds it to its word."""
        before = self.profile(self.cell, flags="") if "pack" in name else self.result  # It must be shown harmless.
        option = next(option for option in verdict(before).options if option.name == name)
        after = self.paste(option.code)
        assert before.forward.macs / after.forward.macs == pytest.approx(option.flop_ceiling, rel=0.05), option.code
        assert after.forward.waste == pytest.approx(option.waste, abs=0.04), option.code
        assert after.forward.waste < before.forward.waste - 0.1
        return option.code


def lengths_of(result):
    return sorted(length for batch in result.main_batches for length in batch.lengths)
