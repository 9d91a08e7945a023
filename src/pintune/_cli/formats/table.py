"""A table read from a file, and the description of the table that a caller is looking for."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from pintune._cli.formats.cells import (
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

Names = tuple[str, ...]
"""The names that one column may go by, best first."""

Row = tuple[int, Sequence[Cell]]
"""A row's number, as an editor or a spreadsheet shows it, and its cells."""


def preferring(chosen: str | None, *usual: str) -> Names:
    return (chosen, *usual) if chosen else usual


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
class Reading:
    """How to read a user's files. Each field is a flag, and ``None`` where that was not given."""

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

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> "Reading":
        mark = {"point": ".", "comma": ","}.get(flags.get("decimal", ""))
        return cls(decimal=mark).filled(flags)

    def filled(self, values: Mapping[str, Any]) -> "Reading":
        gaps = [field.name for field in fields(self) if getattr(self, field.name) is None]
        return replace(self, **{name: values.get(name) for name in gaps})

    def answering_as(self, values: Mapping[str, Any]) -> "Reading":
        """Filled only with what decides a model's answers, and not how files are read."""
        return self.filled({"unanswerable": values.get("unanswerable")})

    def remembered(self) -> dict[str, Any]:
        """What a folder keeps for later commands. The rest is about one file, or in the model."""
        lasting = replace(
            self, encoding=None, decimal=None, end=None, query_only=None, language=None
        )
        return {name: value for name, value in asdict(lasting).items() if value is not None}


@dataclass(frozen=True)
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

    def find(self, names: Names) -> int | None:
        """The position of the column that goes by one of ``names``."""
        for name in names:
            for form in (text_of, folded, loose):
                if found := [i for i, own in enumerate(self.columns) if form(own) == form(name)]:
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
