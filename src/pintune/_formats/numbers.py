"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5 and 1 234,5."""

import math
import re
import unicodedata
from functools import cached_property

from pintune._formats.cells import Cell, is_missing, quoted
from pintune._formats.table import Table


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+|\d+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {".": str.maketrans("", "", ", '’"), ",": str.maketrans(",", ".", ". '’")}


def readings(cell: Cell) -> dict[str, float]:
    """The finite number that ``cell`` is under each decimal mark that suits it."""
    if cell is None or isinstance(cell, bool):
        return {}
    if isinstance(cell, float):
        return dict.fromkeys(_PATTERNS, cell) if math.isfinite(cell) else {}
    text = unicodedata.normalize("NFKC", str(cell)).strip().replace("−", "-")
    found = {
        mark: float(text.translate(_TO_PYTHON[mark]))
        for mark, pattern in _PATTERNS.items()
        if pattern.fullmatch(text)
    }
    return {mark: value for mark, value in found.items() if math.isfinite(value)}


class Numbers:
    """The numeric columns of a table.

    A cell like 1,234 has two readings. The other cells of its column decide between them, then
    those of the other columns, then the separator. If nothing does, the file is refused.
    """

    def __init__(self, table: Table) -> None:
        self._table = table

    def column(self, position: int, advice: str = "") -> list[float | None]:
        table = self._table
        found = [readings(cells[position]) for _, cells in table.rows]
        marks = {table.decimal} if table.decimal else _marks(found)
        values: list[float | None] = []
        for (number, cells), options in zip(table.rows, found, strict=True):
            distinct, cell = set(options.values()), cells[position]
            if len(distinct) == 1 or is_missing(cell):
                values.append(distinct.pop() if distinct else None)
                continue
            place = f"{table.where(number)}, column {quoted(table.columns[position])}"
            if not distinct:
                raise ValueError(f"{place}: {quoted(cell)} is not a number{advice}")
            choice = marks or self._file_marks or self._usual_marks(str(cell))
            if len(choice) != 1:
                raise ValueError(
                    f"{place}: {quoted(cell)} could be {options['.']:g} or {options[',']:g}; "
                    "say which with `decimal='point'` or `decimal='comma'`"
                )
            values.append(options[next(iter(choice))])
        return values

    @cached_property
    def _file_marks(self) -> set[str]:
        marks: set[str] = set()
        for column in zip(*(cells for _, cells in self._table.rows), strict=True):
            found = [readings(cell) for cell in column if not is_missing(cell)]
            if all(found):
                marks |= _marks(found)
        return marks

    def _usual_marks(self, cell: str) -> set[str]:
        """Semicolons go with decimal commas, and everything else with decimal points."""
        usual = "," if self._table.separator == ";" else "."
        return {usual} if usual in cell else set()


def _marks(found: list[dict[str, float]]) -> set[str]:
    return {mark for options in found if len(options) == 1 for mark in options}
