"""Read a table from any supported file."""

from dataclasses import replace
from pathlib import Path

from pintune._formats.delimited import read_delimited
from pintune._formats.header import split_header, width
from pintune._formats.records import read_json, read_parquet
from pintune._formats.table import ReadOptions, Row, Source, Table, Wanted
from pintune._formats.workbook import read_workbook

_UNSUPPORTED = {".xls", ".xlsb", ".ods", ".numbers", ".zip", ".gz", ".pkl", ".pt", ".npy", ".npz"}


def read_table(
    source: Source, wanted: Wanted, options: ReadOptions, *, whole: bool = False
) -> Table:
    """It has rows, and every required column. A ``whole`` one keeps empty rows from memory."""
    table = _from_file(source, wanted, options) if isinstance(source, str) else source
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


def _from_file(name: str, wanted: Wanted, options: ReadOptions) -> Table:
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
    if suffix in (".parquet", ".pq"):
        columns, rows, classes = read_parquet(path)
    elif suffix in (".jsonl", ".ndjson", ".json"):
        columns, rows = read_json(name, read_text(path, options))
    elif suffix in (".xlsx", ".xlsm"):
        rows = read_workbook(path, sheet, wanted)
    else:
        rows, separator = read_delimited(name, read_text(path, options), wanted, verbatim)
    if not rows:
        raise ValueError(f"{name} has no rows")
    if columns is None:
        header, delimited = options.header is not False, separator is not None
        columns, rows = split_header(
            name, rows, wanted, header=header, delimited=delimited, verbatim=verbatim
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
    encoding = options.encoding or "utf-8"
    try:
        return path.read_bytes().decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f"`encoding={encoding!r}`: no such encoding of text") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: not {encoding} text. Save it as UTF-8, or name its encoding, "
            "as in `encoding='cp1252'` or `encoding='utf-16'`"
        ) from None
