"""Excel workbooks: the one sheet that has the wanted columns."""

import warnings
from pathlib import Path
from typing import IO, cast
from unittest.mock import patch

from pintune._errors import explained
from pintune._formats.cells import as_cell, folded, listed, quoted
from pintune._formats.header import best_header, width
from pintune._formats.table import Row, Wanted


def read_workbook(path: Path, sheet: str | None, wanted: Wanted) -> list[Row]:
    """The rows that are not empty."""
    sheets, hidden = _sheets(path)
    if sheet is not None:
        for title, rows in sheets.items():
            if folded(title) == folded(sheet):
                return rows
        raise ValueError(f"{path} has no sheet {quoted(sheet)}; it has {listed(list(sheets))}")
    matches = {
        title: best_header(rows, wanted)[0][0]
        for title, rows in sheets.items()
        if rows and title not in hidden
    }
    best = [title for title in matches if matches[title] == max(matches.values())]
    if len(best) > 1 and matches[best[0]]:
        raise ValueError(
            f"{path}: the sheets {listed(best)} all have the columns; name one, as in "
            f"{quoted(f'{path.name}#{best[0]}')}"
        )
    return sheets[best[0]] if best else []


def _sheets(path: Path) -> tuple[dict[str, list[Row]], set[str]]:
    import openpyxl

    sheets: dict[str, list[Row]] = {}
    with (
        path.open("rb") as file,
        explained(f"{path} is not a readable xlsx workbook"),
        warnings.catch_warnings(),
        patch("openpyxl.reader.excel.read_string_table", _escaped_strings),
    ):
        warnings.simplefilter("ignore")  # about styles and extensions, which hold no data
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # exporters misstate the size
            rows = ([as_cell(_unescaped(value)) for value in values] for values in sheet.values)
            sheets[sheet.title] = [row for row in enumerate(rows, 1) if width(row[1])]
        return sheets, {sheet.title for sheet in book.worksheets if sheet.sheet_state != "visible"}


def _escaped_strings(source: IO[bytes]) -> list[str]:
    """openpyxl's own reader drops the mark that tells a literal ``_x000D_`` from an escape."""
    from openpyxl.cell.text import Text
    from openpyxl.xml.functions import iterparse

    items = (node for _, node in iterparse(source) if node.tag.endswith("}si"))
    return [cast(Text, Text.from_tree(node)).content for node in items]


def _unescaped(value: object) -> object:
    from openpyxl.utils.escape import unescape

    if not isinstance(value, str) or "_x" not in value:
        return value
    return unescape(value).encode("utf-16", "surrogatepass").decode("utf-16")
