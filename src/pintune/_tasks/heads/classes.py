"""Heads that pick one class, or several."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pintune._formats.cells import Cell, as_cell, folded, is_blank, is_missing, quoted, text_of
from pintune._formats.layouts import choices
from pintune._formats.samples import Answer, Prediction
from pintune._formats.table import ReadOptions, Table
from pintune._pins.labels import Labels
from pintune._tasks.heads.base import Head
from pintune._tasks.heads.label_names import Label

_BITS = {"0": False, "false": False, "1": True, "true": True}


@dataclass(frozen=True)
class Tags(Answer):
    """All the classes that a multi-label model must give."""

    labels: tuple[str, ...]
    categorical = True

    def __str__(self) -> str:
        return "|".join(self.labels) or "(none)"


@dataclass(frozen=True)
class Classes(Head):
    """The largest logit wins. A single logit stands for two classes, and its sign decides."""

    names: tuple[str, ...]
    single_logit: bool = False
    goal = "classify"

    def __str__(self) -> str:
        return f"{len(self.names):,} classes"

    @property
    def takes_new_labels(self) -> bool:
        return not self.single_logit

    def answers(self, table: Table, position: int, options: ReadOptions) -> list[Answer | None]:
        def answer(cell: Cell, number: int) -> Label | None:
            if is_missing(cell) and not self.labels.matches(cell):
                return None
            return self.labels.label(cell, table.where(number))

        self.labels.require_clear((cells[position], table.where(n)) for n, cells in table.rows)
        return [answer(cells[position], number) for number, cells in table.rows]

    @property
    def classes(self) -> Sequence[Answer]:
        return [Label(name, index) for index, name in enumerate(self.names)]

    def translate(self, answer: Answer) -> Answer | None:
        index = self.labels.index(answer) if isinstance(answer, Label) else None
        return None if index is None else Label(self.names[index], index)

    def pin_set(self, x: Any, answers: Sequence[Label], recorded: bool) -> Labels:
        return Labels(x, torch.tensor([answer.index for answer in answers]), recorded=recorded)

    def predict(self, outputs: Tensor, options: ReadOptions) -> list[Prediction]:
        logits = outputs.double()
        if self.single_logit:
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
        best = zip(logits.argmax(1).tolist(), logits.softmax(1).amax(1).tolist(), strict=True)
        return [Prediction(Label(self.names[i], i), self.names[i], p) for i, p in best]


@dataclass(frozen=True)
class MultiLabel(Head):
    """Every class with a positive logit. A cell lists them, or has a 0 or a 1 for each class."""

    names: tuple[str, ...]

    def answers(self, table: Table, position: int, options: ReadOptions) -> list[Answer | None]:
        lists = [(self._parts(cells[position]), table.where(n)) for n, cells in table.rows]
        cells = [own[position] for _, own in table.rows]
        if self._are_vectors(lists, cells):
            chosen = [{i for i, bit in enumerate(own) if _BITS[folded(bit)]} for own, _ in lists]
        else:
            self.labels.require_clear((part, where) for own, where in lists for part in own)
            chosen = [
                {self.labels.label(part, where).index for part in own} for own, where in lists
            ]
        return [
            None if is_blank(cell) else Tags(tuple(self.names[i] for i in sorted(own)))
            for cell, own in zip(cells, chosen, strict=True)
        ]

    def cell(self, labels: Sequence[Cell]) -> Cell:
        return as_cell([*labels])

    def _parts(self, cell: Cell) -> list[str]:
        if self.labels.matches(cell):
            return [text_of(cell)]
        inside = text_of(cell).strip(" []")
        marks = "[|;,]" if re.search(r"[^\d\s.,]", inside) else r"[\s,]"  # NumPy prints no commas.
        parts = choices(cell)
        if parts is None:
            parts = [part.strip(" \"'") for part in re.split(marks, inside)]
        # doccano puts a # between them.
        whole = (
            [own] if self.labels.matches(own) else own.split("#") for own in map(text_of, parts)
        )
        return [name for own in whole for name in own if name]

    def _are_vectors(self, lists: Sequence[tuple[list[str], str]], cells: Sequence[Cell]) -> bool:
        """Whether a column has a 0 or a 1 for each class. No list of classes repeats one."""
        filled = [
            (own, where, cell) for (own, where), cell in zip(lists, cells, strict=True) if own
        ]
        bits = [row for row in filled if all(folded(part) in _BITS for part in row[0])]
        whole = len(bits) == len(filled) and {len(own) for own, *_ in bits} == {len(self.names)}
        for own, where, cell in bits:
            if len(set(map(folded, own))) < len(own) or not all(map(str.isdecimal, own)):
                if whole:
                    return True
                if len(own) > 1:
                    raise ValueError(
                        f"{where}: {quoted(cell)} looks like a 0 or 1 for each class. Then every "
                        f"row needs {len(self.names):,} of them"
                    )
        if whole and "[" in text_of(filled[0][2]):
            raise ValueError(
                f"{filled[0][1]}: {quoted(filled[0][2])} could be indices, or a 0 or 1 for each "
                "class; write the names of the labels"
            )
        return False

    def translate(self, answer: Answer) -> Answer | None:
        if not isinstance(answer, Tags) or not all(map(self.labels.matches, answer.labels)):
            return None
        indices = sorted(self.labels.matches(name)[0] for name in answer.labels)
        return Tags(tuple(self.names[i] for i in indices))

    def pin_set(self, x: Any, answers: Sequence[Tags], recorded: bool) -> Labels:
        y = torch.zeros(len(answers), len(self.names), dtype=torch.long)
        for row, answer in enumerate(answers):
            y[row, [self.names.index(name) for name in answer.labels]] = 1
        return Labels(x, y, recorded=recorded)

    def predict(self, outputs: Tensor, options: ReadOptions) -> list[Prediction]:
        rows = (outputs > 0).tolist()
        found = [tuple(n for n, on in zip(self.names, row, strict=True) if on) for row in rows]
        least = zip(found, outputs.double().abs().amin(1).sigmoid().tolist(), strict=True)
        return [Prediction(Tags(names), "|".join(names) or "[]", p) for names, p in least]
