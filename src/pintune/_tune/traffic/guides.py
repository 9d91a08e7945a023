"""Rows of a log as goals for a classifier: each should end on the side that the teacher gives it.

Holding them all to today's answers would freeze the log's mistakes, and cancel what a fix carries
over. So a row is held only if the teacher is sure enough of its old answer, and the reach says how
sure that is.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pintune._inputs.inputs import Inputs
from pintune._model.budget import Budget
from pintune._model.calling import Caller
from pintune._model.evaluator import Evaluator, Runner
from pintune._model.precision import solvers_view
from pintune._model.rows import class_logits
from pintune._model.state import borrowed
from pintune._pins.base import PinSet
from pintune._pins.confidence import class_odds
from pintune._pins.labels import Labels
from pintune._progress import Progress
from pintune._tune.distillation import logits_of
from pintune._tune.methods.base import Guidance, draw
from pintune._tune.methods.choice import USUAL_REACH
from pintune._tune.traffic.log import Log
from pintune._tune.traffic.teacher import TRUST, second_opinion

# In logits. A row is left alone if the teacher's odds are within DOUBT of even. One that is to
# change aims for the teacher's odds, up to HIGHEST.
DOUBT, HIGHEST = 1.0, 1.5
# Each unit of reach below the usual one favours the old answer by CAUTION, and each above it the
# new one by DARING. PILED favours a baseline's answer, since each round adds to the harm.
CAUTION, DARING, PILED = 8.0, 2.0, 2.0
# Nor is a row held if the teacher leaves it less than this share of its lead: it is like the fixes.
UNSHAKEN = 0.6
MOST_LABELLED = 300, 200, 600  # Reviewed, new and kept pins that the teacher sees.


def can_guide(sets: Sequence[PinSet]) -> bool:
    """Only where each input has one class. For other answers no gain has been measured."""
    return all(type(pins) is Labels and pins.y.shape[1:].numel() == 1 for pins in sets)


@dataclass(frozen=True)
class Guides:
    inputs: Sequence[Inputs]
    now: Tensor  # Log-probabilities, `(rows, classes)`, through all the inputs.
    first: Tensor  # The baseline's, if there is one.
    advised: Tensor  # The teacher's.
    piled: float

    @classmethod
    def of(
        cls,
        log: Log,
        rows: Sequence[PinSet],
        labelled: Sequence[Sequence[PinSet]],
        tuned: Iterable[nn.Parameter],
    ) -> "Guides":
        """``rows`` are the log's guides, and ``labelled`` the reviewed, new and kept pins.

        With a baseline, the teacher starts from that model's answers.
        """
        model, options = log.model, log.options
        parts = [*map(some_of, labelled, MOST_LABELLED)]
        sets = [own for part in parts for own in part]
        inputs, y = [own._inputs for own in (*sets, *rows)], [own.y.flatten() for own in sets]
        runner, tuned = Runner(Caller(model, options.forward), Budget(options.memory)), [*tuned]
        with borrowed(model, tuned), solvers_view(model), Progress(options.progress) as bar:
            bar.stage("reading the traffic", sum(map(len, inputs)))
            evaluators = [*map(runner.evaluator, inputs)]
            read = [runner.budget.fitting(partial(_read, own, bar)) for own in evaluators]
        features, outputs = map(torch.cat, zip(*read, strict=True))
        now = old = class_logits(outputs, probabilities=evaluators[0].traits.probabilities)
        if log.baseline:
            with log.baseline() as first:
                old = torch.cat([logits_of(first, own, options.forward) for own in inputs])
        labels, count = torch.cat(y), sum(map(len, y))
        if old.shape != now.shape or int(labels.max()) >= now.shape[1]:
            raise ValueError(f"the model has {now.shape[1]} classes, and the pins or baseline more")
        advised = second_opinion(features, old, labels, sum(map(len, parts[0])))
        return cls(
            inputs[len(sets) :], now[count:], old[count:], advised, PILED * bool(log.baseline)
        )

    def goals(self, reach: float | None) -> Guidance:
        """At a reach of 0, every row is held at today's answer."""
        below = USUAL_REACH - (USUAL_REACH if reach is None else reach)
        favour = math.inf if reach == 0 else below * (CAUTION if below > 0 else DARING)
        old, first = self.now.argmax(1, keepdim=True), self.first.argmax(1, keepdim=True)
        same = (old == first)[:, 0]
        advised = self.advised.scatter_add(1, first, self.piled * (old != first).double())
        rival = advised.scatter(1, old, -math.inf).argmax(1, keepdim=True)
        lead = (advised.gather(1, old) - advised.gather(1, rival))[:, 0] + favour
        was = class_odds(self.first, old).where(same, class_odds(self.now, old))
        held = lead + self.piled * same > (UNSHAKEN * TRUST * was).clamp(min=DOUBT)
        pushed = (lead < -DOUBT) & ~held
        # Held only just on its side, a row would let the unseen ones around it cross.
        odds = was.where(held, class_odds(advised, rival).clamp(0, HIGHEST))
        y, chosen = old[:, 0].where(held, rival[:, 0]), held | pushed
        sizes = [*map(len, self.inputs)]
        parts = zip(self.inputs, y.split(sizes), chosen.split(sizes), strict=True)
        sets = [Labels(x, own)[rows] for x, own, rows in parts if rows.any()]
        return sets, odds[chosen]


def some_of(sets: Sequence[PinSet], most: int) -> list[PinSet]:
    """A fixed draw of about so many pins."""
    share = most / max(1, sum(map(len, sets)))
    return [
        own[draw(torch.arange(len(own)), torch.ones(len(own)), math.ceil(share * len(own)))]
        for own in sets
        if len(own)
    ]


def _read(evaluator: Evaluator, progress: Progress) -> tuple[Tensor, Tensor]:
    """The rows' features, and their outputs.

    Features are the inputs of the last tuned layer but one. In a transformer that is the stream
    before the feed-forward layer, on which the teacher did better than on any later layer.
    """
    rows, found = torch.arange(len(evaluator.inputs)), []
    owned = (
        (own, vars(own)["_parameters"].get("weight")) for own in evaluator.call.model.modules()
    )
    layers = [own for own, w in owned if w is not None and w.requires_grad and w.ndim > 1]
    calls: list[tuple[Tensor, Tensor, bool]] = []

    def see(layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if args and args[0].is_floating_point() and len(args[0]) == len(at):
            calls[:] = [*calls[-1:], (args[0].detach(), output, hasattr(layer, "kernel_size"))]

    for at in evaluator.batches(rows, max(1, evaluator.tokens // 2)):
        with ExitStack() as stack, torch.enable_grad():
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(see))
            outputs = evaluator.uncached(at)
            features = _pooled(*calls[0], outputs) if calls else outputs.reshape(len(at), -1)
        found.append((at, features.detach().float().cpu(), outputs.detach().cpu()))
        calls.clear()
        progress.advance(len(at))
    positions, features, outputs = map(torch.cat, zip(*found, strict=True))
    return features[positions.argsort()].nan_to_num(0, 0, 0), outputs[positions.argsort()]


def _pooled(inputs: Tensor, result: Tensor, convolves: bool, outputs: Tensor) -> Tensor:
    """Over a row's tokens, each by how much the outputs depend on it. Padding gets no weight."""
    if convolves:
        return inputs.flatten(2).mean(2)
    tokens = inputs.reshape(len(inputs), -1, inputs.shape[-1])
    if tokens.shape[1] == 1 or not (result.requires_grad and outputs.requires_grad):
        return tokens.mean(1)
    top = outputs.reshape(len(outputs), -1).amax(1).sum()
    (gradient,) = torch.autograd.grad(top, result, materialize_grads=True)
    weights = gradient.reshape(*tokens.shape[:2], -1).norm(dim=2, keepdim=True) + 1e-20
    return (tokens * weights).sum(1) / weights.sum(1)
