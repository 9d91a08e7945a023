"""What a model's outputs mean: one class, several, or a number."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, cast

import torch
from torch import nn

from pintune._cli.formats.cells import Cell, is_blank, is_missing, text_of
from pintune._cli.formats.numbers import Numbers
from pintune._cli.formats.pins import Answer, Label, Prediction, Tags, Value
from pintune._cli.formats.table import Table
from pintune._cli.integrations.label_names import LabelNames
from pintune._cli.integrations.options import Options
from pintune._model.answers import answers as raw_outputs
from pintune._pins.base import PinSet
from pintune._pins.labels import Labels
from pintune._pins.outputs import Outputs


class Task(Protocol):
    @property
    def unit(self) -> str:
        """What a pin's margin is measured in."""

    @property
    def scale(self) -> float:
        """One unit of the model's output, in ``unit``."""

    def read(self, table: Table, position: int, options: Options) -> list[Answer | None]:
        """The answers in a column; ``None`` where a row gives none."""

    def translate(self, answer: Answer) -> Answer | None:
        """Another model's answer in this one's terms; ``None`` if this one cannot give it."""

    def pin_set(self, x: Any, answers: Sequence[Answer], recorded: bool) -> PinSet:
        """The library's set of pins. The answers are this model's, and share any tolerance."""

    def predict(self, module: nn.Module, x: Any, options: Options) -> list[Prediction]:
        """What ``module`` answers for each sample of ``x``."""


@dataclass(frozen=True)
class _Named:
    names: tuple[str, ...]
    unit = "logits"
    scale = 1.0

    @cached_property
    def labels(self) -> LabelNames:
        return LabelNames(self.names)


@dataclass(frozen=True)
class Classes(_Named):
    """The largest logit wins. A single logit stands for two classes, and its sign decides."""

    single_logit: bool = False

    def read(self, table: Table, position: int, options: Options) -> list[Answer | None]:
        def answer(cell: Cell, number: int) -> Label | None:
            if is_missing(cell) and not self.labels.matches(cell):
                return None
            return self.labels.label(cell, table.where(number))

        return [answer(cells[position], number) for number, cells in table.rows]

    def translate(self, answer: Answer) -> Answer | None:
        index = self.labels.index(answer) if isinstance(answer, Label) else None
        return None if index is None else Label(self.names[index], index)

    def pin_set(self, x: Any, answers: Sequence[Answer], recorded: bool) -> PinSet:
        y = torch.tensor([cast(Label, answer).index for answer in answers])
        return Labels(x, y, recorded=recorded)

    def predict(self, module: nn.Module, x: Any, options: Options) -> list[Prediction]:
        logits = raw_outputs(module, x).double()
        if self.single_logit:
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
        best = zip(logits.argmax(1).tolist(), logits.softmax(1).amax(1).tolist(), strict=True)
        return [Prediction(Label(self.names[i], i), self.names[i], p) for i, p in best]


@dataclass(frozen=True)
class MultiLabel(_Named):
    """Every class with a positive logit. A cell lists them, as ``a|b`` or a JSON array."""

    def read(self, table: Table, position: int, options: Options) -> list[Answer | None]:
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

    def pin_set(self, x: Any, answers: Sequence[Answer], recorded: bool) -> PinSet:
        y = torch.zeros(len(answers), len(self.names), dtype=torch.long)
        for row, answer in enumerate(answers):
            y[row, [self.names.index(name) for name in cast(Tags, answer).labels]] = 1
        return Labels(x, y, recorded=recorded)

    def predict(self, module: nn.Module, x: Any, options: Options) -> list[Prediction]:
        rows = (raw_outputs(module, x) > 0).tolist()
        found = [tuple(n for n, on in zip(self.names, row, strict=True) if on) for row in rows]
        return [Prediction(Tags(names), "|".join(names) or "[]") for names in found]


@dataclass(frozen=True)
class Regression:
    """The answer is ``mean + scale * output``, and is right within ``tolerance``."""

    mean: float = 0.0
    scale: float = 1.0
    tolerance: float = 0.1
    unit = "units of the target"

    def read(self, table: Table, position: int, options: Options) -> list[Answer | None]:
        values = Numbers(table).column(position)
        return [
            None if v is None else Value(v, options.tolerance or self.tolerance) for v in values
        ]

    def translate(self, answer: Answer) -> Answer | None:
        return answer if isinstance(answer, Value) else None

    def pin_set(self, x: Any, answers: Sequence[Answer], recorded: bool) -> PinSet:
        values = cast(Sequence[Value], answers)
        y = torch.tensor([[(answer.value - self.mean) / self.scale] for answer in values])
        return Outputs(x, y, atol=values[0].tolerance / self.scale, recorded=recorded)

    def predict(self, module: nn.Module, x: Any, options: Options) -> list[Prediction]:
        values = (self.mean + self.scale * raw_outputs(module, x).double()[:, 0]).tolist()
        # Five digits of the spread: the rest is rounding noise, and varies with the batch.
        digits = 5 - int(f"{self.scale:e}".partition("e")[2])
        tolerance = options.tolerance or self.tolerance
        return [Prediction(Value(v, tolerance), text_of(round(v, digits))) for v in values]
