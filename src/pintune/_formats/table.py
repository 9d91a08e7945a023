"""A table read from a file, and the description of the table that a caller is looking for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from pintune._checks import require_among, require_positive, require_whole, texts
from pintune._formats.cells import (
    Cell,
    Nested,
    folded,
    is_blank,
    listed,
    loose,
    quoted,
    text_of,
)

MOST_CHARACTERS = 1_000_000
_PASSING = {"encoding", "decimal", "end", "query_only", "language", "freeze_date"}
_PASSING |= {"ignore", "verbatim", "widen", "lossy_images"}

_MARKS = {"point": ".", "comma": ","}

Names = tuple[str, ...]
"""The names that one column may go by, best first."""

Row = tuple[int, Sequence[Cell]]
"""A row's number, as an editor or a spreadsheet shows it, and its cells."""


def preferring(chosen: str | None, *usual: str) -> Names:
    return (chosen, *usual) if chosen else usual


def _heading(name: str) -> str:
    """A share of a thing is not the thing."""
    return loose(name) + "%" * ("%" in folded(name))


@dataclass(frozen=True)
class Wanted:
    """The columns to look for. They are how a header is told from a title, and ; from a comma."""

    required: Sequence[Names]
    optional: Sequence[Names] = ()
    others: bool = False
    """Whether the columns that are not named here will be used too."""
    advice: str = ""
    """What to tell a user whose file lacks a required column."""


@dataclass(frozen=True)
class ReadOptions:
    """How to read a user's files. Each field is a keyword, and ``None`` if it was not given."""

    encoding: str | None = None
    decimal: str | None = None
    label_column: str | None = None
    text_column: str | None = None
    pair_column: str | None = None
    image_column: str | None = None
    truncate: bool | None = None
    header: bool | None = None
    tolerance: float | None = None
    chat: bool | None = None
    end: bool | None = None
    tokens: int | None = None
    unanswerable: bool | None = None
    query_only: bool | None = None
    language: str | None = None
    ignore: Sequence[str] | None = None
    verbatim: bool | None = None
    freeze_date: bool | None = None
    widen: bool | None = None
    max_boxes: int | None = None
    lowest_wins: bool | None = None
    lossy_images: bool | None = None
    """``False`` only where the images would be pinned."""

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "ReadOptions":
        given = dict(keywords)
        require_among("decimal", mark := given.get("decimal"), (*_MARKS,))
        require_whole("tokens", given.get("tokens"))
        require_whole("max_boxes", given.get("max_boxes"))
        require_positive("tolerance", given.get("tolerance"))
        given["header"] = False if given.pop("no_header", None) else None
        given["decimal"], given["ignore"] = _MARKS.get(mark or ""), texts(given.get("ignore"))
        return cls(**given)

    def filled(self, values: Mapping[str, Any]) -> "ReadOptions":
        gaps = [own.name for own in fields(self) if getattr(self, own.name) is None]
        return replace(self, **{name: values.get(name) for name in gaps})

    def answering_as(self, values: Mapping[str, Any]) -> "ReadOptions":
        """Filled only with what decides a model's answers, and not how files are read."""
        return self.filled({name: values.get(name) for name in ("unanswerable", "lowest_wins")})

    def remembered(self) -> dict[str, Any]:
        """What a folder keeps for later commands. The rest is about one file, or in the model."""
        given = asdict(self).items()
        return {name: value for name, value in given if value is not None and name not in _PASSING}


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    columns: Sequence[str]
    rows: Sequence[Row]
    folder: Path
    """Where the paths in its cells start."""
    separator: str | None = None
    decimal: str | None = None
    numbered: bool = True
    """False for a listing of files, whose rows have no numbers that a user could look up."""
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By column, the names that the file gives to the numbers in it."""
    ignored: Collection[int] = ()
    """The columns that are only passed on."""
    original: "Table | None" = None
    """As the user wrote it, if its cells were rearranged."""

    def __str__(self) -> str:
        return self.name

    @property
    def heeded(self) -> list[int]:
        return [at for at in range(len(self.columns)) if at not in self.ignored]

    def ignoring(self, names: Sequence[str]) -> "Table":
        found = {at for own in names if (at := self.find((own,))) is not None}
        return replace(self, ignored={*self.ignored, *found})

    def changed(self, position: int, change: Callable[[Cell], Cell]) -> "Table":
        """With ``change`` made to each cell of a column."""
        rows = [(n, [*c[:position], change(c[position]), *c[position + 1 :]]) for n, c in self.rows]
        return replace(self, rows=rows)

    def find(self, names: Names) -> int | None:
        """The position of the column that goes by one of ``names``."""
        for name in names:
            for form in (text_of, folded, _heading):
                if found := [i for i in self.heeded if form(self.columns[i]) == form(name)]:
                    break
            if len(found) > 1:
                raise ValueError(
                    f"{self.name}: columns {found[0] + 1} and {found[1] + 1} are both called "
                    f"{quoted(name)}; rename one"
                )
            if found:
                return found[0]
        return None

    def position(self, names: Names, advice: str = "") -> int:
        found = self.find(names)
        if found is None:
            present = listed([column for column in self.columns if column])
            message = f"{self.name} has no column {quoted(names[0])}; it has {present}."
            raise ValueError(f"{message} {advice}".strip())
        return found

    def where(self, number: int) -> str:
        return f"{self.name}, row {number}" if self.numbered else self.name

    def text(self, row: Row, position: int, *, nested: bool = False, blank: bool = False) -> str:
        """A cell that must hold a text. It may be ``nested`` JSON, or ``blank``, only if told."""
        number, cell = row[0], row[1][position]
        if is_blank(cell) and not blank:
            problem = "is empty"
        elif isinstance(cell, Nested) and not nested:
            problem = f"holds a list or an object, where a text belongs: {quoted(cell)}"
        elif len(text_of(cell)) > MOST_CHARACTERS:
            problem = f"has over {MOST_CHARACTERS:,} characters"
        else:
            return text_of(cell)
        raise ValueError(f"{self.where(number)}: column {quoted(self.columns[position])} {problem}")


Source = str | Table
"""The name of a file or a folder, or rows that are in memory."""
