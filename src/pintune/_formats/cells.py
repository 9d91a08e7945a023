"""One cell of a table, and the ways in which two spellings can mean the same."""

import json
import math
import re
import unicodedata
from collections.abc import Sequence

Cell = str | float | int | bool | None

_DECIMAL = re.compile(r"(-?\d+)[.,](\d+)")
_MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"})


class Nested(str):
    """A list or an object of a typed file, as JSON. It is no text of the user's."""


class Embedded(str):
    """The temporary path of an image or a recording that a table in memory held."""


def as_cell(value: object) -> Cell:
    """What a typed file (JSON, Parquet, xlsx) holds, as a cell."""
    if isinstance(value, float) and math.isnan(value):
        return None
    if value is None or isinstance(value, Cell):
        return value
    if isinstance(value, list | dict):
        return Nested(json.dumps(value, ensure_ascii=False, default=str))
    return str(value).removesuffix(" 00:00:00")  # a spreadsheet keeps a date as its midnight


def text_of(cell: Cell) -> str:
    if cell is None:
        return ""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def is_blank(cell: Cell) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_missing(cell: Cell) -> bool:
    """Blank, or one of the words that programs write for a missing value."""
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _MISSING)


def folded(cell: Cell) -> str:
    """A label or category without letter case, spacing, Unicode form or full stop; 1,0 is 1.

    Table models store their categories in this form, so it must stay as it is.
    """
    text = " ".join(unicodedata.normalize("NFKC", text_of(cell)).casefold().split())
    if number := _DECIMAL.fullmatch(text):
        return number[1] if number[2] in ("0", "00") else f"{number[1]}.{number[2]}"
    return text.rstrip(". ") or text


def loose(cell: Cell) -> str:
    """Only the letters and digits, so that ``Body Mass (g)`` is ``body_mass_g``."""
    text = folded(cell)
    return "".join(c for c in text if unicodedata.category(c)[0] in "LNM") or text


def printable(text: str, limit: int = 80) -> str:
    """One short line that is safe to show in a terminal."""
    cut = text if len(text) <= limit else text[: limit - 1] + "…"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in cut)


def quoted(cell: Cell) -> str:
    return f'"{printable(text_of(cell))}"'


def listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(quoted, names[:most])) + more


def counted(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith("x") else "s"
    return f"{number:,} {noun}{ending}"
