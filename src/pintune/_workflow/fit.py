"""``fit``: train a model on a table, and pin the rows that it gets right."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch

from pintune._checks import require_among, require_whole, texts
from pintune._formats.cells import counted, quoted
from pintune._formats.export import unguarded
from pintune._formats.files import read_table
from pintune._formats.samples import Pin
from pintune._formats.table import ReadOptions, Source, Table, Wanted
from pintune._notes import listening, note
from pintune._report.figures import held_out, places
from pintune._report.findings import Findings
from pintune._store.history import beside, report_of
from pintune._store.ledger import Round
from pintune._store.staging import Draft, staged
from pintune._tasks.batches import predictions
from pintune._tasks.table.features import refuse_totals
from pintune._tasks.table.inference import infer_encoder, infer_head, with_target
from pintune._tasks.table.networks import NETWORKS
from pintune._tasks.table.task import TableTask
from pintune._tasks.table.training import train
from pintune._workflow.call import FILE_OPTIONS, Data, Folder, calling, named
from pintune._workflow.checking import Checked
from pintune._workflow.model import Model
from pintune._workflow.publishing import SavedModel
from pintune._workflow.results import FitResult, rows_of
from pintune._workflow.running import groups
from pintune._workflow.serving import served


def fit(
    data: Data,
    target: str,
    *,
    out: Folder,
    task: str | None = None,
    model: str = "ode",
    holdout: Data = None,
    serve: str | Sequence[str] = (),
    na: str | None = None,
    tolerance: float | None = None,
    categorical: str | Sequence[str] = (),
    epochs: int | None = None,
    seed: int = 0,
    **options: Any,
) -> FitResult:
    """Train a model on a table, and pin the rows that it gets right. It runs on the CPU.

    Args:
        data: The table. Rows without a target are left out.
        target: The column to predict.
        out: A new folder for the model. Its history goes to ``OUT.pintune``.
        task: ``"classify"`` or ``"regress"``. It is needed only where the target could be either.
        model: ``"ode"`` for a controlled ODE, or ``"mlp"`` for two hidden layers.
        holdout: Rows to score the model on.
        serve: Runtimes in which the pins must hold too, as in ``fix``.
        na: Whether a target such as ``NA`` is a ``"class"`` or ``"missing"``, if that is unclear.
        tolerance: How near a number must be to count as right. The default is a tenth of the
            target's standard deviation.
        categorical: Columns whose values are names, even if they look like numbers.
        epochs: The length of training. The default suits the number of rows.
        seed: Seeds the weights and the batches.
        **options: ``ignore`` names columns to leave out. ``encoding``, ``decimal``, ``no_header``
            and ``verbatim`` say how to read a file.
    """
    require_among("task", task, ("classify", "regress"))
    require_among("model", model, (*NETWORKS,))
    require_among("na", na, ("class", "missing"))
    require_whole("epochs", epochs)
    require_whole("seed", seed, 0)
    runtimes, folder, notes = served(serve), Path(named(out, "out")), list[str]()
    with calling("cpu", options, FILE_OPTIONS, tolerance=tolerance) as call:
        sources = {"table": call.source(data, "data")}
        sources |= {} if holdout is None else {"holdout": call.source(holdout, "holdout")}
        with staged(folder, [*sources.values()]) as draft, torch.random.fork_rng([]):
            torch.manual_seed(seed)
            with listening(notes.append):
                table, column = _training_table(sources["table"], str(target), na, call.options)
                encoder = infer_encoder(
                    table, column, call.options.ignore or (), texts(categorical)
                )
            head = infer_head(table, column, task, tolerance)
            trained = Model(model, "table", TableTask(encoder, head, NETWORKS[model]()), call)
            trained.serve = runtimes
            step, wrong, calls = _train(trained, table, sources, epochs, draft, notes)
    names, rows = [feature.name for feature in encoder.features], step.learned + step.skipped
    aim = f"{quoted(encoder.label_column)} ({head})"
    shared = f" ({step.pins:,} are distinct)" if step.pins < step.learned else ""
    return FitResult(
        status="fitted",
        task=head.goal,
        columns=names,
        rows=rows,
        pins=step.pins,
        skipped=step.skipped,
        holdout=step.holdout,
        calls=calls,
        out=folder,
        history=beside(folder),
        notes=call.notes,
        _lines=[
            f"Trained an {model.upper()} for {aim} on {counted(len(names), 'column')}.",
            f"It gets {step.learned:,} of {counted(rows, 'row')} right, and pins those{shared}.",
            *places(["torch", *step.serve], calls),
            *([f"{held_out(step.holdout)}."] if step.holdout else []),
            f"Wrote {folder}; see {report_of(folder)}",
        ],
        _rows=rows_of(wrong),
        _columns=[*names, "wanted", "source", "row"],
    )


def _train(
    model: Model,
    table: Table,
    sources: Mapping[str, Source],
    epochs: int | None,
    draft: Draft,
    notes: Sequence[str],
) -> tuple[Round, list[Pin], Sequence[str]]:
    """The round, the rows that the model gets wrong, and the calls that were checked."""
    task = cast(TableTask, model.task)
    rows, holdout = (
        model.stated_pins(
            task.arranged(table, answers=True) if table.classes else table, aloud=True
        ),
        [],
    )
    note(task.encoder.roles)
    if "holdout" in sources:
        holdout = model.stated_pins(model.table(sources["holdout"], labelled=True), aloud=True)
    (group,) = groups(task, rows)
    train(task.module, group.pin_set.x, group.pin_set.y, task.network.learning_rate, epochs)
    margins = Checked(task, rows, [None, *model.runtimes(model.serve)]).margins
    found = [*zip(rows, (margin > task.head.safe_margin for margin in margins), strict=True)]
    right, wrong = ([pin for pin, holds in found if holds is kind] for kind in (True, False))
    said = predictions(task, [pin.sample for pin in holdout])
    step = Round(
        "fit",
        model.name,
        {role: Path(str(source)).name for role, source in sources.items()},
        learned=len(right),
        skipped=len(wrong),
        holdout=task.head.score([pin.answer for pin in holdout], said) if holdout else None,
        serve=model.serve,
    )
    ledger = model.ledger_after(step, right)
    saved = SavedModel(model, ledger, draft)
    saved.report(Findings(notes=notes))
    return ledger.rounds[-1], wrong, saved.calls


def _training_table(
    source: Source, name: str, na: str | None, options: ReadOptions
) -> tuple[Table, int]:
    """The rows that have a target, and the target's position."""
    header = options.header is not False
    name = f"column_{name}" if name.isdecimal() and not header else name
    advice = "If it has no header row, pass `no_header=True` and a position, as in `target='1'`."
    wanted = Wanted(
        [(name,)], others=True, advice=advice if header and isinstance(source, str) else ""
    )
    table = unguarded(read_table(source, wanted, options))
    refuse_totals(table)
    target = table.position((name,))
    if not (rows := with_target(table, target, na)):
        raise ValueError(f"{table.name}: column {quoted(name)} is empty")
    if lacking := len(table.rows) - len(rows):
        note(f"left out {counted(lacking, 'row')} with no {quoted(name)}")
    return replace(table, rows=rows), target
