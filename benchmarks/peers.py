"""How many of the models in tests/cases/counts.py each profiler counts correctly. Nothing is timed.

python -m pip install --no-deps --target build/peers -r requirements-peers.txt
PYTHONPATH=build/peers python -m benchmarks.peers [--cases]

The peers also count biases, gates or norms, so "within 25%" is the column to judge them by. Where a tool's result can
be read in more than one way, the reading closest to the right answer is taken, case by case.
"""

import argparse
import contextlib
import importlib.metadata
import io
import logging
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Any

from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import jupyter_rnnprof as rp
from tests.cases.counts import CASES, Case

TOLERANCE = 0.25


@dataclass(frozen=True)
class Answer:
    readings: tuple[float, ...] = ()  # MACs; none if the tool raised.
    useful: int | None = None

    def closest(self, case: Case) -> float | None:
        return min(self.readings, key=lambda macs: abs(macs - case.macs), default=None)


class AsModule(nn.Module):
    """Lets a tool that takes only modules run a plain function."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


def rnnprof(model: nn.Module, args: tuple[Any, ...]) -> Answer:
    with rp.profile() as run:
        model(*args)
    return Answer((run.forward.macs,), run.forward.useful_macs)


def thop(model: nn.Module, args: tuple[Any, ...]) -> Answer:
    from thop import profile

    return Answer((profile(model, args, verbose=False)[0],))


def deepspeed(model: nn.Module, args: tuple[Any, ...]) -> Answer:
    from deepspeed.profiling.flops_profiler import FlopsProfiler

    profiler = FlopsProfiler(model)
    try:
        profiler.start_profile()
        model(*args)
        # Its MACs leave recurrent layers out, and its FLOPs have them.
        return Answer((profiler.get_total_macs(), profiler.get_total_flops() / 2))
    finally:
        # A failed start leaves torch patched, which would spoil the cases that follow.
        profiler.started = profiler.func_patched = True
        profiler.stop_profile()


def flop_counter(model: nn.Module, args: tuple[Any, ...]) -> Answer:
    with FlopCounterMode(display=False) as counter:
        model(*args)
    return Answer((counter.get_total_flops() / 2,))


def fvcore(model: nn.Module, args: tuple[Any, ...]) -> Answer:
    from fvcore.nn import FlopCountAnalysis

    # It calls a MAC a flop, and lists norms apart from products.
    by_operator = FlopCountAnalysis(model, args).by_operator()
    products = sum(macs for name, macs in by_operator.items() if "norm" not in name)
    return Answer((float(by_operator.total()), float(products)))


TOOLS = {
    "rnnprof": ("jupyter_rnnprof", rnnprof),
    "ultralytics-thop": ("ultralytics-thop", thop),
    "DeepSpeed's profiler": ("deepspeed", deepspeed),
    "torch's `FlopCounterMode`": ("torch", flop_counter),
    "fvcore": ("fvcore", fvcore),
}


def answers(tool: str) -> list[Answer]:
    warnings.simplefilter("ignore")
    logging.disable()
    found = []
    for case in CASES:
        model, args = case.build()
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                found.append(TOOLS[tool][1](model if isinstance(model, nn.Module) else AsModule(model), args))
        except ImportError:
            raise  # A broken installation is not the tool's fault.
        except Exception:
            found.append(Answer())
    return found


def score(found: list[Answer]) -> list[int]:
    pairs = list(zip(CASES, found, strict=True))
    errors = [abs(answer.closest(case) - case.macs) / (case.macs or 1) for case, answer in pairs if answer.readings]
    useful = sum(case.useful_macs is not None and answer.useful == case.useful_macs for case, answer in pairs)
    return [errors.count(0), sum(error <= TOLERANCE for error in errors), len(pairs) - len(errors), useful]


def ratio(case: Case, answer: Answer) -> str:
    macs = answer.closest(case)
    return "raised" if macs is None else "exact" if macs == case.macs else f"{macs / (case.macs or 1):.3f}x"


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", action="store_true", help="also print each tool's count over the right one")
    show_cases = parser.parse_args().cases
    try:
        versions = {tool: importlib.metadata.version(package) for tool, (package, _) in TOOLS.items()}
    except importlib.metadata.PackageNotFoundError as error:
        parser.error(f"{error.name} is not installed. See --help for the two commands.")
    # A process for each tool, so that none runs on what another has patched.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        results = dict(zip(TOOLS, pool.map(answers, TOOLS), strict=True))

    padded = sum(case.useful_macs is not None for case in CASES)
    columns = [f"Exact, of {len(CASES)}", f"Within {TOLERANCE:.0%}", "Raised an error", f"Useful MACs, of {padded}"]
    print_table(["Tool", "Version", *columns], [[tool, versions[tool], *score(results[tool])] for tool in TOOLS])
    if show_cases:
        print()
        rows = [[case.name, *(ratio(case, results[tool][i]) for tool in TOOLS)] for i, case in enumerate(CASES)]
        print_table(["Case", *TOOLS], rows)


if __name__ == "__main__":
    main()
