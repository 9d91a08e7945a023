"""The least change that makes the pins hold. Every other method extends this one."""

import math
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pintune._checks import require_among, require_positive
from pintune._inputs.inputs import Inputs
from pintune._jacobian.metric import Metric, whitened
from pintune._model.evaluator import Evaluator
from pintune._model.parameters import last_block
from pintune._pins.base import PinSet
from pintune._pins.bound import blaming
from pintune._solver.objective import LeastChange, Objective
from pintune._solver.shrink import Shrink
from pintune._solver.working import WorkingSet
from pintune._tune.distillation import Distillation
from pintune._tune.problem import Choice, Problem
from pintune._tune.variations import Variations

TOKENS = 2048  # Enough for a classifier's moments; more would cost as much as a sweep.
MILD_TOKENS = 6000  # Its ridge falls as they grow.
SAMPLES = 1024  # But at least this many sequences, as often only one token of each counts.
UNMEASURABLE = (
    "`max_perplexity_rise=` needs Completions of a causal language model, and text to measure on: "
    "the model's own, or a reference with a second half"
)

Guidance = tuple[Sequence[PinSet], Tensor]
"""Rows of a log with the answers that they should end with, and the log-odds to aim for."""


class Reference:
    """Ordinary inputs, which a change should spare."""

    def __init__(self, problem: Problem, given: Any) -> None:
        self._problem, self._given = problem, given

    def read(self) -> Any:
        """Called before the weights change, and not at all if they needn't."""
        return self._given

    @contextmanager
    def measured(self) -> Iterator[None]:
        """Around the change. Raises if that did these inputs more harm than is allowed."""
        if self._problem.options.limits.max_perplexity_rise not in (None, math.inf):
            raise ValueError(UNMEASURABLE)
        yield


@dataclass(frozen=True)
class Attempt:
    """What the solver knows before its first step."""

    problem: Problem
    working: WorkingSet
    parameters: Sequence[nn.Parameter]  # Those that its steps change.
    holds: Tensor  # Whether each of `problem.wanted` does.
    reference: Any
    variations: Sequence[Evaluator]


@dataclass(frozen=True, kw_only=True)
class Method:
    """``tune`` documents the fields."""

    metric: str = "whitened"
    reference: Any = None
    headroom: float | None = None
    variations: Variations | None = None
    guidance: Guidance | None = None
    distillation: Distillation | None = None
    shrink: bool = False
    choose: Choice = last_block
    among: Set[nn.Parameter] | None = None  # If the solver's steps are to change only these.

    mild: ClassVar[bool] = False  # Whether to whiten less, so that a change carries further.

    def __post_init__(self) -> None:
        require_among("metric", self.metric, ("whitened", "euclidean"))
        require_positive("headroom", self.headroom, zero=True)

    def distilling(self, rows: Sequence[Any]) -> "Method":
        """On these rows too."""
        assert self.distillation is not None
        more = replace(self.distillation, rows=[*self.distillation.rows, *rows])
        return replace(self, distillation=more)

    def parameters(self, model: nn.Module, trainable: set[nn.Parameter]) -> set[nn.Parameter]:
        """Those to tune, unless the user names some."""
        return self.choose(model, trainable)

    def stepped(self, problem: Problem) -> list[nn.Parameter]:
        """Of the tuned parameters, those that the solver's steps change."""
        tuned = list(problem.tuned.values())
        return [p for p in tuned if self.among is None or p in self.among] or tuned

    @contextmanager
    def begun(self, problem: Problem, holds: Tensor, reference: Any) -> Iterator["Method"]:
        """A method may change the weights in its own way first, and leave the rest to another."""
        yield self

    def ordinary(self, problem: Problem) -> Reference:
        evaluators = problem.bound.evaluators
        with blaming("reference"):
            inputs = None if self.reference is None else Inputs.of(self.reference)
            if not (inputs and evaluators.each):
                return Reference(problem, None)
            readout = evaluators.each[0].readout
            return Reference(problem, evaluators.runner.evaluator(inputs, readout))

    def whitened(self, attempt: Attempt) -> Metric:
        """What a step costs, measured on a draw of the pins and of the reference."""
        problem, reference = attempt.problem, attempt.reference
        evaluators, progress = problem.bound.evaluators, problem.bound.progress
        pins = draw(
            problem.wanted, evaluators.lengths, MILD_TOKENS if self.mild else TOKENS, SAMPLES
        )
        samples = [(evaluator, rows) for evaluator, _, rows in evaluators.split(pins)]
        if reference is not None:
            everyone = torch.arange(len(reference.inputs))
            samples.append((reference, draw(everyone, reference.lengths, 4 * TOKENS, 4 * SAMPLES)))
        progress.stage("measuring what to spare", sum(len(rows) for _, rows in samples))
        margins = not any(evaluator.readout._banded for evaluator in evaluators.each)
        return whitened(
            attempt.parameters, samples, problem.budget, progress, margins=margins, mild=self.mild
        )

    @contextmanager
    def objectives(self, attempt: Attempt, metric: Metric) -> Iterator[list[Objective]]:
        """The solver pursues these in turn. After the block, a method may measure what it did."""
        yield [LeastChange(metric), *([Shrink()] if self.shrink else [])]

    @property
    def fallback(self) -> "Method | None":
        """What to try from the first weights, if this method gets stuck."""
        return None

    def extended(self, method: type["Method"], **config: Any) -> "Method":
        """Another method, with the fields that all share taken from this one."""
        return method(**{own.name: getattr(self, own.name) for own in fields(Method)} | config)


def draw(rows: Tensor, lengths: Tensor, tokens: int, least: int = 1) -> Tensor:
    """A fixed draw of ``rows`` with up to ``tokens`` tokens, but at least ``least`` rows."""
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[: max(least, int((lengths[rows].cumsum(0) <= tokens).sum()))].sort().values
