"""Check a model, an ONNX file or a server's answers against a folder's pins or a labelled file."""

import argparse

from pintune._cli import flags
from pintune._cli.console import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=f"{flags.MODEL}; or FILE.onnx")
    parser.add_argument(
        "--pins",
        action="append",
        metavar="DIR|FILE",
        help="the folder with the pins (default: MODEL), or labelled files: one --pins for each",
    )
    parser.add_argument(
        "--confidence", type=float, metavar="P", help="the least probability for a file's answers"
    )
    parser.add_argument(
        "--predictions",
        action=flags.Once,
        metavar="FILE",
        help="in place of a model: any server's answers to what pintune pins prints",
    )
    flags.add_history(parser)
    flags.add_serve(parser)
    flags.add_json(parser, pins=0, broken=[])
    flags.add_reading(parser, labels=True)


def run(args: argparse.Namespace) -> int:
    from pintune._workflow.verify import verify

    return show(verify(**flags.keywords(args)), args)
