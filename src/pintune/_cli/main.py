"""Parse the command line, run a command, and turn what it raises into a message and a status."""

import argparse
import importlib
import json
import pkgutil
import sys
from collections.abc import Sequence

from pintune import __version__
from pintune._cli import commands
from pintune._errors import TuningError

BROKEN, BAD_INPUT, INTERRUPTED = 1, 2, 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pintune",
        description="Teach a trained model new samples while pinned samples keep their answers.",
        epilog="Exit status: 0 all pins hold, 1 pins broken or no solution, 2 bad input.",
    )
    parser.add_argument("--version", action="version", version=f"pintune {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        about = module.__doc__ or ""
        command = subparsers.add_parser(found.name, help=about.partition("\n")[0], description=about)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        return args.run(args)
    except TuningError as error:
        return _fail(args, error.result.status if error.result else "stalled", str(error), BROKEN)
    except ModuleNotFoundError as error:
        advice = 'install the extras, with pip install ".[all]" in a checkout of pintune'
        return _fail(args, "error", f"this needs {error.name}: {advice}", BAD_INPUT)
    except (ValueError, OSError) as error:
        return _fail(args, "error", str(error), BAD_INPUT)
    except KeyboardInterrupt:
        return _fail(args, "interrupted", "interrupted", INTERRUPTED)


def _fail(args: argparse.Namespace, status: str, message: str, code: int) -> int:
    print(f"pintune: {message}", file=sys.stderr)
    if getattr(args, "json", False):
        print(json.dumps({"ok": False, "status": status, "error": message}))
    return code
