"""A cell that gives a range of numbers, as ``30..40`` or ``30 to 40``."""

import re
from dataclasses import replace

from pintune._formats.cells import Cell, is_missing, quoted
from pintune._formats.numbers import Numbers
from pintune._formats.table import Table

_BETWEEN = re.compile(r"(?<!\.)\.\.(?!\.)|\sto\s", re.IGNORECASE)
_ADVICE = "; a range is written as 30..40"


def ends(cell: Cell) -> tuple[Cell, Cell]:
    """Twice the cell, unless it is a range."""
    parts = _BETWEEN.split(cell) if isinstance(cell, str) else []
    return (parts[0], parts[1]) if len(parts) == 2 else (cell, cell)


def is_range(cell: Cell) -> bool:
    return ends(cell)[0] is not cell


def spelt(low: float, high: float) -> float | str:
    """As a pin stores it."""
    return low if low == high else f"{low!r}..{high!r}"


def numbers_or_ranges(numbers: Numbers, table: Table, position: int) -> list[float | str | None]:
    """A column of the ``table`` that ``numbers`` reads."""
    cells = [own[position] for _, own in table.rows]
    if not any(map(is_range, cells)):
        dashed = any(isinstance(own, str) and re.search(r"\d\s*[-–]\s*\d", own) for own in cells)
        return [*numbers.column(position, _ADVICE * dashed)]
    # Both ends are read as one column, so that they agree on the decimal mark.
    rows = [
        (number, [*own[:position], end, *own[position + 1 :]])
        for number, own in table.rows
        for end in ends(own[position])
    ]
    values, found = Numbers(replace(table, rows=rows)).column(position, _ADVICE), []
    for (number, _), cell, low, high in zip(
        table.rows, cells, values[::2], values[1::2], strict=True
    ):
        if not is_missing(cell) and (low is None or high is None or low > high):
            place = f"{table.where(number)}, column {quoted(table.columns[position])}"
            raise ValueError(f"{place}: the range {quoted(cell)} needs two ends, the lower first")
        found.append(None if low is None or high is None else spelt(low, high))
    return found
