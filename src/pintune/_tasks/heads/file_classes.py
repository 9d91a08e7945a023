"""A file that numbers its classes may name them too, and in another order than the model's."""

from collections.abc import Mapping

from pintune._formats.cells import Cell, as_cell, folded, is_missing, listed, quoted, text_of
from pintune._formats.layouts import choices
from pintune._formats.table import Table
from pintune._tasks.heads.label_names import LabelNames

_NAMING = ("text", "name", "names", "str")  # As in label_text.
_UNLABELLED = "-1"


def by_name(table: Table, position: int, labels: LabelNames) -> Table:
    """With the file's own names in place of the numbers in that column."""
    names = _names(table, position)
    if not names:
        return table
    agreed = {key for key, name in names.items() if labels.resembles(name, int(key))}
    plain = {key for key in agreed if labels.matches(key) == [int(key)]}
    if labels.go_by_number(names.values()):
        plain = set(names)
    elif len(agreed) < len(names) and not any(map(labels.matches, names.values())):
        raise ValueError(
            f"{table.name} names its classes {listed([*names.values()])}, and the model's are "
            f"{listed(labels.names)}. Write the model's names or, if the numbers count the "
            "model's classes, pass `verbatim=True`"
        )

    def named(cell: Cell) -> Cell:
        if (several := choices(cell)) is not None:
            return as_cell([*map(named, several)])
        key = folded(cell)
        return cell if key in plain else names.get(key, None if key == _UNLABELLED else cell)

    return table.changed(position, named)


def _names(table: Table, position: int) -> Mapping[str, str]:
    """By number: from Parquet's ``ClassLabel``, or from a column beside the numbers."""
    column = table.columns[position]
    if own := table.classes.get(column):
        return {str(index): name for index, name in enumerate(own)}
    found: dict[str, str] = {}
    if (beside := table.find(tuple(f"{column}_{ending}" for ending in _NAMING))) is not None:
        for number, cells in table.rows:
            keys, given = (choices(cells[at]) or [cells[at]] for at in (position, beside))
            pairs = zip(map(folded, keys), map(text_of, given), strict=True)
            for key, name in pairs if len(keys) == len(given) else ():
                if key.isdecimal() and not is_missing(name) and found.setdefault(key, name) != name:
                    raise ValueError(
                        f"{table.where(number)}: the label {key} is {quoted(name)} here, and "
                        f"{quoted(found[key])} above. Correct one, or pass "
                        f"`ignore={quoted(table.columns[beside])}`"
                    )
    return found
