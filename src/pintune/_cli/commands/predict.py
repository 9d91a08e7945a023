"""Print a file as CSV, with the model's answers in a column "prediction"."""

import argparse

from pintune._cli import flags
from pintune._cli.console import data_stream
from pintune._formats.export import write_csv


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    parser.add_argument("data", metavar="FILE", help="a table of inputs, or a folder of images")
    flags.switch(parser, "--scores", 'add a column "score": the probability of each answer')
    flags.add_history(parser)
    flags.add_runtime(parser)
    flags.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    from pintune._workflow.predict import predict

    write_csv(predict(**flags.keywords(args))._table, data_stream())
    return 0
