"""A column of other ways to ask a row's question. Each becomes a row of its own."""

from collections.abc import Callable
from dataclasses import replace

from pintune._formats import conversations
from pintune._formats.cells import as_cell, is_blank, quoted, text_of
from pintune._formats.records import structured
from pintune._formats.table import Row, Table

WORDINGS, SUBJECT = "wordings", "subject"


def with_wordings(table: Table, prompt: int, is_chat: Callable[[Row], bool]) -> Table:
    """In a conversation, a wording takes the place of the user's last turn."""
    if (column := table.find((WORDINGS,))) is None:
        return table
    rows, subject = [], table.find((SUBJECT,))
    for number, cells in table.rows:
        rows.append((number, cells))
        where, cell = table.where(number), cells[column]
        wordings = [] if is_blank(cell) else structured(cell, where, WORDINGS)
        if not (isinstance(wordings, list) and all(isinstance(w, str) for w in wordings)):
            raise ValueError(f"{where}: {WORDINGS} must be a list of texts, not {quoted(cell)}")
        for wording in filter(str.strip, wordings):
            own = [*cells]
            own[prompt] = wording
            if is_chat((number, cells)):
                own[prompt] = as_cell(conversations.asking(cells[prompt], wording, where))
            if subject is not None and text_of(cells[subject]).strip() not in wording:
                own[subject] = ""
            rows.append((number, own))
    return replace(table, rows=rows)
