"""Print a file as CSV, with the model's answers in a column "prediction"."""

import argparse

from pintune._cli import flags
from pintune._cli.console import data_stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    parser.add_argument("file", metavar="FILE", help="a table of inputs, or a folder of images")
    parser.add_argument(
        "--scores", action="store_true", help='add a column "score": the probability of each answer'
    )
    flags.add_history(parser)
    flags.add_runtime(parser)
    flags.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    from pintune._cli.formats.export import write_predictions
    from pintune._cli.operations.model import Model
    from pintune._cli.operations.running import predictions, scores
    from pintune._cli.operations.serving import as_served

    model = Model.open(args.model, args, file=args.file, history=args.history)
    table = model.table(args.file, answers=False)
    task = as_served(model, args.serve, samples := model.task.samples(table))
    given = predictions(task, samples)
    scored = scores(task, samples, given) if args.scores else None
    write_predictions(table, [prediction.text for prediction in given], data_stream(), scored)
    return 0
