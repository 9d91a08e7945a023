"""Train a model on a table, and pin the rows that it gets right."""

import argparse

from pintune._cli import flags
from pintune._cli.console import conclude
from pintune._cli.figures import held_out, places
from pintune._cli.formats.cells import counted, quoted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", metavar="TABLE", help="CSV, TSV, JSON Lines, Parquet or xlsx")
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
        type=flags.positive,
        help="how near a number must be to count as right (default: a tenth of the target's "
        "standard deviation)",
    )
    for flag, what in [("--ignore", "to leave out"), ("--categorical", "whose values are names")]:
        about = f"a column {what}; repeat for more"
        parser.add_argument(flag, action="append", default=[], metavar="COLUMN", help=about)
    parser.add_argument("--epochs", type=flags.count, help="default: suits the number of rows")
    parser.add_argument("--seed", type=flags.whole, default=0, help="default: 0")
    flags.add_json(parser)
    flags.add_dialect(parser)
    parser.set_defaults(device="cpu")


def run(args: argparse.Namespace) -> int:
    from pintune._cli.operations.fitting import fit
    from pintune._cli.store.history import beside, report_of

    task, step, calls = fit(args)
    encoder, rows = task.encoder, step.learned + step.skipped
    names = [feature.name for feature in encoder.features]
    target = f"{quoted(encoder.label_column)} ({task.head})"
    shared = f" ({step.pins:,} are distinct)" if step.pins < step.learned else ""
    lines = [
        f"Trained an {args.model.upper()} for {target} on {counted(len(names), 'column')}.",
        f"It gets {step.learned:,} of {counted(rows, 'row')} right, and those are pinned{shared}.",
        *places(["torch", *step.serve], calls),
        *([f"{held_out(step.holdout)}."] if step.holdout else []),
        f"Wrote {args.out}; see {report_of(args.out)}",
    ]
    details = {"task": task.head.goal, "columns": names, "rows": rows, "pins": step.pins}
    details |= {"skipped": step.skipped, "holdout": step.holdout, "history": beside(args.out)}
    return conclude(args, "fitted", "\n".join(lines), **details, calls=calls)
