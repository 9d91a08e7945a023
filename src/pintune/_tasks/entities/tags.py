"""Entities as other tools write them: by characters, a word a row, or in another scheme of tags."""

import json
import re
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from pintune._formats.cells import Cell, as_cell, is_blank, quoted, text_of
from pintune._formats.table import Row, Table

TOKENS, TAGS, RAW = "tokens", "tags", "raw_text"
OUTSIDE = "O"
SENTENCES = ("sentence_id", "sent_id", "sid", "sentence #", "sentence_idx", "sentence_no")
DOCUMENTS = ("doc_id", "document_id")
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")  # Chinese and Japanese.

Tags = Sequence[str | None]
Entity = tuple[str, int, int]


class _Span(NamedTuple):
    start: int
    end: int
    name: str | None  # A rejected span says nothing of its words.
    text: str | None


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


def from_word_rows(table: Table, words: int, tags: int | None, *, verbatim: bool) -> Table:
    """A row for each sentence, if the table has one for each word."""
    cells = [own[words] for _, own in table.rows]
    if any(text_of(cell).split()[1:] or _is_list(cell) for cell in cells):
        return table
    if (column := table.find(SENTENCES)) is not None:
        document = table.find(DOCUMENTS)
        marks = ([own[at] for _, own in table.rows] for at in (column, document) if at is not None)
        keys: list[Any] = [*zip(*map(_filled_down, marks), strict=True)]
    else:
        # A list of names is no sentence.
        said = [] if tags is None else [text_of(own[tags]).strip() for _, own in table.rows]
        if verbatim or len(said) < 3 or all(prefix_of(tag) in ("B", "U", "S") for tag in said):
            return table
        keys = [number - i for i, (number, _) in enumerate(table.rows)]  # An empty row ends one.
        if keys[0] == keys[-1]:
            raise ValueError(
                f"{table.name} has one word in each row. Number the sentences in a column "
                f"{SENTENCES[0]} or, if each word is a text of its own, pass `verbatim=True`"
            )
    rows: list[Row] = []
    for _, group in groupby(zip(keys, table.rows, strict=True), lambda pair: pair[0]):
        own = [row for _, row in group]
        lists = {words: [table.text(row, words).strip() for row in own]}
        lists |= {} if tags is None else {tags: [text_of(row[1][tags]) for row in own]}
        rows.append((own[0][0], [as_cell(lists.get(i, cell)) for i, cell in enumerate(own[0][1])]))
    return replace(table, rows=rows, original=table)


def from_spans(table: Table, text: int, tags: int | None, *, answers: bool) -> Table:
    """With words and IOB2 tags, if the entities are spans of characters in a text."""
    cells = [None if tags is None else own[tags] for _, own in table.rows]
    given = [_spans(cell) for cell in cells if not is_blank(cell)]
    objects = any(
        re.match(r"\s*\[\s*\{", text_of(own[text])) for _, own in table.rows
    )  # Prodigy's.
    if None in given or not (given or objects):
        return table
    raw = table.find(("text",)) if _is_list(table.rows[0][1][text]) else text
    if raw is None:
        raise ValueError(f'{table.name}: entities by their characters need a column "text"')
    rows: list[Row] = []
    reviewed = table.find(("answer",))  # Prodigy writes no spans for a text that has none.
    for row, cell in zip(table.rows, cells, strict=True):
        whole, accepted = (
            table.text(row, raw),
            reviewed is not None and row[1][reviewed] == "accept",
        )
        spans, places = _spans(cell or "[]" * accepted), _words(whole)
        found = _tagged(whole, places, spans, table.where(row[0])) if answers else None
        new = {text: as_cell([whole[a:b] for a, b in places]), tags: as_cell(found)}
        rows.append((row[0], [*(new.get(at, own) for at, own in enumerate(row[1])), whole]))
    return replace(table.ignoring([RAW]), columns=[*table.columns, RAW], rows=rows, original=table)


def _filled_down(cells: Sequence[Any]) -> list[Cell]:
    return [*accumulate(cells, lambda above, cell: above if is_blank(cell) else cell)]


def _is_list(cell: Cell) -> bool:
    return bool(re.match(r'\s*\[\s*["{]', text_of(cell)))


def _words(text: str) -> list[tuple[int, int]]:
    """Each mark of punctuation is a word, and so is each character of a script without spaces."""

    def kind(c: str) -> str:
        alone = unicodedata.category(c)[0] in "PS" or _UNSPACED.match(c)
        return " " if c.isspace() else "." if alone else "w"

    return [found.span() for found in re.finditer(r"w+|\.", "".join(map(kind, text)))]


def _spans(cell: Cell) -> list[_Span] | None:
    """doccano's and spaCy's ``[start, end, type]``, or the objects of Prodigy and Label Studio."""

    def span(own: Any) -> _Span:
        about = own if isinstance(own, dict) else {}
        if about:
            start, end = (about.get(key, about.get(f"{key}_offset")) for key in ("start", "end"))
            own = [start, end, *about.get("labels", [about.get("label")])]
        match own:
            case [int(start), int(end), str(name)]:
                disowned = about.get("answer") in ("reject", "ignore")
                return _Span(start, end, None if disowned else name, about.get("text"))
        raise ValueError

    with suppress(ValueError, TypeError, RecursionError):
        found: Any = json.loads(text_of(cell))
        found = found.get("entities") if isinstance(found, dict) else found
        return [*map(span, found)]
    return None


def _tagged(
    text: str, words: Sequence[tuple[int, int]], spans: Sequence[_Span] | None, where: str
) -> list[str | None] | None:
    if spans is None:
        return None
    tags: list[str | None] = [OUTSIDE] * len(words)
    for start, end, name, written in sorted(spans, key=lambda own: own.name is not None):
        inside = [i for i, (a, b) in enumerate(words) if a < end and b > start]
        what = f"{where}: the entity from {start} to {end}"
        if not inside or not 0 <= start < end <= len(text):
            raise ValueError(f"{what} is not in the text")
        if written and str(written).strip() != text[start:end].strip():
            raise ValueError(f"{what} is {quoted(text[start:end])}, and not {quoted(written)}")
        if words[inside[0]][0] < start or words[inside[-1]][1] > end:
            raise ValueError(f"{what}, {quoted(text[start:end])}, starts or ends inside a word")
        if any(tags[i] not in (OUTSIDE, None) for i in inside):
            raise ValueError(f"{what} overlaps another, and a word has only one tag")
        for i in inside:
            tags[i] = name and f"{'B' if i == inside[0] else 'I'}-{name}"
    return tags


def entity_f1(wanted: Sequence[Tags], said: Sequence[Tags]) -> float:
    """Words of which ``wanted`` says nothing don't count."""
    right = total = 0
    for own, tags in zip(wanted, said, strict=True):
        found = entities([tag if stated else None for stated, tag in zip(own, tags, strict=True)])
        right += len(set(found) & set(entities(own)))
        total += len(found) + len(entities(own))
    return 200 * right / total if total else 100.0
