"""Read a table from any supported file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pintune._formats.delimited import draw_delimited, read_delimited
from pintune._formats.draw import Draw
from pintune._formats.header import split_header, width
from pintune._formats.records import draw_json, read_json, read_parquet
from pintune._formats.table import ReadOptions, Row, Source, Table, Wanted
from pintune._formats.workbook import read_workbook

STREAMED = 2**20  # Bytes.
_JSON = (".jsonl", ".ndjson", ".json")
_UNSUPPORTED = {".xls", ".xlsb", ".ods", ".numbers", ".zip", ".gz", ".pkl", ".pt", ".npy", ".npz"}


def read_table(
    source: Source,
    wanted: Wanted,
    options: ReadOptions,
    *,
    whole: bool = False,
    draw: Draw | None = None,
) -> Table:
    """It has rows, and every required column. A ``whole`` one keeps empty rows from memory.

    A ``draw`` is made while reading, if the file is long and its format allows that.
    """
    table = _from_file(source, wanted, options, draw) if isinstance(source, str) else source
    if isinstance(source, Table):
        rows = [row for row in table.rows if whole or width(row[1])]
        if not rows:
            raise ValueError(f"{table} has no rows")
        table = replace(table, rows=rows, decimal=options.decimal)
    for names in wanted.required:
        table.position(names, wanted.advice)
    if not table.rows:
        raise ValueError(f"{table} has a header and no rows")
    return table


def _from_file(name: str, wanted: Wanted, options: ReadOptions, draw: Draw | None) -> Table:
    """``book.xlsx#Sheet`` names a sheet. A file with an unknown ending is read as CSV."""
    path, sheet = _located(name)
    suffix, separator, verbatim = path.suffix.lower(), None, bool(options.verbatim)
    columns: list[str] | None = None
    rows: list[Row]
    classes: dict[str, list[str]] = {}
    if suffix == ".safetensors":
        raise ValueError(
            f"{name} has tensors, and this needs inputs as people write them. Pins from save_pins "
            "are for verify, as `pins=`, and for pintune.tune"
        )
    if suffix in _UNSUPPORTED:
        raise ValueError(f"{name}: save it as CSV, TSV, JSON Lines, Parquet or xlsx")
    draw, header = draw if path.stat().st_size > STREAMED else None, options.header is not False
    if suffix in (".parquet", ".pq"):
        columns, rows, classes = read_parquet(path, draw)
    elif suffix in _JSON and draw:
        columns, rows = draw_json(name, _lines(path, options), draw)
    elif suffix in _JSON:
        columns, rows = read_json(name, read_text(path, options))
    elif suffix in (".xlsx", ".xlsm"):
        rows = read_workbook(path, sheet, wanted)
    elif draw:
        rows, separator = draw_delimited(name, _lines(path, options), wanted, draw, header=header)
    else:
        rows, separator = read_delimited(name, read_text(path, options), wanted, verbatim)
    if not rows:
        raise ValueError(f"{name} has no rows")
    if columns is None:
        columns, rows = split_header(
            name, rows, wanted, header=header, delimited=separator is not None, verbatim=verbatim
        )
    return Table(name, columns, rows, path.parent, separator, options.decimal, classes=classes)


def _located(name: str) -> tuple[Path, str | None]:
    path = Path(name)
    if path.is_dir():
        raise ValueError(f"{name} is a folder; this needs a CSV, TSV, JSONL, Parquet or xlsx file")
    if path.exists():
        return path, None
    book, _, sheet = name.rpartition("#")
    if book.lower().endswith((".xlsx", ".xlsm")) and Path(book).is_file():
        return Path(book), sheet
    raise ValueError(f"{name}: no such file")


def read_text(path: Path, options: ReadOptions) -> str:
    with _decoding(path, options, whole=True) as encoding:
        return path.read_bytes().decode(encoding).removeprefix("\ufeff")


def _lines(path: Path, options: ReadOptions) -> Iterator[str]:
    with _decoding(path, options) as encoding, path.open(encoding=encoding, newline="") as file:
        yield file.readline().removeprefix("\ufeff")
        yield from file


@contextmanager
def _decoding(path: Path, options: ReadOptions, *, whole: bool = False) -> Iterator[str]:
    """An error tells its line only if the ``whole`` file was decoded at once."""
    encoding = options.encoding or "utf-8"
    try:
        yield encoding
    except LookupError:
        raise ValueError(f"`encoding={encoding!r}`: no such encoding of text") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}{f', line {line}' * whole}: not {encoding} text. Save it as UTF-8, or name its "
            "encoding, as in `encoding='cp1252'` or `encoding='utf-16'`"
        ) from None
