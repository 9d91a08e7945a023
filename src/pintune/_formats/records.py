"""Formats that name their own columns: JSON Lines and Parquet."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pintune._errors import explained
from pintune._formats.cells import Cell, as_cell, quoted, text_of
from pintune._formats.draw import Draw
from pintune._formats.header import width
from pintune._formats.table import Row
from pintune._notes import note


def read_json(name: str, text: str) -> tuple[list[str], list[Row]]:
    """One object a line, or one array of objects."""
    if text.lstrip().startswith("["):
        records = list(enumerate(_parsed(name, text, 1), 1))
    else:
        lines = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
        records = [(n, _parsed(name, line, n)) for n, line in lines if line.strip()]
    return _tabulated(name, records)


def draw_json(name: str, lines: Iterator[str], draw: Draw) -> tuple[list[str], list[Row]]:
    """Only the lines that are drawn are parsed. One array has to be read whole."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    first = [*islice(filled, 1)]
    if first and first[0][1].lstrip().startswith("["):
        return read_json(name, "\n" * (first[0][0] - 1) + first[0][1] + "".join(lines))
    drawn = draw.of(chain(first, filled))
    return _tabulated(name, [(n, _parsed(name, line, n)) for n, line in drawn])


def _tabulated(name: str, records: list[tuple[int, Any]]) -> tuple[list[str], list[Row]]:
    records = [(number, _named(record)) for number, record in records]
    for number, record in records:
        if not isinstance(record, dict):
            raise ValueError(f'{name}, row {number}: expected an object, like {{"text": "..."}}')
    columns = list(dict.fromkeys(key for _, record in records for key in record))
    rows: list[Row] = [(n, [as_cell(record.get(key)) for key in columns]) for n, record in records]
    return [column.strip() for column in columns], [row for row in rows if width(row[1])]


def _named(record: Any) -> Any:
    """spaCy's training data are pairs of a text and its annotations."""
    match record:
        case [str(text), dict(annotations)]:
            return {"text": text, **annotations}
    return record


def _parsed(name: str, text: str, first_line: int) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"{name}, line {line}: not valid JSON ({error.msg})") from None
    except UnicodeEncodeError:
        raise ValueError(f"{name}, line {first_line}: a \\u escape is half a character") from None
    except RecursionError:
        raise ValueError(f"{name}, line {first_line}: the JSON is nested too deeply") from None
    return value


def structured(cell: Cell, where: str, column: str) -> Any:
    """The list or object in a cell, which holds it as JSON."""
    try:
        return json.loads(text_of(cell))
    except (json.JSONDecodeError, RecursionError):
        raise ValueError(f"{where}: column {quoted(column)} is not valid JSON") from None


def read_parquet(
    path: Path, draw: Draw | None = None
) -> tuple[list[str], list[Row], dict[str, list[str]]]:
    """With the names of the classes, in the columns for which ``datasets`` wrote those."""
    import pyarrow.parquet as pq

    with path.open("rb") as file, explained(f"{path} is not a readable Parquet file"):
        parquet = pq.ParquetFile(file)
        numbers: Sequence[int] = range(parquet.metadata.num_rows)
        numbers = draw.of(numbers) if draw else numbers
        table = _taken(parquet, numbers) if draw and numbers else parquet.read()
        about = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
        classes = class_names(about.get("info", {}).get("features", {}))
    names, columns = [], []
    for name, values in arrow_columns(table):
        try:
            columns.append([as_cell(plain(value)) for value in values])
            names.append(name.strip())
        except UnicodeDecodeError:
            note(f"{path}: left out {quoted(name)}, whose bytes aren't UTF-8")
    cells = zip(numbers, zip(*columns, strict=True), strict=False)
    return names, [(number + 1, own) for number, own in cells if width(own)], classes


def _taken(parquet: Any, numbers: Sequence[int]) -> Any:
    """Those rows in that order, with one batch in memory at a time."""
    import pyarrow as pa

    ordered, batches, start = sorted(numbers), [], 0
    for batch in parquet.iter_batches():
        own = ordered[bisect_left(ordered, start) : bisect_left(ordered, start + len(batch))]
        batches.append(batch.take(pa.array([number - start for number in own], pa.int64())))
        start += len(batch)
    table = pa.Table.from_batches(batches, parquet.schema_arrow)
    return table.take([bisect_left(ordered, number) for number in numbers])


def arrow_columns(table: Any) -> Iterator[tuple[str, list[Any]]]:
    import pyarrow as pa

    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.type == pa.float32() or pa.types.is_decimal(column.type):
            column = column.cast(pa.string()).cast(pa.float64())  # 39.1, not 39.099998
        if not name.startswith("__index_level_"):  # pandas' row labels
            yield name, column.to_pylist()


def class_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """By column, from the features of a ``datasets.Dataset`` as plain dicts."""
    return {name.strip(): own for name, kind in features.items() if (own := _classes(kind))}


def _classes(feature: Any) -> list[str]:
    """Of a ``ClassLabel``, or of a list of those."""
    match feature:
        case {"_type": "ClassLabel", "names": names}:
            return [*map(str, names)]
        case {"feature": inner} | [inner]:
            return _classes(inner)
    return []


def plain(value: Any) -> Any:
    """In JSON's types. Some writers store texts as bytes, and give all objects all keys."""
    if hasattr(value, "tolist"):  # NumPy's and torch's.
        short = str(value.dtype) == "float32" and not value.ndim  # 39.1, not 39.099998
        value = float(str(value)) if short else value.tolist()
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Mapping):
        return {key: plain(own) for key, own in value.items() if own is not None}
    return [*map(plain, value)] if isinstance(value, list | tuple) else value
