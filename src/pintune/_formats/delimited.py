"""CSV and TSV, with whichever separator gives the wanted header."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from pintune._formats.draw import Draw
from pintune._formats.header import SEARCHED_ROWS, best_header, width
from pintune._formats.table import MOST_CHARACTERS, Row, Wanted

SNIFFED_LINES = 10_000
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_BREAK = re.compile("[\r\n]")


def read_delimited(name: str, text: str, wanted: Wanted, verbatim: bool) -> tuple[list[Row], str]:
    """The rows that are not empty, and the separator."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    separator, padded = _layout(text, wanted)
    if _never_quoted(text, separator, wanted):
        return _unquoted(text, separator, wanted)[0], separator
    try:
        rows = list(_rows(text, separator, skipinitialspace=padded, strict=True))
    except csv.Error as error:
        if separator == "\t":
            return _unquoted(text, separator, wanted)[0], separator
        raise _unclosed(name, error) from None
    if '"' in text and any(_BREAK.search(str(cell)) for _, cells in rows for cell in cells):
        body = _unquoted(text, separator, wanted)[1]
        if body and not verbatim and (number := _swallowing(rows, separator)):
            raise ValueError(
                f"{name}, row {number}: a quote joins lines that look like rows of their own. Put "
                'quotes around each text that has one, and write that as "". If the lines are one '
                "text, pass `verbatim=True`"
            )
    return rows, separator


def draw_delimited(
    name: str, lines: Iterator[str], wanted: Wanted, draw: Draw, *, header: bool
) -> tuple[list[Row], str]:
    """Like ``read_delimited``, with a draw of the rows below the header. The start decides how."""
    start = [*islice(lines, SNIFFED_LINES)]
    csv.field_size_limit(max(csv.field_size_limit(), 8 * MOST_CHARACTERS))
    separator, padded = _layout(text := "".join(start), wanted)
    quoting = csv.QUOTE_NONE if _never_quoted(text, separator, wanted) else csv.QUOTE_MINIMAL
    options = {"skipinitialspace": padded, "strict": True, "quoting": quoting}
    rows = _rows(chain(start, lines), separator, **options)
    try:
        first = [*islice(rows, SEARCHED_ROWS)]
        (matches, _), position = best_header(first, wanted)
        top = position + 1 if header or matches else 0
        return [*first[:top], *draw.of(chain(first[top:], rows))], separator
    except csv.Error as error:
        raise _unclosed(name, error) from None


def _unclosed(name: str, error: csv.Error) -> ValueError:
    return ValueError(
        f'{name}, row {error}: a quote is not closed where its cell ends; write " inside '
        'a quoted cell as ""'
    )


def _never_quoted(text: str, separator: str, wanted: Wanted) -> bool:
    """Much TSV is written with no quoting. A writer that quotes leaves no quote in a bare cell."""
    body = _unquoted(text, separator, wanted)[1] if separator == "\t" and '"' in text else []
    return any(str(cell).lstrip().find('"') > 0 for _, cells in body for cell in cells)


def _swallowing(rows: Sequence[Row], separator: str) -> int | None:
    """The first row with a text in which a line ends or starts as other rows do, with a label."""
    ends = {str(cells[at]).strip() for _, cells in rows for at in (0, -1)} - {""}
    for number, cells in rows:
        for *first, last in (_BREAK.split(str(cell)) for cell in cells):
            inner = [line.rpartition(separator) for line in first]
            inner += [line.partition(separator)[::-1] for line in [*first, last][1:]]
            if any(mark and cell.strip() in ends for _, mark, cell in inner):
                return number
    return None


def _unquoted(text: str, separator: str, wanted: Wanted) -> tuple[list[Row], list[Row]]:
    """Each line as a row; and those from the header on, if they have equally many cells."""
    lines = list(_rows(text, separator, quoting=csv.QUOTE_NONE))
    body = lines[best_header(lines, wanted)[1] :] if lines else []
    return lines, body if len({len(cells) for _, cells in body}) == 1 else []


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


def _rows(text: Iterable[str], separator: str, **options: object) -> Iterator[Row]:
    """From a text, or from its lines."""
    lines = io.StringIO(text, newline="") if isinstance(text, str) else text
    reader = csv.reader(lines, delimiter=separator, **options)  # type: ignore[arg-type]
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            if "".join(cells).strip() and cells != ["```"]:  # the end of a block copied from a chat
                yield number, cells
    except csv.Error:
        raise csv.Error(number + 1) from None
