"""What the tasks that classify texts, images and table rows need of a head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from pintune._formats.cells import Cell, as_cell
from pintune._formats.samples import Answer, Prediction
from pintune._formats.table import ReadOptions, Table
from pintune._pins.base import PinSet
from pintune._tasks.heads.label_names import LabelNames

# In units of the model's output. A row right by less might be wrong on another machine.
_SAFE_MARGIN = 1e-3


class Head(ABC):
    """Its members mean what those of a ``Task`` do."""

    names: tuple[str, ...] = ()
    unit = "logits"
    scale = 1.0

    @cached_property
    def labels(self) -> LabelNames:
        return LabelNames(self.names)

    @property
    def takes_new_labels(self) -> bool:
        return False

    @property
    def safe_margin(self) -> float:
        return _SAFE_MARGIN * self.scale

    def score(self, answers: Sequence[Any], said: Sequence[Prediction]) -> dict[str, float]:
        right = sum(answer.is_met_by(p) for answer, p in zip(answers, said, strict=True))
        return {"rows": len(said), "after": right / len(said)}

    def cell(self, labels: Sequence[Cell]) -> Cell:
        """A list of labels, as ``answers`` reads it."""
        return as_cell([*labels]) if labels[1:] else next(iter(labels), None)

    @abstractmethod
    def answers(
        self, table: Table, position: int, options: ReadOptions
    ) -> Sequence[Answer | None]: ...

    @property
    def classes(self) -> Sequence[Answer]:
        return ()

    @abstractmethod
    def translate(self, answer: Answer) -> Answer | None: ...

    @abstractmethod
    def pin_set(self, x: Any, answers: Sequence[Any], recorded: bool) -> PinSet: ...

    @abstractmethod
    def predict(self, outputs: Tensor, options: ReadOptions) -> list[Prediction]: ...
