"""Before a retrained model is repaired: move its logits part of the way to those of the old one.

Retraining changes far more answers than the pins show, and most of those changes are chance. A mix
of the two models' logits is about as accurate as the new ones, and differs much less from the old.
Matching all logits, and not only the winner's, carries that to inputs that aren't pinned (Yan et
al., arXiv 2011.09161).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from pintune._checks import require_between
from pintune._inputs.inputs import Inputs
from pintune._model.answers import answers
from pintune._model.budget import Budget
from pintune._model.calling import Caller, Forward
from pintune._model.descent import add_gradients, scaled_adam
from pintune._model.evaluator import Evaluators, Runner
from pintune._model.rows import class_logits
from pintune._model.state import borrowed, read, write
from pintune._pins.base import PinSet
from pintune._progress import Progress

MOST_ROWS, STEPS, BATCH = 3000, 200, 64
RATE = 0.007  # Adam's, in units of a parameter's mean size.
USUAL_SHARE = 0.5
UNSUITABLE = "`distil_from=` is for classifiers that give each input one class"

Lesson = tuple[Inputs, Tensor]
"""Inputs, with the old model's logits in the new one's order. A class that it lacks has NaN."""


@dataclass(frozen=True)
class Distillation:
    """``ask`` makes lessons of ``rows``."""

    ask: Callable[[Sequence[Any]], list[Lesson]]
    rows: Sequence[Any]
    share: float

    def __post_init__(self) -> None:
        require_between("distil_share", self.share, 0, 1)

    @cached_property
    def lessons(self) -> list[Lesson]:
        return self.ask(self.rows)

    def teach(self, runner: Runner, parameters: Sequence[Tensor], progress: Progress) -> None:
        evaluators = Evaluators(runner, [runner.evaluator(x) for x, _ in self.lessons])
        evaluators.add_caches()
        evaluators.hasten()
        old = torch.cat([logits for _, logits in self.lessons])
        now = _swept(evaluators, progress)
        if now.shape != old.shape:
            raise ValueError(
                f"the model has {now.shape[1]} classes, and `distil_from=` has {old.shape[1]}"
            )
        known, start = old[0].isfinite(), read(parameters)
        goal = now.lerp(old, self.share)
        _descend(evaluators, parameters, goal, known, progress)
        before, after = (_loss(own, goal, known) for own in (now, _swept(evaluators, progress)))
        if not after < before:
            write(parameters, start)


def logits_of(model: nn.Module, x: Inputs, forward: Forward | None = None) -> Tensor:
    with borrowed(model):
        traits = Runner(Caller(model, forward), Budget()).evaluator(x).traits
    return class_logits(answers(model, x, forward), probabilities=traits.probabilities)


def lessons_of(model: nn.Module, forward: Forward | None, sets: Sequence[PinSet]) -> list[Lesson]:
    """From a model that takes the same inputs, and has the same classes."""
    return [(own._inputs, logits_of(model, own._inputs, forward)) for own in sets]


def _swept(evaluators: Evaluators, progress: Progress) -> Tensor:
    progress.stage("reading the rows to distil on", sum(len(e.inputs) for e in evaluators.each))
    found = []
    for evaluator in evaluators.each:
        positions, parts = [], []
        for at, outputs in evaluator.sweep(torch.arange(len(evaluator.inputs))):
            positions.append(at)
            parts.append(class_logits(outputs, probabilities=evaluator.traits.probabilities))
            progress.advance(len(at))
        found.append(torch.cat(parts)[torch.cat(positions).argsort()])
    return torch.cat(found)


def _loss(logits: Tensor, goal: Tensor, known: Tensor) -> Tensor:
    """A shift of all logits changes nothing, and so costs nothing."""
    return (logits - goal)[:, known].var(1).sum()


def _descend(
    evaluators: Evaluators,
    parameters: Sequence[Tensor],
    goal: Tensor,
    known: Tensor,
    progress: Progress,
) -> None:
    point, generator = read(parameters), torch.Generator().manual_seed(0)
    optimizer = scaled_adam(point, RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    passes = range(math.ceil(STEPS * BATCH / len(goal)))
    orders = (torch.randperm(len(goal), generator=generator) for _ in passes)

    def gradients(drawn: Tensor) -> None:
        totals = [torch.zeros_like(own) for own in point]
        for evaluator, positions, rows in evaluators.split(drawn):
            for at in evaluator.batches(rows, max(1, evaluator.tokens // 2)):
                with torch.enable_grad():
                    outputs = evaluator.run(rows[at]).cpu()
                    logits = class_logits(outputs, probabilities=evaluator.traits.probabilities)
                    loss = _loss(logits, goal[drawn[positions[at]]], known)
                if loss.requires_grad:
                    add_gradients(totals, loss, parameters)
        for own, total in zip(point, totals, strict=True):
            own.grad = total

    for step, drawn in enumerate(torch.cat([*orders]).split(BATCH)[:STEPS]):
        progress.stage("distilling", STEPS, step)
        evaluators.runner.budget.fitting(partial(gradients, drawn.unique()))
        optimizer.step()
        schedule.step()
        write(parameters, point)
