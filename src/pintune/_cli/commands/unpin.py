"""Write a folder without the pins on some inputs, or without any. The weights stay the same."""

import argparse

from pintune._cli import flags
from pintune._cli.console import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder that pintune wrote")
    parser.add_argument("data", nargs="?", metavar="FILE", help="the inputs to release")
    flags.switch(
        parser, "--all", "write the model alone, with no history: no pins, no report and no undo"
    )
    flags.switch(
        parser,
        "--forget",
        "erase those inputs from the whole history, so that undo can't bring them back",
    )
    flags.add_out(parser)
    flags.add_history(parser)
    flags.add_json(parser)
    flags.add_device(parser)
    flags.add_columns(parser)
    flags.add_dialect(parser)
    flags.add_language(parser)


def run(args: argparse.Namespace) -> int:
    from pintune._workflow.revise import unpin

    return show(unpin(**flags.keywords(args)), args)
