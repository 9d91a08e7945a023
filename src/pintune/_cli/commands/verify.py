"""Check a model, an ONNX or GGUF file, or a server against a folder's pins or a labelled file."""

import argparse

from pintune._cli import flags
from pintune._cli.console import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help=f"{flags.MODEL}; or an export, or FILE.gguf"
    )
    parser.add_argument(
        "--pins",
        action="append",
        metavar="DIR|FILE",
        help="the folder with the pins (default: MODEL), or labelled or VNN-LIB files: one "
        "--pins for each",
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
    parser.add_argument(
        "--server",
        action=flags.Once,
        metavar="URL",
        help="in place of a model: a running server with OpenAI's API. Its key is read from "
        "OPENAI_API_KEY",
    )
    parser.add_argument(
        "--server-model", metavar="NAME", help="the model there, if the server lists several"
    )
    flags.add_history(parser)
    flags.add_serve(parser)
    flags.add_json(parser, pins=0, broken=[])
    flags.add_reading(parser, labels=True)


def run(args: argparse.Namespace) -> int:
    from pintune._workflow.verify import verify

    return show(verify(**flags.keywords(args)), args)
