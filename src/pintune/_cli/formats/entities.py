"""Entities as other tools write them: by characters, a word a row, or in another scheme of tags."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from pintune._cli.formats.cells import Cell, as_cell, is_blank, quoted, text_of
from pintune._cli.formats.table import Row, Table

TOKENS, TAGS, RAW = "tokens", "tags", "raw_text"
OUTSIDE = "O"
SENTENCES = ("sentence_id", "sent_id", "sentence #", "sentence_idx", "sentence_number")
# Chinese and Japanese have no spaces, so each of their characters is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:(?![{_UNSPACED}])[^\s!-/:-@\[-`{{-~‐-‧«»、。，])+|\S")

Tags = Sequence[str | None]
Entity = tuple[str, int, int]


def entities(tags: Tags) -> list[Entity]:
    """Type, first word and end, as conlleval reads IOB and BIOES. A bare tag is one word."""
    found: list[Entity] = []
    is_open = False
    for word, tag in enumerate(tags):
        part, name = (tag[0], tag[2:]) if tag and prefix_of(tag) else ("S", tag)
        if name and is_open and part in "IEL" and found[-1][0] == name:
            found[-1] = name, found[-1][1], word + 1
        elif name and name != OUTSIDE:
            found.append((name, word, word + 1))
        is_open = part in "BI"
    return found


def prefix_of(tag: str | None) -> str:
    return tag[0] if tag and re.match("[BIESLU]-", tag) else ""


def in_scheme(tags: Tags, known: Collection[str]) -> list[str | None]:
    """The same entities, with the prefixes that a model with the ``known`` tags uses."""
    spelt = [*tags]
    for name, start, end in entities(tags):
        places = ["USBI"] if end - start == 1 else ["BI", *"I" * (end - start - 2), "LEI"]
        for word, prefixes in enumerate(places, start):
            forms = [*(f"{prefix}-{name}" for prefix in prefixes), name]
            spelt[word] = next((form for form in forms if form in known), tags[word])
    return spelt


def from_word_rows(table: Table, words: int, tags: int | None) -> Table:
    """A row for each sentence, if a column numbers those. Its empty cells repeat the one above."""
    column = table.find(SENTENCES)
    single = all(len(text_of(cells[words]).split()) < 2 for _, cells in table.rows)
    if column is None or not single or any(_is_list(cells[words]) for _, cells in table.rows):
        return table
    keys: list[Cell] = []
    for _, cells in table.rows:
        keys.append(keys[-1] if keys and is_blank(cells[column]) else cells[column])
    rows: list[Row] = []
    for _, group in groupby(zip(keys, table.rows, strict=True), lambda pair: pair[0]):
        own = [row for _, row in group]
        lists = {words: [table.text(row, words).strip() for row in own]}
        lists |= {} if tags is None else {tags: [text_of(cells[tags]) for _, cells in own]}
        cells = [as_cell(lists.get(at, cell)) for at, cell in enumerate(own[0][1])]
        rows.append((own[0][0], cells))
    return replace(table, rows=rows)


def from_spans(table: Table, text: int, tags: int) -> Table:
    """With words and IOB2 tags, if the answers are spans of characters in a text."""
    given = [_spans(cells[tags]) for _, cells in table.rows]
    filled = (
        own for own, (_, cells) in zip(given, table.rows, strict=True) if not is_blank(cells[tags])
    )
    if None in [*filled] or all(own is None for own in given):
        return table
    raw = table.find(("text",)) if _is_list(table.rows[0][1][text]) else text
    if raw is None:
        raise ValueError(f'{table.name}: entities by their characters need a column "text"')
    rows: list[Row] = []
    for row, spans in zip(table.rows, given, strict=True):
        words = [*_WORD.finditer(whole := table.text(row, raw))]
        found = None if spans is None else _tagged(words, spans, table.where(row[0]))
        cells = {text: as_cell([word[0] for word in words]), tags: as_cell(found)}
        rows.append((row[0], [*(cells.get(at, cell) for at, cell in enumerate(row[1])), whole]))
    return replace(table, columns=[*table.columns, RAW], rows=rows)


def _is_list(cell: Cell) -> bool:
    return bool(re.match(r'\s*\[\s*["{]', text_of(cell)))


def _spans(cell: Cell) -> list[Entity] | None:
    """doccano's and spaCy's ``[start, end, type]``, or the objects of Prodigy and Label Studio."""

    def span(own: Any) -> Entity:
        if isinstance(own, dict):
            start, end = (own.get(key, own.get(f"{key}_offset")) for key in ("start", "end"))
            own = [start, end, *own.get("labels", [own.get("label")])]
        match own:
            case [int(start), int(end), str(name)]:
                return name, start, end
        raise ValueError

    with suppress(ValueError, TypeError, RecursionError):
        found: Any = json.loads(text_of(cell))
        found = found.get("entities") if isinstance(found, dict) else found
        return [*map(span, found)]
    return None


def _tagged(words: Sequence[re.Match[str]], spans: Sequence[Entity], where: str) -> list[str]:
    tags, text = [OUTSIDE] * len(words), words[0].string
    for name, start, end in spans:
        inside = [i for i, word in enumerate(words) if word.start() < end and word.end() > start]
        what = f"{where}: the entity from {start} to {end}"
        if not inside or not 0 <= start < end <= len(text):
            raise ValueError(f"{what} is not in the text")
        if words[inside[0]].start() < start or words[inside[-1]].end() > end:
            raise ValueError(f"{what}, {quoted(text[start:end])}, starts or ends inside a word")
        if any(tags[i] != OUTSIDE for i in inside):
            raise ValueError(f"{what} overlaps another, and a word has only one tag")
        for i in inside:
            tags[i] = f"{'B' if i == inside[0] else 'I'}-{name}"
    return tags
