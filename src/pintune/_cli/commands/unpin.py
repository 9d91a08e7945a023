"""Write a folder without the pins on some inputs, or without any. The weights stay the same."""

import argparse

from pintune._cli import flags
from pintune._cli.console import conclude, holding
from pintune._cli.formats.cells import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder that pintune wrote")
    parser.add_argument("file", nargs="?", metavar="FILE", help="the inputs to release")
    parser.add_argument(
        "--all",
        action="store_true",
        help="write the model alone, with no history: no pins, no report and no undo",
    )
    parser.add_argument(
        "--forget",
        action="store_true",
        help="erase those inputs from the whole history, so that undo can't bring them back",
    )
    flags.add_out(parser)
    flags.add_history(parser)
    flags.add_json(parser)
    flags.add_device(parser)
    flags.add_columns(parser)
    flags.add_dialect(parser)
    flags.add_language(parser)


def run(args: argparse.Namespace) -> int:
    if args.all == (args.file is not None):
        raise ValueError("unpin needs either a FILE of inputs to release, or --all")

    from pintune._cli.operations.revising import strip, unpin

    removed, pins = strip(args) if args.all else unpin(args)
    verb = "Forgot" if args.forget else "Removed"
    summary = f"{verb} {counted(removed, 'pin')}. {holding(pins)}. Wrote {args.out}"
    return conclude(args, "unpinned", summary, pins=pins, removed=removed)
