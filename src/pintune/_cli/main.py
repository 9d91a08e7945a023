"""Parse the command line, run a command, and turn what it raises into a message and a status."""

import argparse
import functools
import importlib
import os
import pkgutil
import sys
import time
import traceback
import warnings
from collections.abc import Sequence

from pintune._cli import commands
from pintune._cli.console import KEYWORDS, note, say_json, with_flags
from pintune._errors import is_out_of_memory
from pintune._notes import listening
from pintune._progress import logged
from pintune._store.interrupts import interruptible
from pintune._tune.result import TuningError
from pintune._version import __version__
from pintune._workflow.results import Refusal

BROKEN, BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pintune",
        description="Teach a trained model new samples while pinned samples keep their answers.",
        epilog="Exit status: 0 all pins hold, 1 pins broken, no solution or over budget, "
        "2 bad input or another error.",
    )
    parser.add_argument("--version", action="version", version=f"pintune {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        about = module.__doc__ or ""
        command = subparsers.add_parser(
            found.name, help=about.partition("\n")[0], description=about, allow_abbrev=False
        )
        module.add_arguments(command)
        KEYWORDS.update(action.dest for action in command._actions if action.option_strings)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    start, status, code, details = time.perf_counter(), "error", BAD_INPUT, {}
    remark = functools.cache(note)  # Each is said once.
    try:
        with (
            interruptible(whole_process=argv is None),
            logged(note),
            listening(remark),
            warnings.catch_warnings(),
        ):
            warnings.showwarning = lambda message, *where, **more: remark(str(message))
            code = args.run(args)
            sys.stdout.flush()
            return code
    except TuningError as error:
        status, message, code = error.status, str(error), BROKEN
        details = error.result.to_dict() if isinstance(error.result, Refusal) else {}
    except ModuleNotFoundError as error:
        advice = 'install the extras, with pip install ".[all]" in a checkout of pintune'
        message = f"this needs {error.name}: {advice}"
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (ValueError, OSError) as error:
        message = str(error)
    except Exception as error:  # Python would exit with 1, which says that pins are broken.
        message = "out of memory; try smaller files"
        if not is_out_of_memory(error):
            traceback.print_exc()
            message = f"an unexpected error, which may be a fault of pintune's: {error!r}"
    except KeyboardInterrupt:
        status, message, code = "interrupted", "interrupted", INTERRUPTED
    note(message)
    if getattr(args, "json", False):
        if "seconds" in args.on_failure:
            details["seconds"] = time.perf_counter() - start
        say_json(
            {
                "ok": False,
                "status": status,
                **args.on_failure,
                **details,
                "error": with_flags(message),
            }
        )
    return code
