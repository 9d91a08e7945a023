"""Write a folder as it was before its last round."""

import argparse

from pintune._cli import flags
from pintune._cli.console import holding, say, say_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder that fix or unpin wrote")
    flags.add_out(parser)
    flags.add_device(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from pintune._cli.operations.revising import undo

    ledger = undo(args.folder, args)
    pins, rounds = len(ledger.pins), len(ledger.rounds)
    if args.json:
        say_json({"ok": True, "status": "undone", "pins": pins, "rounds": rounds, "out": args.out})
    else:
        say(f"Undid round {rounds + 1}. {holding(pins)}. Wrote {args.out}")
    return 0
