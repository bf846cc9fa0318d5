"""Describes the public interface, a line for each promise, by using it as a user would.

``python -m tests.formats.interface`` adds to ``interface.txt``, once at each release. No line is ever taken out.
"""

import contextlib
import importlib
import inspect
import io
import json
import re
import tomllib
import types
from dataclasses import replace
from pathlib import Path

import jupyter_rnnprof as rp
from jupyter_rnnprof.api import of_result
from jupyter_rnnprof.cli.main import main
from jupyter_rnnprof.results.decoding import Decoding

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[1]
RELEASED = FOLDER / "interface.txt"


def signature(name, function):
    """Each parameter with its place and default, and the required ones together, so that none can be added."""
    parameters = inspect.signature(function).parameters.values()
    yield f"{name} requires ({', '.join(each.name for each in parameters if each.default is each.empty)})"
    for place, each in enumerate(parameters):
        where = "by keyword" if each.kind is each.KEYWORD_ONLY else f"at {place}, {each.kind.description}"
        yield f"{name} takes {each.name}{'' if each.default is each.empty else f'={each.default!r}'} {where}"


def attributes(name, value):
    for attribute in dir(value):
        if not attribute.startswith("_"):
            yield f"{name}.{attribute}"
            if isinstance(method := getattr(value, attribute), types.MethodType):
                yield from signature(f"{name}.{attribute}", method)


def python_names():
    for name in rp._HOMES:
        yield f"rp.{name}"
        if name != "Profile":  # Users get one from profile() or load().
            yield from signature(f"rp.{name}", getattr(rp, name))
    run = rp.load(FOLDER / "profile-v1.json")
    verdict = run.verdict()
    values = {
        "run": run,
        "run.forward": run.forward,
        "run.timing": run.timing,
        "run.evidence[0]": run.evidence[0],
        "run.layers[0]": run.layers[0],
        "run.compare()": run.compare(),
        "run.what_if()": run.what_if(),
        "run.verdict()": verdict,
        "run.verdict().options[0]": verdict.options[0],
        "rp.read_lengths(path)": rp.read_lengths("ud-ewt"),
        "rp.BucketBatchSampler(lengths)": rp.BucketBatchSampler([3, 1]),
    }
    for name, value in values.items():
        yield from attributes(name, value)
    generated = replace(run._result, decoding=Decoding(run.forward, run.forward, 1, 0, 0, 1.0, 1.0), peak_bytes=1)
    others = (of_result(generated), rp.load(FOLDER / "ranks-v1"), rp.load(FOLDER / "leak-v2.json"))
    yield from (f"metric {key}" for each in (run, *others) for key in each.metrics())
    for place, (column, dtype) in enumerate(run.to_dataframe().dtypes.items()):
        yield f"column {place}: {column}, {dtype}"
    for name, panel in {"run.panel()": run.panel(), "run.panel(lengths)": run.panel([3, 1])}.items():
        yield from (f"{name}.{trait}" for trait in panel.keys if not trait.startswith("_"))
        panel.close()


def printed_help(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main([*words, "--help"])
    return output.getvalue()


def flags(command, manual):
    for line in re.findall(r"^  (-.*?)(?:  |$)", manual, re.MULTILINE):
        valued = " VALUE" * (not line.split()[-1].startswith("-"))
        yield from (f"{command} {flag}{valued}" for flag in re.findall(r"(?:^| )(-[\w-]+)", line))


def commands():
    yield from flags("rnnprof", printed_help())
    for command in re.findall(r"^    (\w+) ", printed_help(), re.MULTILINE):
        yield from flags(f"rnnprof {command}", printed_help(command))
    magics = importlib.import_module(rp.load_ipython_extension.__module__).ProfileMagics
    yield from flags("%%rnnprof", magics.rnnprof.__doc__)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield from (f"script {name}" for name in project["scripts"])
    yield from (f"nbconvert --to {name}" for name in project["entry-points"]["nbconvert.exporters"])


def routes():
    config = json.loads((ROOT / "labextension" / "server-config.json").read_text())
    (module,) = config["ServerApp"]["jpserver_extensions"]
    found = []
    application = types.SimpleNamespace(add_handlers=lambda host, handlers: found.extend(handlers))
    importlib.import_module(module)._load_jupyter_server_extension(
        types.SimpleNamespace(base_url="/", web_app=application)
    )
    return [f"route {pattern}" for pattern, _ in found]


def describe():
    return {*python_names(), *commands(), *routes()}


def is_documented(line):
    """An attribute is public only if the reference names it."""
    attribute = re.fullmatch(r"(?:run|rp\.\w+\()\S*?\.(\w+)(?: (?:takes|requires) .*)?", line)
    manual = (ROOT / "docs" / "reference.md").read_text("utf-8")
    return attribute is None or re.search(rf"[`.]{attribute[1]}[`(,\n]", manual) is not None


if __name__ == "__main__":
    before = RELEASED.read_text().splitlines() if RELEASED.exists() else []
    RELEASED.write_text("\n".join(sorted({*before, *filter(is_documented, describe())})) + "\n")
