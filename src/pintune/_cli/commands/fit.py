"""Train a model on a table, and pin the rows that it gets right."""

import argparse

from pintune._cli import flags
from pintune._cli.console import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="TABLE", help="CSV, TSV, JSON Lines, Parquet or xlsx")
    parser.add_argument(
        "--target", required=True, action=flags.Once, metavar="COLUMN", help="the column to predict"
    )
    flags.add_out(parser)
    flags.add_serve(parser)
    parser.add_argument("--task", choices=["classify", "regress"], help="inferred when clear")
    parser.add_argument(
        "--model", choices=["ode", "mlp"], default="ode", help="default: ode, a controlled ODE"
    )
    parser.add_argument(
        "--na", choices=["class", "missing"], help="what a target such as NA is, if that is unclear"
    )
    parser.add_argument(
        "--holdout", action=flags.Once, metavar="FILE", help="rows to measure the model on"
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        help="how near a number must be to count as right (default: a tenth of the target's "
        "standard deviation)",
    )
    for flag, what in [("--ignore", "to leave out"), ("--categorical", "whose values are names")]:
        about = f"a column {what}; repeat for more"
        parser.add_argument(flag, action="append", metavar="COLUMN", help=about)
    parser.add_argument("--epochs", type=int, help="default: suits the number of rows")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    flags.add_json(parser)
    flags.add_dialect(parser)


def run(args: argparse.Namespace) -> int:
    from pintune._workflow.fit import fit

    return show(fit(**flags.keywords(args)), args)
