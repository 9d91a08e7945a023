"""CSV and TSV, with whichever separator gives the wanted header."""

import csv
import io
import warnings
from collections.abc import Iterator
from itertools import islice

from pintune._cli.formats.header import SEARCHED_ROWS, best_header, width
from pintune._cli.formats.table import Row, Wanted

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"


def read_delimited(name: str, text: str, wanted: Wanted) -> tuple[list[Row], str]:
    """The rows that are not empty, and the separator."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    separator, padded = _layout(text, wanted)
    lines = list(_rows(text, separator, quoting=csv.QUOTE_NONE)) if '"' in text else []
    body = lines[best_header(lines, wanted)[1] :] if lines else []
    even = len({len(cells) for _, cells in body}) == 1
    # Much TSV is written with no quoting. A writer that quotes leaves no quote in a bare cell.
    cells = (str(cell).lstrip() for _, own in body for cell in own)
    if separator == "\t" and even and any(cell.find('"') > 0 for cell in cells):
        return lines, separator
    try:
        rows = list(_rows(text, separator, skipinitialspace=padded, strict=True))
    except csv.Error as error:
        if separator == "\t":
            return lines, separator
        raise ValueError(
            f'{name}, row {error}: a quote is not closed where its cell ends; write " inside '
            'a quoted cell as ""'
        ) from None
    if even and len(rows) < len(lines):
        warnings.warn(
            f"{name}: quotes join its {len(lines):,} lines into {len(rows):,} rows. If each line "
            'is a row, put quotes around each text that has one, and write that as ""',
            stacklevel=1,
        )
    return rows, separator


def _layout(text: str, wanted: Wanted) -> tuple[str, bool]:
    """The separator, and whether a space follows it."""
    starts = {
        separator: list(islice(_rows(text, separator), SEARCHED_ROWS)) for separator in _SEPARATORS
    }
    starts = {separator: rows for separator, rows in starts.items() if rows}
    if not starts:
        return ",", False

    def header(separator: str) -> Row:
        return starts[separator][best_header(starts[separator], wanted)[1]]

    def fit(separator: str) -> tuple[int, int, int]:
        (matches, _), position = best_header(starts[separator], wanted)
        sizes = [len(cells) for _, cells in starts[separator][position:]]
        return matches, sizes.count(sizes[0]) if sizes[0] > 1 else 0, sizes[0]

    separator = max(starts, key=fit)
    cells = header(separator)[1]
    if len(cells) == 1:
        return _NO_SEPARATOR, False  # one column of texts, whose commas are their own
    following = cells[1 : width(cells)]
    return separator, bool(following) and all(str(cell).startswith(" ") for cell in following)


def _rows(text: str, separator: str, **options: object) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, **options)  # type: ignore[arg-type]
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            if width(cells) and cells != ["```"]:  # the end of a block copied from a chat
                yield number, cells
    except csv.Error:
        raise csv.Error(number + 1) from None
