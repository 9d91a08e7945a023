"""List the rows of a file that two models answer differently.

Where the file has the right answers, say which got worse and which better.
"""

import argparse
from pathlib import Path

from pintune._cli import flags
from pintune._cli.console import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help=flags.MODEL)
    parser.add_argument("new", metavar="NEW", help="another, for the same task")
    parser.add_argument("data", metavar="FILE", help="inputs, with or without their answers")
    parser.add_argument(
        "--report", "--out", type=Path, metavar="FILE", help="also write a page, such as diff.html"
    )
    parser.add_argument(
        "--review",
        type=Path,
        metavar="FILE",
        help="write the changed rows, to label for fix --reviewed (default: beside the report)",
    )
    flags.add_max_changed(parser, "past it, the exit status is 1")
    flags.add_history(parser, "NEW")
    flags.add_runtime(parser)
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="P",
        help="count the answers of at least this confidence, and the wrong ones among them "
        "(default: that of the folder's last round, or 0.9)",
    )
    flags.add_budget(parser, "a budget on the rows with answers (past it, the exit status is 1)")
    flags.add_json(parser)
    flags.add_reading(parser, labels=True)


def run(args: argparse.Namespace) -> int:
    from pintune._workflow.diff import diff

    return show(diff(**flags.keywords(args)), args)
