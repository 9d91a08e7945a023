"""CoNLL files: a word on each line, its tag last, and an empty line after each sentence."""

import re
from itertools import groupby
from pathlib import Path

from pintune._cli.formats.cells import as_cell
from pintune._cli.formats.reading import read_text
from pintune._cli.formats.table import Reading, Row, Table

ENDINGS = (".conll", ".conll03", ".iob", ".iob2", ".bio", ".txt")
_NO_WORD = re.compile(r"-DOCSTART-.*|# \S+ = .*")


def read_conll(name: str, columns: tuple[str, str], reading: Reading) -> Table:
    """A sentence's row is the line of its first word."""
    lines = enumerate(re.split(r"\r\n|\r|\n", read_text(Path(name), reading)), 1)
    split = [(n, _cells(line)) for n, line in lines if not _NO_WORD.fullmatch(line)]
    width = next((len(cells) for _, cells in split if cells), 0)
    if not width:
        raise ValueError(f"{name} has no rows")
    for number, cells in split:
        if cells and len(cells) != width:
            raise ValueError(
                f"{name}, line {number}: {len(cells)} cells, where the first word has {width}. "
                "A CoNLL file has a word and its tag on each line, and nothing else"
            )
    rows: list[Row] = []
    for filled, group in groupby(split, lambda line: bool(line[1])):
        numbers, words = zip(*group, strict=True)
        if filled:
            rows.append((numbers[0], [as_cell([w[i] for w in words]) for i in (0, -1)[:width]]))
    return Table(name, columns[:width], rows, Path(name).parent)


def _cells(line: str) -> list[str]:
    """Other white space than these may be a word's own."""
    parts = (part.strip(" ") for part in line.split("\t" if "\t" in line else " "))
    return [part for part in parts if part]
