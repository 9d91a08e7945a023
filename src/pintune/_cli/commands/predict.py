"""Print a file as CSV, with the model's answers in a column "prediction"."""

import argparse
import io
import sys

from pintune._cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    parser.add_argument("file", metavar="FILE", help="a table of inputs, or a folder of images")
    flags.add_device(parser)
    flags.add_columns(parser)
    flags.add_dialect(parser)
    flags.add_language(parser)


def run(args: argparse.Namespace) -> int:
    from pintune._cli.formats.export import write_predictions
    from pintune._cli.operations.model import Model
    from pintune._cli.operations.running import predictions

    model = Model.open(args.model, args)
    table = model.table(args.file)
    given = predictions(model.task, model.task.samples(table))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    write_predictions(table, [prediction.text for prediction in given], sys.stdout)
    return 0
