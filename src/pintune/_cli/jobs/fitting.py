"""``fit``: train a model on a table, and pin the rows that it gets right."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from pintune._cli.formats.cells import counted, is_missing, quoted
from pintune._cli.formats.export import unguarded
from pintune._cli.formats.pins import Pin, Value
from pintune._cli.formats.reading import read_table
from pintune._cli.formats.table import Table, Wanted
from pintune._cli.integrations.tables.checkpoint import TableCheckpoint
from pintune._cli.integrations.tables.features import refuse_totals
from pintune._cli.integrations.tables.inference import infer_encoder, infer_task
from pintune._cli.integrations.tables.networks import NETWORKS
from pintune._cli.integrations.tables.training import train
from pintune._cli.jobs.publishing import Output
from pintune._cli.jobs.running import groups, margins, predictions
from pintune._cli.jobs.subject import Settings, Subject
from pintune._cli.report.content import Findings
from pintune._cli.store.ledger import Ledger, Round
from pintune._cli.store.staging import staged

# In units of the network's output. A row right by less might be wrong on another machine.
_SAFE_MARGIN = 1e-3


@dataclass(frozen=True)
class FitRequest:
    table: str
    target: str
    out: Path
    task: str | None = None
    network: str = "ode"
    holdout: str | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    epochs: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class Fitted:
    checkpoint: TableCheckpoint
    step: Round


def fit(request: FitRequest, settings: Settings) -> Fitted:
    given = {"table": request.table, "holdout": request.holdout}
    files = {role: name for role, name in given.items() if name is not None}
    with staged(request.out, list(files.values())) as draft, torch.random.fork_rng([]):
        torch.manual_seed(request.seed)
        table, target, notes = _training_table(request, settings)
        encoder, left_out = infer_encoder(table, target, request.ignore, request.categorical)
        task = infer_task(table, target, request.task, settings.options.tolerance)
        for note in (*notes, *left_out):
            settings.tell(note)
        checkpoint = TableCheckpoint.untrained(encoder, task, NETWORKS[request.network]())
        subject = Subject(request.network, checkpoint, Ledger("table"), settings, settings.options)
        rows, holdout = subject.stated_pins(table), []
        if request.holdout is not None:
            holdout = subject.stated_pins(subject.table(request.holdout, labelled=True))

        (group,) = groups(subject, rows)
        rate = checkpoint.network.learning_rate
        train(checkpoint.module, group.pin_set.x, group.pin_set.y, rate, request.epochs)

        found = zip(rows, margins(subject, rows), strict=True)
        right = [pin for pin, margin in found if margin > _safe(pin, task.scale)]
        step = Round(
            "fit",
            request.network,
            {role: Path(name).name for role, name in files.items()},
            learned=len(right),
            skipped=len(rows) - len(right),
            holdout=_score(subject, holdout) if holdout else None,
        )
        output, ledger = Output(request.out, draft), subject.remembering(right).after(step, right)
        output.report(output.save(subject, ledger), Findings(notes=[*notes, *left_out]))
    return Fitted(checkpoint, ledger.rounds[-1])


def _training_table(request: FitRequest, settings: Settings) -> tuple[Table, int, list[str]]:
    """The rows that have a target, the target's position, and a note on the other rows."""
    header = settings.options.header is not False
    name = request.target
    name = f"column_{name}" if name.isdecimal() and not header else name
    advice = (
        "If it has no header row, pass --no-header and the target's position, as in --target 1."
    )
    wanted = Wanted([(name,)], others=True, advice=advice if header else "")
    table = unguarded(read_table(request.table, wanted, replace(settings.dialect, header=header)))
    refuse_totals(table)
    target = table.position((name,))
    rows = [row for row in table.rows if not is_missing(row[1][target])]
    if not rows:
        raise ValueError(f"{table.name}: column {quoted(name)} is empty")
    lacking = len(table.rows) - len(rows)
    notes = [f"left out {counted(lacking, 'row')} with no {quoted(name)}"] if lacking else []
    return replace(table, rows=rows), target, notes


def _safe(pin: Pin, scale: float) -> float:
    return min(_SAFE_MARGIN * scale, getattr(pin.answer, "tolerance", scale) / 10)


def _score(subject: Subject, pins: Sequence[Pin]) -> dict[str, Any]:
    rows = list(zip(pins, predictions(subject, [pin.sample for pin in pins]), strict=True))
    score = {
        "rows": len(rows),
        "after": sum(p.satisfies(pin.answer) for pin, p in rows) / len(rows),
    }
    errors = [
        abs(p.answer.value - pin.answer.value)
        for pin, p in rows
        if isinstance(p.answer, Value) and isinstance(pin.answer, Value)
    ]
    return score | ({"mean_error": sum(errors) / len(errors)} if errors else {})
