"""The model's own forward path, with nothing cached."""

from collections.abc import Iterator

from torch import Tensor

from pintune._model.evaluator import Evaluator
from pintune._runtimes.base import Runtime


class Eager(Runtime):
    def slack(
        self, evaluator: Evaluator, rows: Tensor, most: int | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        return evaluator.slack(rows, cached=False, most=most)

    def noise(self, evaluator: Evaluator) -> float:
        return 0.0
