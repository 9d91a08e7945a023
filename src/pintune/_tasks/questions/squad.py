"""SQuAD's JSON: articles, their paragraphs, and the questions on each."""

import json
from contextlib import suppress
from pathlib import Path

from pintune._formats.cells import as_cell
from pintune._formats.files import read_text
from pintune._formats.table import ReadOptions, Row, Table

COLUMNS = ("id", "question", "context", "answers")


def read_squad(name: str, options: ReadOptions) -> Table | None:
    """``None`` for another kind of JSON. Rows count the questions."""
    document = None
    with suppress(json.JSONDecodeError, RecursionError):
        document = json.loads(read_text(Path(name), options))
    if not (isinstance(document, dict) and "data" in document):
        return None
    rows: list[Row] = []
    try:
        for paragraph in (own for article in document["data"] for own in article["paragraphs"]):
            for own in paragraph["qas"]:
                answers = [] if own.get("is_impossible") else own.get("answers")
                cells = own.get("id"), own["question"], paragraph["context"], answers
                rows.append((len(rows) + 1, [*map(as_cell, cells)]))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{name}, question {len(rows) + 1}: this is not SQuAD's JSON ({error!r})"
        ) from None
    if not rows:
        raise ValueError(f"{name} has no rows")
    return Table(name, COLUMNS, rows, Path(name).parent)
