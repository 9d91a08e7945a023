"""Write a folder as it was before its last round."""

import argparse

from pintune._cli import flags
from pintune._cli.console import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder that fix or unpin wrote")
    flags.add_out(parser)
    flags.add_history(parser)
    flags.add_device(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from pintune._workflow.revise import undo

    return show(undo(**flags.keywords(args)), args)
