"""What every runtime provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn

from pintune._model.evaluator import Evaluator
from pintune._runtimes.proof import Proof

FORWARD = "the model's forward pass in eval mode, with each input alone"


class Runtime(ABC):
    """A way to run a model. The solver works on a faster one, and a runtime has the last word."""

    name = "torch"
    batches = True  # It runs several samples at once, so that one alone may come out otherwise.
    half = False  # It computes in half precision, whatever the model's dtype.
    leeway = 0.0  # How far its own margins may move from one run to the next.
    advice = (
        "which is too coarse for them. Tune more parameters, ask for less confidence or a wider "
        "tolerance, or serve with more bits."
    )

    def prepare(self, model: nn.Module) -> None:
        """Called before ``slack`` whenever the weights have changed, to export or convert them."""
        return

    def baseline(self) -> "Runtime":
        """What serves before any weight is tuned."""
        return self

    @abstractmethod
    def slack(
        self, evaluator: Evaluator, rows: Tensor, most: int | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Positions in ``rows`` and the slack of those pins, run up to ``most`` at a time."""

    def calls(self, evaluator: Evaluator) -> list[str]:
        """In words, the calls that a verdict on these pins is for."""
        return [FORWARD]

    def proofs(self, evaluator: Evaluator) -> Mapping[int, Proof]:
        """By row, what the last ``slack`` rests on, where that is more than one run."""
        return {}

    def twin(self, evaluator: Evaluator) -> Evaluator | None:
        """Its rows on this runtime's frozen layers and the real tuned ones, if that can be had."""
        return None

    def jittering(self) -> AbstractContextManager[None]:
        """In the block, its twin rounds activations about as it does itself."""
        return nullcontext()

    def noise(self, evaluator: Evaluator) -> float:
        """How far that slack may lie from a plain forward pass's. Zero if it is that pass."""
        return math.inf
