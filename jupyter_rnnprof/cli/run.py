"""``rnnprof run``: profile an unchanged script. Nothing imported here may import torch or numpy."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..distributed.launcher import rank_file, this_rank
from ..recording.flags import add_recording_flags, check_recording_flags
from ..support.errors import InputError
from ..support.files import writable
from ..support.flag_types import expression, positive, whole_number
from .job import Job
from .script import Script, print_error

_SWITCHES = ("-h", "--help", "-m", "--no-compare", "--no-rerun", "--fail-on-leak")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "rnnprof run [OPTIONS] (SCRIPT | -m MODULE) [ARGUMENTS ...]"
    parser.epilog = "Everything after SCRIPT or MODULE goes to the script. The summary goes to standard error."
    parser.allow_abbrev = False
    add = parser.add_argument
    add("-o", "--output", metavar="PATH", help="where to save the profile; under torchrun, a folder")
    add("-m", dest="as_module", action="store_true", help="run a module, as python -m does")
    add("--skip", type=whole_number(0), default=0, metavar="N", help="warm-up steps to leave out")
    add("--steps", type=whole_number(1), metavar="N", help="stop watching after this many steps; the script runs on")
    add("--lengths", type=expression, metavar="EXPR", help="the rows' real lengths, evaluated at each model call")
    add("--pad-id", type=int, metavar="ID", help="the token id that fills the padding")
    add("--no-compare", dest="compare", action="store_false", help="skip the timed re-runs after the script")
    add("--no-rerun", dest="rerun", action="store_false", help="never call the model again, not even for the waste")
    add("--budget", type=positive, default=3.0, metavar="SECONDS", help="for each of the two re-runs (default: 3)")
    add(
        "--fail-on-leak", action="store_true", help="exit with 3 if padding leaks, and with 4 if that cannot be checked"
    )
    add_recording_flags(parser.add_argument_group("recording", "Under torchrun, PATH is a folder.").add_argument)


def own_words(words: Sequence[str]) -> int:
    """How many come before the script's name. argparse would look for its own flags among the script's."""
    count = 0
    while count < len(words) and words[count].startswith("-") and words[count] != "--":
        word = words[count]
        joined = "=" in word or (len(word) > 2 and not word.startswith("--"))
        count += 1 if joined or word in _SWITCHES else 2
    return count


def execute(args: argparse.Namespace) -> int:
    words = args.rest[1:] if args.rest[:1] == ["--"] else args.rest
    if not words:
        raise InputError("No script is named. Write rnnprof run -o run.json script.py, or -m and a module.")
    check_recording_flags(args)
    script = Script(words[0], words[1:], as_module=args.as_module)
    output, recording = _destination(args.output, ".json"), _destination(args.record, ".safetensors")
    taken = [path.resolve() for path in (output, recording, None if args.as_module else Path(words[0])) if path]
    if len(set(taken)) < len(taken):
        raise InputError("The script, the profile and the recording must be different files. Check -o and --record.")

    job = Job(args, script, output, recording)
    job.begin()
    try:
        script.run()
    except SystemExit as stop:
        succeeded = stop.code is None or stop.code == 0
        if (status := job.end(None if succeeded else stop)) and succeeded:
            return status
        raise
    except BaseException as error:  # noqa: BLE001 (the interpreter's own last resort)
        print_error(error)
        job.end(error)
        if isinstance(error, KeyboardInterrupt):
            script.die_interrupted()
        return 1
    return job.end(None)


def _destination(given: str | None, suffix: str) -> Path | None:
    """The file that this process writes, checked now so that a long run is not lost."""
    if given is None:
        return None
    if (ranks := this_rank()) is None or ranks.origin is None:
        return writable(given)
    folder = Path(given).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder} cannot be the ranks' folder: {error.strerror}. Choose another.") from None
    return writable(folder / rank_file(ranks.origin.rank, suffix))
