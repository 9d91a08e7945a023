"""CSV in which a spreadsheet finds no formula."""

import csv
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TextIO

from pintune._formats.cells import Cell, text_of
from pintune._formats.numbers import readings
from pintune._formats.table import Table

PIN_ID, ROW_ID, PREDICTION, SCORE = "pin_id", "review_id", "prediction", "score"


def write_csv(rows: Iterable[Sequence[Cell]], stream: TextIO) -> int:
    """Returns how many cells got an apostrophe."""
    plain = csv.writer(stream, lineterminator="\n")
    all_quoted, guarded = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_ALL), 0
    for cells in rows:
        texts = [_guarded(text_of(cell)) for cell in cells]
        guarded += sum(text != text_of(cell) for text, cell in zip(texts, cells, strict=True))
        # Some spreadsheets also split at these, which would start a new cell inside a text.
        splits = any(mark in text for text in texts for mark in ";\t\r")
        (all_quoted if splits else plain).writerow(texts)
    return guarded


def with_predictions(
    table: Table, predictions: Sequence[Cell], scores: Sequence[Cell] | None = None
) -> list[Sequence[Cell]]:
    """The header and rows of ``table``, with a column of predictions and one of ``scores``.

    A column that has one of those very names stays, with ``old_`` before it.
    """
    if table.original and len(table.original.rows) > len(table.rows):  # It has a word in each row.
        words = [str(text).split(" ") for text in predictions]
        scores = scores and [score for score, own in zip(scores, words, strict=True) for _ in own]
        predictions = [tag for own in words for tag in own]
    table = table.original or table
    added: dict[str, Sequence[Cell]] = {PREDICTION: predictions}
    added |= {} if scores is None else {SCORE: scores}
    columns = [*table.columns]
    for at, column in enumerate(table.columns):
        while column in added and columns[at] in (*added, *table.columns):
            columns[at] = f"old_{columns[at]}"
    rows = zip(table.rows, zip(*added.values(), strict=True), strict=True)
    return [[*columns, *added], *([*cells, *end] for (_, cells), end in rows)]


def unguarded(table: Table) -> Table:
    """Take the apostrophes off again, if ``table`` came from ``predict``, ``pins`` or a review."""
    if not {PREDICTION, PIN_ID, ROW_ID} & set(table.columns):
        return table

    def original(cell: Cell) -> Cell:
        guarded = isinstance(cell, str) and cell.startswith("'") and _guarded(cell[1:]) == cell
        return str(cell)[1:] if guarded else cell

    return replace(table, rows=[(n, [original(cell) for cell in cells]) for n, cells in table.rows])


def _guarded(text: str) -> str:
    start = text.lstrip("'")
    risky = start.startswith(("\t", "\r")) or start.lstrip().startswith(tuple("=+-@＝＋－＠"))
    return f"'{text}" if risky and not readings(text) else text
