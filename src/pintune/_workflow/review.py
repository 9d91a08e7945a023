"""``review.csv``: the changed rows of a log, for someone to label, and what their labels show."""

import csv
import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

from pintune._formats.cells import counted, is_blank, quoted, text_of
from pintune._formats.export import ROW_ID, write_csv
from pintune._formats.numbers import Numbers
from pintune._formats.samples import Pin, Sample
from pintune._formats.table import Source, Table
from pintune._report.traffic import Logged, Review
from pintune._tasks.base import Task
from pintune._tune.changes import Traffic
from pintune._workflow.model import Model
from pintune._workflow.results import TrafficRecord

REVIEW = "review.csv"
BEFORE, AFTER, COPIES, OUT_OF = "before", "after", "copies", "out_of"
_APART = "review_"  # Before the name of a column, if an input has that name.


def traffic_record(task: Task, found: Logged) -> TrafficRecord:
    def figures(own: Traffic | None) -> Any:
        return own and {"rows": own.rows, "changed": own.changed, "bound": own.bound}

    traffic = found.traffic
    values = figures(traffic) | {
        "total": found.total,
        "unseen": traffic.unseen,
        "moves": [dict(zip((BEFORE, AFTER, "rows"), own, strict=True)) for own in found.moves],
        "served": {name: figures(own) for name, own in traffic.served.items()},
        "since_first": figures(traffic.since_first),
        "reach": traffic.reach,
    }
    return TrafficRecord(values, *_review(task, found))


def _review(task: Task, found: Logged) -> tuple[list[str], list[dict[str, Any]]]:
    """The columns, and a row for each distinct input."""
    inputs = dict.fromkeys(key for sample in found.samples for key in sample.inputs)
    names = [_APART * (name in inputs) + name for name in (BEFORE, AFTER, COPIES, OUT_OF)]
    columns = [*inputs, *names[:2], task.review_column, *names[2:], ROW_ID]
    rows = []
    for sample, old, new, copies in found.distinct:
        cells = [*map(sample.cells.get, inputs), old.text, new.text, None, copies]
        rows.append(dict(zip(columns, [*cells, found.traffic.rows, _id(sample)], strict=True)))
    return columns, rows


def _id(sample: Sample) -> str:
    """Shows whether a spreadsheet has altered a text. It may round a number, which is harmless."""
    texts = sorted((key, own) for key, own in sample.inputs.items() if isinstance(own, str))
    return "r" + hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:8]


def write_review(path: Path, record: TrafficRecord, scratch: Path) -> None:
    """Images and recordings that were in memory are copied to a folder beside it."""
    rows, inside = [[*row.values()] for row in record.review], f"{scratch.resolve()}"
    for cells in rows:
        for at, cell in enumerate(cells):
            if isinstance(cell, str) and cell.startswith(inside):
                cells[at] = f"{path.stem}/{Path(cell).name}"
                (path.parent / path.stem).mkdir(exist_ok=True)
                shutil.copyfile(cell, path.parent / cells[at])
    # Excel reads a file as UTF-8 only if it starts with that mark.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        write_csv([record.columns, *rows], file)


def may_replace(path: Path, task: Task) -> bool:
    """Unless it is someone's work: another file, or a review with any answer."""
    if not path.exists():
        return True
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows = csv.DictReader(file)
        ours = {ROW_ID, task.review_column} <= {*(rows.fieldnames or ())}
        return ours and all(is_blank(row[task.review_column]) for row in rows)


def read_review(model: Model, source: Source) -> tuple[list[Pin], Review | None]:
    """The rows that have an answer and, if the file says what each model answered, the score."""
    task, table = model.task, model.table(source, main=False)
    position = table.position((task.review_column, *task.label_names), "Add the answers there.")
    pins = task.reviewed(table, position)
    if not any(pins):
        raise ValueError(
            f"{table.name} has no answers yet; write them in column "
            f"{quoted(table.columns[position])}"
        )
    if (at := table.find((ROW_ID,))) is not None:
        for sample, pin, (_, cells) in zip(task.samples(table), pins, table.rows, strict=True):
            if pin and not is_blank(cells[at]) and text_of(cells[at]).lower() != _id(sample):
                raise ValueError(
                    f"{sample} is not the input that pintune wrote. A spreadsheet may have taken "
                    f"it for a number or a date. Put it back or, to pin it as it is, empty its "
                    f"{ROW_ID}"
                )
    return [pin for pin in pins if pin], _score(task, table, position, pins)


def _score(task: Task, table: Table, position: int, pins: Sequence[Pin | None]) -> Review | None:
    old, new, copies, out_of = (
        table.find((_APART + name, name)) for name in (BEFORE, AFTER, COPIES, OUT_OF)
    )
    if old is None or new is None:
        return None
    ours = [not (is_blank(cells[old]) and is_blank(cells[new])) for _, cells in table.rows]
    # The others were added by hand, as a total is.
    table, pins = replace(table, rows=[*compress(table.rows, ours)]), [*compress(pins, ours)]
    if not pins:
        return None
    weights, sizes = (
        [None] * len(pins) if at is None else Numbers(table).column(at) for at in (copies, out_of)
    )
    counts, verdicts = [max(1, round(own or 1)) for own in weights], []
    said = (task.stated(table, at) for at in (position, old, new))
    for pin, count, right, *given in zip(pins, counts, *said, strict=True):
        if pin and right:
            was, now = (bool(own and task.is_right(right.answer, own)) for own in given)
            verdicts.append((now - was, count))
    size = {*sizes} - {None}  # Rows from several logs have no one size.
    rows = max(sum(counts), round(size.pop() or 0)) if len(size) == 1 else None
    if not verdicts:
        raise ValueError(f"{table.name}: {counted(len(pins), 'row')}, and none can be scored")
    shuffled = all(pin.answer.categorical for pin in pins if pin)
    return Review(verdicts, sum(counts), rows, shuffled)
