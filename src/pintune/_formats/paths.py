"""Files that the cells of a table name."""

import hashlib
from pathlib import Path

from pintune._errors import explained
from pintune._formats.cells import Embedded, is_blank, printable, text_of
from pintune._formats.table import Row, Table

USUAL_COLUMNS = ("file", "path", "file_name")


def named_file(table: Table, row: Row, position: int, noun: str) -> tuple[str, Path]:
    """The cell, and its file. A path starts at the table's folder, or else at the current one."""
    name, where = text_of(cell := row[1][position]).strip(), table.where(row[0])
    if isinstance(cell, Embedded):
        return f"{noun} {row[0]}", Path(cell)
    if is_blank(name):
        raise ValueError(f"{where}: the path of the {noun} is empty")
    spellings = name, name.replace("\\", "/")
    paths = [start / path for start in (table.folder, Path()) for path in spellings]
    with explained(f"{where}: cannot read the {noun} {printable(name)}"):
        found = next((path for path in paths if path.is_file()), None)
    if found is None:
        raise ValueError(f"{where}: there is no {noun} file {printable(str(paths[0]), 300)}")
    return name, found


def hashed_name(path: Path, ending: str) -> str:
    """A file name that depends on the bytes alone."""
    return f"{hashlib.sha256(path.read_bytes()).hexdigest()}.{ending.lower()}"
