"""CSV in which a spreadsheet finds no formula."""

import csv
from collections.abc import Sequence
from dataclasses import replace
from typing import TextIO

from pintune._cli.formats.cells import Cell, loose, text_of
from pintune._cli.formats.numbers import readings
from pintune._cli.formats.table import Table

PREDICTION = "prediction"


def write_predictions(table: Table, predictions: Sequence[str], stream: TextIO) -> None:
    """``table`` with a last column of predictions, which replaces any that it had."""
    kept = [i for i, column in enumerate(table.columns) if loose(column) != PREDICTION]
    plain = csv.writer(stream, lineterminator="\n")
    all_quoted = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_ALL)
    rows = [table.columns, *(cells for _, cells in table.rows)]
    for cells, last in zip(rows, [PREDICTION, *predictions], strict=True):
        texts = [_guarded(text_of(cell)) for cell in (*(cells[i] for i in kept), last)]
        # Some spreadsheets also split at these, which would start a new cell inside a text.
        splits = any(mark in text for text in texts for mark in ";\t\r")
        (all_quoted if splits else plain).writerow(texts)


def unguarded(table: Table) -> Table:
    """Take the apostrophes off again, if ``table`` came from ``write_predictions``."""
    if PREDICTION not in table.columns:
        return table

    def original(cell: Cell) -> Cell:
        guarded = isinstance(cell, str) and cell.startswith("'") and _guarded(cell[1:]) == cell
        return str(cell)[1:] if guarded else cell

    return replace(table, rows=[(n, [original(cell) for cell in cells]) for n, cells in table.rows])


def _guarded(text: str) -> str:
    start = text.lstrip("'")
    risky = start.startswith(("\t", "\r")) or start.lstrip().startswith(tuple("=+-@＝＋－＠"))
    return f"'{text}" if risky and not readings(text) else text
