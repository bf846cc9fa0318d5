"""Parses the command line and hands over to one command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from .. import __version__
from ..support.errors import InputError

# Each is a module of this package with configure(parser) and execute(args) -> exit status.
# One that has own_words(words) -> count parses only that many, and gets the others untouched as args.rest.
# Only the chosen one is imported, since torch and Jupyter are slow to load and may be absent.
COMMANDS = {
    "run": "profile an unchanged script",
    "report": "export a notebook or a saved profile as HTML or PDF",
    "lengths": "show the padding of a length file under each batching policy",
    "diff": "compare two saved profiles",
    "inspect": "list what a recording holds",
    "replay": "check a recording, and time it packed against dense",
}


class _CommandParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status; bad input gives one line and status 2."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _CommandParser(prog="rnnprof", description="A profiler for PyTorch sequence models.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    own = len(words)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:
            try:
                module = import_module(f".{name}", __package__)
            except ModuleNotFoundError as error:
                parser.exit(2, f"rnnprof: {name} needs {error.name}. Install this package with its dependencies.\n")
            module.configure(command)
            own = 1 + getattr(module, "own_words", len)(words[1:])
    args, unknown = parser.parse_known_args(words[:own], argparse.Namespace(rest=words[own:]))
    if unknown:
        commands.choices[args.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    # A script's standard output stays as it is. For the rest, a terminal that lacks a character must not be an error.
    if args.command != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(import_module(f".{args.command}", __package__).execute(args))
    except BrokenPipeError:
        # The reader, such as head, has gone. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except InputError as error:
        print(f"rnnprof: {error}", file=sys.stderr)
        return 2
