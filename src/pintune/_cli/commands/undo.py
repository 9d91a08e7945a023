"""Write a folder as it was before its last round."""

import argparse

from pintune._cli import flags
from pintune._cli.console import conclude, holding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder that fix or unpin wrote")
    flags.add_out(parser)
    flags.add_history(parser)
    flags.add_device(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from pintune._cli.operations.revising import undo

    ledger = undo(args)
    pins, rounds = len(ledger.pins), len(ledger.rounds)
    summary = f"Undid round {rounds + 1}. {holding(pins)}. Wrote {args.out}"
    return conclude(args, "undone", summary, pins=pins, rounds=rounds)
