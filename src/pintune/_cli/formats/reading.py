"""Read a table from any supported file."""

from pathlib import Path

from pintune._cli.formats.delimited import read_delimited
from pintune._cli.formats.header import split_header
from pintune._cli.formats.records import read_json, read_parquet
from pintune._cli.formats.table import Reading, Row, Table, Wanted
from pintune._cli.formats.workbook import read_workbook

_UNSUPPORTED = {".xls", ".xlsb", ".ods", ".numbers", ".zip", ".gz", ".pkl", ".pt", ".npy", ".npz"}


def read_table(name: str, wanted: Wanted, reading: Reading) -> Table:
    """The table in the file ``name``, which has rows and every required column.

    ``book.xlsx#Sheet`` names a sheet. A file with an unknown ending is read as CSV.
    """
    path, sheet = _located(name)
    suffix, separator, verbatim = path.suffix.lower(), None, bool(reading.verbatim)
    columns: list[str] | None = None
    rows: list[Row]
    classes: dict[str, list[str]] = {}
    if suffix == ".safetensors":
        raise ValueError(
            f"{name} has tensors, and this needs inputs as people write them. Pins from save_pins "
            "are for pintune verify --pins, and for pintune.tune in Python"
        )
    if suffix in _UNSUPPORTED:
        raise ValueError(f"{name}: save it as CSV, TSV, JSON Lines, Parquet or xlsx")
    if suffix in (".parquet", ".pq"):
        columns, rows, classes = read_parquet(path)
    elif suffix in (".jsonl", ".ndjson", ".json"):
        columns, rows = read_json(name, read_text(path, reading))
    elif suffix in (".xlsx", ".xlsm"):
        rows = read_workbook(path, sheet, wanted)
    else:
        rows, separator = read_delimited(name, read_text(path, reading), wanted, verbatim)
    if not rows:
        raise ValueError(f"{name} has no rows")
    if columns is None:
        header, delimited = reading.header is not False, separator is not None
        columns, rows = split_header(
            name, rows, wanted, header=header, delimited=delimited, verbatim=verbatim
        )
    table = Table(name, columns, rows, path.parent, separator, reading.decimal, classes=classes)
    for names in wanted.required:
        table.position(names, wanted.advice)
    if not rows:
        raise ValueError(f"{name} has a header and no rows")
    return table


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


def read_text(path: Path, reading: Reading) -> str:
    encoding = reading.encoding or "utf-8"
    try:
        return path.read_bytes().decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f"--encoding {encoding}: no such encoding of text") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: not {encoding} text. Save it as UTF-8, or name its encoding, "
            "as in --encoding cp1252 or --encoding utf-16"
        ) from None
