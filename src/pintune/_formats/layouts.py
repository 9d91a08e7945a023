"""What the files of labelling and fine-tuning tools say about a row, beside its input and answer.

The tables here are all that is known. A documented mark is honoured, and a doubtful one refused.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pintune._formats.cells import Cell, folded, is_missing, loose, quoted, text_of
from pintune._formats.conversations import COLUMNS, SYSTEM, is_masked
from pintune._formats.table import Table

_FALSE, _TRUE = {"false", "0"}, {"true", "1"}
# A column, the values with which a row is not to be learnt, and all others that it may have.
_DOCUMENTED = {
    "answer": ({"reject", "ignore"}, {"accept"}),  # Prodigy
    "kto_tag": (_FALSE, _TRUE),  # LLaMA-Factory
    "was_cancelled": (_TRUE, _FALSE),  # Label Studio
}
_KTO = {"label": (_FALSE, _TRUE)}  # TRL's, beside a written answer.
# Beside a corrected answer, a thumb may be about the answer that the model gave.
_NO = {*_FALSE, "no", "n", "-1"}
_DOWN = {*_NO, "negative", "bad", "down", "dislike", "disliked"}
_DOUBTFUL = {
    "weight sample_weight loss_weight": {"0"},
    "accepted approved desirable thumbs_up": _NO,
    "rejected is_rejected ignore ignored skip skipped exclude excluded thumbs_down": {
        *_TRUE,
        "yes",
    },
    "feedback user_feedback thumbs thumb": _DOWN,
}
# A classifier's files have these for other things, such as stars or its old answer.
_DOUBTFUL_IF_WRITTEN = {"label score rating vote reward liked good correct is_correct": _DOWN}
_REFUSALS = {"reject", "rejected", "ignore", "ignored", "skipped", "discarded", "thumbsdown", "👎"}
_REVIEWS = "answer status review_status decision verdict feedback user_feedback rating vote thumbs"
_REVIEWS += " thumb reaction"
# Where the input is in one of the first columns, the second ones hold the rest of it.
_PARTNERS = {
    "prompt instruction message query question": "input context history prefix passage",
    "prompt": "instruction choices options",
    " ".join(COLUMNS): "chat_template_kwargs documents",
    "text": "premise hypothesis",
    "sentence": "question",
    "prompt instruction message query question input": " ".join(SYSTEM),
    "input context": "instruction",
    "question": "sentence",
    **{
        one: other
        for pair in (
            *(("premise", "hypothesis"), ("claim", "evidence"), ("text_a", "text_b")),
            *((f"{name}1", f"{name}2") for name in ("sentence", "question", "text")),
        )
        for one, other in (pair, pair[::-1])
    },
}


def _among(column: str, names: str) -> bool:
    return loose(column) in map(loose, names.split())


def to_be_learnt(
    table: Table, inputs: Collection[int], answer: int, *, written: bool
) -> tuple[Table, list[str]]:
    """Without the rows whose answers the file disowns, and a note on those.

    ``inputs`` and ``answer`` are columns. The answer is ``written`` if it is a free text.
    """
    notes, marks = [], _DOCUMENTED | (_KTO if written else {})
    for at in table.heeded:
        column, cells = table.columns[at], [cells[at] for _, cells in table.rows]
        if used := at == answer or at in inputs:
            marked = [written and at == answer and is_masked(cell) for cell in cells]
        else:
            marked = _marked(column, cells, marks)
        if not used and not any(marked):
            _require_no_doubt(table, at, written=written)
        if all(marked):
            raise ValueError(
                f"{table.name}: column {quoted(column)} marks every row as not to be learnt"
            )
        if any(marked):
            rows = [row for row, out in zip(table.rows, marked, strict=True) if not out]
            notes.append(
                f"{table.name}: left out {sum(marked):,} of {len(marked):,} rows, which column "
                f"{quoted(column)} marks as not to be learnt"
            )
            table = replace(table, rows=rows)
    return table, notes


def _marked(column: str, cells: Sequence[Cell], marks: Mapping[str, Any]) -> list[bool]:
    for name, (disowned, others) in marks.items():
        if _among(column, name):
            values = ["" if is_missing(cell) else folded(cell) for cell in cells]
            if set(values) <= {"", *disowned, *others}:
                return [value in disowned for value in values]
    return [False] * len(cells)


def _require_no_doubt(table: Table, at: int, *, written: bool) -> None:
    column, doubtful = table.columns[at], _DOUBTFUL | (_DOUBTFUL_IF_WRITTEN if written else {})
    values = {value for names, own in doubtful.items() if _among(column, names) for value in own}
    reviews = _among(column, _REVIEWS + " label" * written)
    for number, cells in table.rows if values or reviews else ():
        words = map(loose, [cells[at], *re.findall(r':\s*"(.*?)"', text_of(cells[at]))])
        if folded(cells[at]) in values or (reviews and not _REFUSALS.isdisjoint(words)):
            raise ValueError(
                f"{table.where(number)}: column {quoted(column)} says {quoted(cells[at])}, which "
                "may mean that the row is not to be learnt. Delete such rows or, if their answers "
                f"are right, pass `ignore={quoted(column)}`"
            )


def require_whole_input(table: Table, inputs: Collection[int], answer: int | None) -> None:
    """Refuse a file that has a part of its input in a column that would be left out."""
    used = {*inputs, answer}
    for at in inputs:
        own = table.columns[at]
        partners = " ".join(rest for names, rest in _PARTNERS.items() if _among(own, names))
        unused = (i for i in table.heeded if i not in used and _among(table.columns[i], partners))
        for other in unused:
            for number, cells in table.rows:
                part = "" if is_missing(cells[other]) else text_of(cells[other]).strip()
                rendered = _among(own, "prompt") and part in text_of(cells[at])
                if part not in ("", "[]", "{}") and not rendered:
                    column = quoted(table.columns[other])
                    raise ValueError(
                        f"{table.where(number)}: column {column} holds a part of the input, and "
                        f"only {quoted(own)} would be read. Put both in one column as the model "
                        f"gets them when it is served, or pass `ignore={column}`. A classifier of "
                        "pairs takes it with `pair_column=`"
                    )


def choices(cell: Cell) -> list[Cell] | None:
    """The labels of doccano's ``["pos"]`` or Label Studio's ``{"choices": ["pos"]}``."""
    if not text_of(cell).lstrip().startswith(("[", "{")):
        return None
    with suppress(ValueError, RecursionError):
        found = json.loads(text_of(cell))
        found = found.get("choices") if isinstance(found, dict) else found
        if isinstance(found, list) and not any(isinstance(own, list | dict) for own in found):
            return found
    return None
