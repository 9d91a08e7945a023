"""``fit``: train a model on a table, and pin the rows that it gets right."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from pintune._cli.console import note
from pintune._cli.flags import served
from pintune._cli.formats.cells import counted, quoted
from pintune._cli.formats.export import unguarded
from pintune._cli.formats.reading import read_table
from pintune._cli.formats.table import Reading, Table, Wanted
from pintune._cli.operations.checking import Checked
from pintune._cli.operations.model import Model
from pintune._cli.operations.publishing import Saved
from pintune._cli.operations.running import groups, predictions
from pintune._cli.report.findings import Findings
from pintune._cli.store.ledger import Round
from pintune._cli.store.staging import staged
from pintune._cli.tables.features import refuse_totals
from pintune._cli.tables.inference import infer_encoder, infer_head, with_target
from pintune._cli.tables.networks import NETWORKS
from pintune._cli.tables.training import train
from pintune._cli.tasks.table import TableTask


def fit(args: Namespace) -> tuple[TableTask, Round, Sequence[str]]:
    serve = served(args, ())
    given = {"table": args.table, "holdout": args.holdout}
    files = {role: name for role, name in given.items() if name is not None}
    with staged(args.out, list(files.values())) as draft, torch.random.fork_rng([]):
        torch.manual_seed(args.seed)
        table, target, notes = _training_table(args)
        encoder, left_out = infer_encoder(table, target, args.ignore, args.categorical)
        head = infer_head(table, target, args.task, args.tolerance)
        note(*notes, *left_out)
        task = TableTask(encoder, head, NETWORKS[args.model]())
        model = Model(args.model, "table", task, args)
        model.serve = serve
        rows, holdout = model.stated_pins(table, aloud=True), []
        if args.holdout is not None:
            holdout = model.stated_pins(model.table(args.holdout, labelled=True), aloud=True)

        (group,) = groups(task, rows)
        train(
            task.module, group.pin_set.x, group.pin_set.y, task.network.learning_rate, args.epochs
        )

        found = zip(
            rows, Checked(task, rows, [None, *model.runtimes(model.serve)]).margins, strict=True
        )
        right = [pin for pin, margin in found if margin > head.safe_margin]
        said = predictions(task, [pin.sample for pin in holdout])
        step = Round(
            "fit",
            args.model,
            {role: Path(name).name for role, name in files.items()},
            learned=len(right),
            skipped=len(rows) - len(right),
            holdout=head.score([pin.answer for pin in holdout], said) if holdout else None,
            serve=serve,
        )
        ledger = model.ledger_after(step, right)
        saved = Saved(model, ledger, draft)
        saved.report(Findings(notes=[*notes, *left_out]))
        calls = saved.calls
        del saved  # Its weights are mapped from the draft.
    return task, ledger.rounds[-1], calls


def _training_table(args: Namespace) -> tuple[Table, int, list[str]]:
    """The rows that have a target, the target's position, and a note on the other rows."""
    header = args.header is not False
    name = args.target
    name = f"column_{name}" if name.isdecimal() and not header else name
    advice = (
        "If it has no header row, pass --no-header and the target's position, as in --target 1."
    )
    wanted = Wanted([(name,)], others=True, advice=advice if header else "")
    table = unguarded(read_table(args.table, wanted, Reading.of(vars(args))))
    refuse_totals(table)
    target = table.position((name,))
    rows = with_target(table, target, args.na)
    if not rows:
        raise ValueError(f"{table.name}: column {quoted(name)} is empty")
    lacking = len(table.rows) - len(rows)
    notes = [f"left out {counted(lacking, 'row')} with no {quoted(name)}"] if lacking else []
    return replace(table, rows=rows), target, notes
