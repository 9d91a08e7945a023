"""List the rounds that made a folder."""

import argparse

from pintune._cli import flags
from pintune._cli.console import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder that pintune wrote")
    flags.add_history(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from pintune._workflow.log import log

    return show(log(**flags.keywords(args)), args)
