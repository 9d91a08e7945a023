"""A head that gives a number."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from pintune._formats.cells import text_of
from pintune._formats.numbers import Numbers
from pintune._formats.samples import Answer, Prediction
from pintune._formats.table import ReadOptions, Table
from pintune._pins.outputs import Outputs
from pintune._tasks.heads.base import Head


@dataclass(frozen=True)
class Value(Answer):
    value: float
    tolerance: float
    exact, numeric = False, True

    @property
    def group(self) -> float:
        return self.tolerance

    def error(self, prediction: Prediction) -> float:
        return abs(cast(Value, prediction.answer).value - self.value)

    def is_met_by(self, prediction: Prediction) -> bool:
        return self.error(prediction) <= self.tolerance

    def __str__(self) -> str:
        return f"{self.value:.7g} ± {self.tolerance:g}"


@dataclass(frozen=True)
class Regression(Head):
    """The answer is ``mean + scale * output``, and is right within ``tolerance``."""

    mean: float = 0.0
    scale: float = 1.0
    tolerance: float = 0.1
    unit = "units of the target"
    goal = "regress"

    def __str__(self) -> str:
        return f"a number, right within {self.tolerance:g}"

    @property
    def safe_margin(self) -> float:
        return min(super().safe_margin, self.tolerance / 10)

    def score(self, answers: Sequence[Any], said: Sequence[Prediction]) -> dict[str, float]:
        error = sum(map(Value.error, answers, said)) / len(said)
        return super().score(answers, said) | {"mean_error": error}

    def answers(self, table: Table, position: int, options: ReadOptions) -> list[Value | None]:
        values, tolerance = Numbers(table).column(position), options.tolerance or self.tolerance
        return [None if value is None else Value(value, tolerance) for value in values]

    def translate(self, answer: Answer) -> Answer | None:
        return answer if isinstance(answer, Value) else None

    def pin_set(self, x: Any, answers: Sequence[Value], recorded: bool) -> Outputs:
        y = torch.tensor([[(answer.value - self.mean) / self.scale] for answer in answers])
        return Outputs(x, y, atol=answers[0].tolerance / self.scale, recorded=recorded)

    def predict(self, outputs: Tensor, options: ReadOptions) -> list[Prediction]:
        values = (self.mean + self.scale * outputs.double()[:, 0]).tolist()
        # Five digits of the spread: the rest is rounding noise, and varies with the batch.
        digits = 5 - int(f"{self.scale:e}".partition("e")[2])
        tolerance = options.tolerance or self.tolerance
        return [Prediction(Value(v, tolerance), text_of(round(v, digits))) for v in values]
