"""What a caller may pass as data: paths, DataFrames, Datasets and lists of dicts."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pintune._errors import explained
from pintune._formats.cells import Cell, Embedded, as_cell, quoted
from pintune._formats.draw import Draw
from pintune._formats.records import arrow_columns, class_names, plain
from pintune._formats.table import Source, Table

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


def sources(data: Any, name: str, scratch: Path) -> list[Source]:
    """From one piece of data, or a list of them. Tables in memory are called ``name``.

    Images and recordings that they hold are written below ``scratch``.
    """
    if data is None:
        return []
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if not isinstance(data, list | tuple) or all(isinstance(row, Mapping) for row in data):
        return [_table(data, name, scratch)]
    found: list[Source] = []
    for number, part in enumerate(data):
        own = sources(part, f"{name}[{number}]", scratch)
        found += [source for source in own if source not in found]
    return found


def drawn(data: Any, name: str, scratch: Path, draw: Draw) -> Source:
    """Of rows in memory, only those that are drawn are converted. A file is left to its reader."""
    rows = isinstance(data, list | tuple) and data and isinstance(data[0], Mapping)
    if not (rows or hasattr(data, "iloc") or hasattr(data, "select")):
        if len(found := sources(data, name, scratch)) != 1:
            raise ValueError(f"{name} takes one file or table; got {len(found)}")
        return found[0]
    numbers = draw.of(range(len(data)))
    take = data.take if hasattr(data, "iloc") else getattr(data, "select", None)
    table = _table(take(numbers) if take else [data[i] for i in numbers], name, scratch)
    return replace(table, rows=[(numbers[at], cells) for at, cells in table.rows])


def _table(data: Any, name: str, scratch: Path) -> Table:
    """Its rows are numbered by position, from 0."""
    columns, classes = _columns(data, name), {}
    if hasattr(data, "with_format"):
        classes = class_names(data.features.to_dict())
    cells = []
    for column, values in columns:
        with explained(f"{name}: cannot read column {quoted(column)}"):
            cells.append([_cell(value, scratch) for value in values])
    rows, names = [*enumerate(zip(*cells, strict=True))], [column.strip() for column, _ in columns]
    return Table(name, names, rows, Path(), classes=classes)


def _columns(data: Any, name: str) -> list[tuple[str, Sequence[Any]]]:
    if isinstance(data, list | tuple):
        keys = dict.fromkeys(key for row in data for key in row)
        return [(str(key), [row.get(key) for row in data]) for key in keys]
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return [(str(key), _filled(series)) for key, series in data.items()]
    if hasattr(data, "with_format") and hasattr(data, "select"):
        return [*arrow_columns(data.with_format("arrow")[:])]
    split = isinstance(data, Mapping) and hasattr(data, "with_format")
    advice = ". Choose one of its splits" if split else ""
    raise ValueError(
        f"{name} must be a path, a DataFrame, a datasets.Dataset or a list of dicts; "
        f"got {type(data).__name__}{advice}"
    )


def _filled(series: Any) -> list[Any]:
    values = series.to_numpy() if str(series.dtype) == "float32" else series.array
    return [None if gap else value for value, gap in zip(values, series.isna(), strict=True)]


def _cell(value: Any, scratch: Path) -> Cell:
    stored = isinstance(value, Mapping) and value.keys() == {"bytes", "path"}  # By `datasets`.
    if stored and value["bytes"] is None:
        return value["path"]
    if not (stored or hasattr(value, "getexif")):
        return as_cell(plain(value))
    with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
        if stored:
            file.write(value["bytes"])
        else:
            value.save(file, "PNG" if value.mode in _PNG_MODES else "TIFF", exif=value.getexif())
    return Embedded(file.name)
