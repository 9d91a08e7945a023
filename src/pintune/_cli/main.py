"""Parse the command line, run a command, and turn what it raises into a message and a status."""

import argparse
import importlib
import logging
import os
import pkgutil
import sys
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pintune import __version__
from pintune._cli import commands
from pintune._cli.console import note, say_json
from pintune._cli.interrupts import interruptible
from pintune._cli.operations.refusal import RefusedError
from pintune._cli.store.pin_lines import pin_record
from pintune._errors import Caution, is_out_of_memory
from pintune._progress import logged
from pintune._tune.result import TuningError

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
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    start = time.perf_counter()
    details: dict[str, object] = {}
    try:
        with interruptible(whole_process=argv is None), _quiet(), logged(note):
            code = args.run(args)
            sys.stdout.flush()
            return code
    except RefusedError as error:
        status, message, code = error.status, str(error), BROKEN
        details = {"pins": error.held, "broken": [pin_record(pin) for pin in error.pins]}
        details |= error.details
    except TuningError as error:
        status = error.result.status if error.result is not None else "stalled"
        message, code = str(error), BROKEN
    except ModuleNotFoundError as error:
        advice = 'install the extras, with pip install ".[all]" in a checkout of pintune'
        status, message, code = "error", f"this needs {error.name}: {advice}", BAD_INPUT
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (ValueError, OSError) as error:
        status, message, code = "error", str(error), BAD_INPUT
    except Exception as error:  # Python would exit with 1, which says that pins are broken.
        status, message, code = "error", "out of memory; try smaller files", BAD_INPUT
        if not is_out_of_memory(error):
            traceback.print_exc()
            message = f"an unexpected error, which may be a fault of pintune's: {error!r}"
    except KeyboardInterrupt:
        status, message, code = "interrupted", "interrupted", INTERRUPTED
    note(message)
    if getattr(args, "json", False):
        promised = getattr(args, "on_failure", {})
        if "seconds" in promised:
            details["seconds"] = time.perf_counter() - start
        say_json({"ok": False, "status": status, **promised, **details, "error": message})
    if getattr(args, "distributed", False) and code != INTERRUPTED:
        _release_the_others()
    return code


def _release_the_others() -> None:
    """Under torchrun they wait for this process, if it has failed before meeting them."""
    import torch.distributed as dist

    from pintune._tune.link import withdraw

    if not dist.is_initialized():
        withdraw()


@contextmanager
def _quiet() -> Iterator[None]:
    """Warnings are notes, and commands give cautions themselves. torchao logs as it loads."""
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(_is_error)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Caution)
        warnings.showwarning = lambda message, *where, **more: note(str(message))
        yield


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
