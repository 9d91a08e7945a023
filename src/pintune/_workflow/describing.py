"""Say in a line what a file was taken for, so that a misreading shows before the work starts."""

from collections import Counter
from collections.abc import Sequence

from pintune._formats.cells import counted, listed, printable, quoted, text_of
from pintune._formats.samples import Answer
from pintune._formats.table import Table
from pintune._tasks.base import Task

_SHOWN = 8


def how_read(task: Task, table: Table, label: int | None, answers: Sequence[Answer | None]) -> str:
    parts = [f"read {table.name}: {counted(len(table.rows), 'row')}"]
    required, optional = task.columns()
    inputs = [at for at in map(table.find, [*required, *optional]) if at is not None]
    parts.append(f"inputs from {listed([table.columns[at] for at in inputs], _SHOWN)}")
    used = {label, *inputs}
    if label is not None and any(answers):
        parts.append(_answers(task, table, label, answers))
    if unused := [name for at, name in enumerate(table.columns) if name and at not in used]:
        parts.append(f"left out {listed(unused)}")
    return "; ".join(parts)


def _answers(task: Task, table: Table, label: int, answers: Sequence[Answer | None]) -> str:
    cells = (text_of(cells[label]).strip() for _, cells in table.rows)
    pairs = Counter((c, str(a)) for c, a in zip(cells, answers, strict=True) if a is not None)
    shown = [
        f"{'' if cell == name else quoted(cell) + ' as '}{printable(name, 40)} ({count:,})"
        for (cell, name), count in pairs.most_common(_SHOWN)
    ]
    shown += [f"{len(pairs) - _SHOWN:,} more"] if len(pairs) > _SHOWN else []
    classes = task.probabilistic and all(answer.exact for answer in answers if answer)
    labels = f": {', '.join(shown)}" if classes else ""
    return f"answers from {quoted(table.columns[label])}{labels}"
