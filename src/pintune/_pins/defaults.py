"""What a call tunes, and what it takes a change to cost, unless the user says otherwise."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pintune._inputs.inputs import Inputs
from pintune._jacobian.metric import Metric, Whitener, whitened
from pintune._model.evaluator import Evaluators
from pintune._model.parameters import last_block
from pintune._progress import Progress

TOKENS = 2048  # Enough for a classifier's moments; more would cost as much as a sweep.
MILD_TOKENS = 6000  # Its ridge falls as they grow.
SAMPLES = 1024  # But at least this many sequences, as often only one token of each counts.


@dataclass(frozen=True)
class Start:
    """What became of weights that were changed before the solver's first step."""

    remark: str
    # How many variations of the fixes are tried on the model as it is, and how many are right.
    survival: Callable[[], tuple[int, int]]


class Defaults:
    """These suit any model. A kind of pin may bring a subclass."""

    starts = False  # `reach` goes to `start`, and the solver makes the least change from there.

    def parameters(self, model: nn.Module, trainable: set[nn.Parameter]) -> set[nn.Parameter]:
        return last_block(model, trainable)

    def reference(self, evaluators: Evaluators, given: Any) -> Any:
        """The user's ``reference``, checked and in the form that ``metric`` takes."""
        inputs = Inputs.of(given)
        return (
            evaluators.runner.evaluator(inputs, evaluators.each[0].readout)
            if inputs and evaluators.each
            else None
        )

    def stepped(self, model: nn.Module, tuned: list[Any], mild: bool) -> list[nn.Parameter]:
        """Those that the solver's steps change. Any others are for ``start``."""
        return tuned

    def usual_reference(
        self, evaluators: Evaluators, progress: Progress, mild: bool, measured: bool
    ) -> Any:
        """In place of a ``reference`` that the user didn't give. Part may be ``measured`` on."""
        return None

    def cautions(self, reference: Any) -> list[str]:
        """What the usual reference lacks."""
        return []

    def perplexity(self, evaluators: Evaluators, reference: Any) -> float | None:
        return None

    def start(
        self,
        metric: Mapping[Tensor, Whitener],
        evaluators: Evaluators,
        pins: Tensor,
        holds: Tensor,
        reference: Any,
        progress: Progress,
        reach: float,
    ) -> Start | None:
        """Change the tuned parameters in a way that is known to carry this kind of fix over."""
        return None

    def metric(
        self,
        parameters: Sequence[Tensor],
        evaluators: Evaluators,
        pins: Tensor,
        holds: Tensor,
        reference: Any,
        progress: Progress,
        mild: bool = False,
    ) -> Metric:
        """The whitened metric. ``holds`` says which of ``pins`` hold now."""
        pins = draw(pins, evaluators.lengths, MILD_TOKENS if mild else TOKENS, SAMPLES)
        samples = [(evaluator, rows) for evaluator, _, rows in evaluators.split(pins)]
        if reference is not None:
            everyone = torch.arange(len(reference.inputs))
            samples.append((reference, draw(everyone, reference.lengths, 4 * TOKENS, 4 * SAMPLES)))
        progress.stage("measuring what to spare", sum(len(rows) for _, rows in samples))
        margins = not any(evaluator.readout._banded for evaluator in evaluators.each)
        return whitened(
            parameters, samples, evaluators.runner.budget, progress, margins=margins, mild=mild
        )


class WithoutReference(Defaults):
    """For a kind whose inputs no user writes as tensors."""

    def reference(self, evaluators: Evaluators, given: Any) -> Any:
        raise ValueError("this kind of pin takes none; record pins on those inputs instead")


def draw(rows: Tensor, lengths: Tensor, tokens: int, least: int = 1) -> Tensor:
    """A fixed draw of ``rows`` with up to ``tokens`` tokens, but at least ``least`` rows."""
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[: max(least, int((lengths[rows].cumsum(0) <= tokens).sum()))].sort().values
