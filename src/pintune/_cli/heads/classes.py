"""Heads that pick one class, or several."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pintune._cli.formats.cells import Cell, is_blank, is_missing, text_of
from pintune._cli.formats.pins import Answer, Prediction
from pintune._cli.formats.table import Reading, Table
from pintune._cli.heads.base import Head
from pintune._cli.heads.label_names import Label
from pintune._pins.labels import Labels


@dataclass(frozen=True)
class Tags(Answer):
    """All the classes that a multi-label model must give."""

    labels: tuple[str, ...]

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

    def answers(self, table: Table, position: int, reading: Reading) -> list[Answer | None]:
        def answer(cell: Cell, number: int) -> Label | None:
            if is_missing(cell) and not self.labels.matches(cell):
                return None
            return self.labels.label(cell, table.where(number))

        return [answer(cells[position], number) for number, cells in table.rows]

    def translate(self, answer: Answer) -> Answer | None:
        index = self.labels.index(answer) if isinstance(answer, Label) else None
        return None if index is None else Label(self.names[index], index)

    def implied(self, answer: Label, probability: float) -> Prediction | None:
        if len(self.names) == 2 and probability < 0.5:
            other = int(not answer.index)
            answer, probability = Label(self.names[other], other), 1 - probability
        return super().implied(answer, probability)

    def pin_set(self, x: Any, answers: Sequence[Label], recorded: bool) -> Labels:
        return Labels(x, torch.tensor([answer.index for answer in answers]), recorded=recorded)

    def predict(self, outputs: Tensor, reading: Reading) -> list[Prediction]:
        logits = outputs.double()
        if self.single_logit:
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
        best = zip(logits.argmax(1).tolist(), logits.softmax(1).amax(1).tolist(), strict=True)
        return [Prediction(Label(self.names[i], i), self.names[i], p) for i, p in best]


@dataclass(frozen=True)
class MultiLabel(Head):
    """Every class with a positive logit. A cell lists them, as ``a|b`` or a JSON array."""

    names: tuple[str, ...]

    def answers(self, table: Table, position: int, reading: Reading) -> list[Answer | None]:
        def answer(cell: Cell, number: int) -> Tags | None:
            if is_blank(cell):
                return None
            parts = [text_of(cell)]
            if not self.labels.matches(cell):
                parts = [part.strip(" \"'") for part in re.split("[|;,]", parts[0].strip(" []"))]
            where = table.where(number)
            indices = {self.labels.label(part, where).index for part in parts if part}
            return Tags(tuple(self.names[i] for i in sorted(indices)))

        return [answer(cells[position], number) for number, cells in table.rows]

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

    def predict(self, outputs: Tensor, reading: Reading) -> list[Prediction]:
        rows = (outputs > 0).tolist()
        found = [tuple(n for n, on in zip(self.names, row, strict=True) if on) for row in rows]
        least = zip(found, outputs.double().abs().amin(1).sigmoid().tolist(), strict=True)
        return [Prediction(Tags(names), "|".join(names) or "[]", p) for names, p in least]
