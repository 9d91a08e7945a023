"""CoNLL files: a word on each line, its tag last, and an empty line after each sentence."""

import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from pintune._formats.cells import as_cell, folded
from pintune._formats.files import read_text
from pintune._formats.table import ReadOptions, Row, Table

ENDINGS = (".conll", ".conll03", ".iob", ".iob2", ".bio", ".txt")
_NO_WORD = re.compile(r"-DOCSTART-.*|# \S+ = .*")
_TAG = re.compile(r"[O_]|[BIESLU]-.+|-?\d+", re.I)


def read_conll(
    name: str, columns: tuple[str, str], options: ReadOptions, tags: Sequence[str]
) -> Table:
    """A sentence's row is the line of its first word. ``tags`` are the model's."""
    lines = enumerate(re.split(r"\r\n|\r|\n", read_text(Path(name), options)), 1)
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
    known, lasts = {*map(folded, tags)}, [cells[-1] for _, cells in split if cells]
    tagged = sum(bool(_TAG.fullmatch(cell)) or folded(cell) in known for cell in lasts)
    if width > 1 and tagged < len(lasts) / 2:
        raise ValueError(
            f"{name} is read as a CoNLL file, but its lines don't end in tags. Give each word a "
            f"line, or put the sentences in a CSV file, in a column {columns[0]}"
        )
    rows: list[Row] = []
    for filled, group in groupby(split, lambda line: bool(line[1])):
        numbers, words = zip(*group, strict=True)
        if width > 2 and len(words) > 1 and all(w[:1] == [str(n)] for n, w in enumerate(words, 1)):
            raise ValueError(
                f"{name}, line {numbers[0]}: the first column counts the words. Remove it, so that "
                "each line starts with its word"
            )
        if filled:
            rows.append((numbers[0], [as_cell([w[i] for w in words]) for i in (0, -1)[:width]]))
    return Table(name, columns[:width], rows, Path(name).parent)


def _cells(line: str) -> list[str]:
    """Other white space than these may be a word's own."""
    parts = (part.strip(" ") for part in line.split("\t" if "\t" in line else " "))
    return [part for part in parts if part]
