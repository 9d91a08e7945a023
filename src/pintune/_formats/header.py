"""Find the header among the first rows of a file, and the data below it."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

from pintune._formats.cells import Cell, counted, is_blank, loose, text_of
from pintune._formats.table import Row, Wanted

SEARCHED_ROWS = 50


def best_header(rows: Sequence[Row], wanted: Wanted) -> tuple[tuple[int, int], int]:
    """The score and the position of the row that looks most like the header; the first of equals.

    The score is the number of wanted columns that the row names, and then its width, by which a
    title that is the target's name loses.
    """
    columns = [{loose(name) for name in names} for names in (*wanted.required, *wanted.optional)]

    def score(cells: Sequence[Cell]) -> tuple[int, int]:
        present = {loose(cell) for cell in cells if len(text_of(cell)) < 1000}
        matches = sum(not names.isdisjoint(present) for names in columns)
        return matches, width(cells) if wanted.others else 0

    scores = [score(cells) for _, cells in islice(rows, SEARCHED_ROWS)]
    if not any(matches for matches, _ in scores):
        # No row fits. The first with several cells is the one to quote in the error.
        wide = (i for i, (_, cells) in enumerate(rows[:5]) if width(cells) > 1)
        return (0, 0), next(wide, 0)
    return max(scores), scores.index(max(scores))


def width(cells: Sequence[Cell]) -> int:
    """The number of cells up to the last one that is filled."""
    return next((i for i in range(len(cells), 0, -1) if not is_blank(cells[i - 1])), 0)


def split_header(
    name: str, rows: Sequence[Row], wanted: Wanted, *, header: bool, delimited: bool, verbatim: bool
) -> tuple[list[str], list[Row]]:
    """The column names, and the data rows with one cell for each.

    In ``delimited`` text a row of another length is an error, since its cells may have shifted.
    """
    (matches, _), position = best_header(rows, wanted)
    if header or matches:
        top = rows[position][1]
        if matches and not verbatim:
            _require_titles(name, rows[:position], rows[position], rows[position + 1 :])
        columns = [text_of(cell).strip() for cell in top[: width(top)]]
        body = [row for row in rows[position + 1 :] if row[1] != top or len(columns) == 1]
    else:
        usual = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
        count = max(width(cells) for _, cells in rows if len(cells) == usual or not delimited)
        columns = [f"column_{i + 1}" for i in range(count)]
        body = list(rows)
    size = len(columns)
    if delimited and (matches or not header):
        for number, cells in body:
            if len(cells) < size or width(cells) > size:
                cause = "put quotes around text that holds the separator"
                if len(cells) < size:
                    cause = "complete the row or delete it"
                raise ValueError(
                    f"{name}, row {number}: {counted(len(cells), 'cell')} under "
                    f"{counted(size, 'column')}; {cause}"
                )
    return columns, [(n, [*cells[:size], *[None] * (size - len(cells))]) for n, cells in body]


def _require_titles(name: str, above: Sequence[Row], header: Row, below: Sequence[Row]) -> None:
    """Full rows above the header are data, if they have a cell that its column has below too."""
    size = len(header[1])
    full = [cells for _, cells in above if sum(not is_blank(cell) for cell in cells) >= size]
    if len(full) > 1 and size > 1:
        known = {pair for _, cells in below for pair in enumerate(map(loose, cells))}
        if not below or any(
            pair in known for cells in full for pair in enumerate(map(loose, cells))
        ):
            raise ValueError(
                f"{name}: row {header[0]} would be the header, but the {len(full)} rows above it "
                "look like data. Move the header to the top. If they are titles, pass "
                "`verbatim=True`"
            )
