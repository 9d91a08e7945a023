"""A table read from a file, and the description of the table that a caller is looking for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pintune._cli.formats.cells import Cell, listed, loose, quoted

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
class Dialect:
    """What a file cannot say about itself."""

    encoding: str | None = None
    decimal: str | None = None
    header: bool = True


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
            found = [i for i, column in enumerate(self.columns) if column == name] or [
                i for i, column in enumerate(self.columns) if loose(column) == loose(name)
            ]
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
