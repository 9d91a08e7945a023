"""Training under a guard, from the first look at the pins to its ``Result``."""

import math
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pintune._model.state import borrowed, finish
from pintune._pins.bound import BoundPins
from pintune._progress import Progress
from pintune._protect import checkpoint
from pintune._protect.keeper import Keeper
from pintune._protect.repair import repair
from pintune._protect.watch import Diverged, Watch
from pintune._solver.outcome import Reason, Stuck
from pintune._tune.problem import Problem
from pintune._tune.result import Result

ROLLED_BACK = "The model is as it was; the trained weights are in result.candidate."
# A repair costs two sweeps of its pins, and a check one. So where a sweep is this many
# multiply-adds, the tightest share of the pins is repaired first, and the rest mostly just checked.
COSTLY_SWEEP, TIGHTEST = 1e11, 1 / 8
MOST_VALUES = 2**26  # Of one set. Beyond that, only each pin's slack is remembered.


class GuardedTraining:
    """Only ``close`` changes the model. The other endings just describe it."""

    def __init__(self, problem: Problem) -> None:
        self.problem, snapshot = problem, problem.snapshot
        if problem.options.resume is None:
            self.keeper = self._first_look()
            return
        # Which pins count, and what rehearsal aims at, is a matter of the weights before training.
        saved = checkpoint.load(problem.options.resume, snapshot, problem.keep)
        present = {name: snapshot.values[name] for name in saved.original}
        try:
            snapshot.write(saved.original)
            self.keeper = self._first_look()
        finally:
            finish(partial(snapshot.write, present))
        snapshot.values |= saved.original
        self.keeper.watch.slack = saved.slack
        self.keeper.resume(saved.state)

    def close(self) -> Result:
        """Check every pin, and repair those that are broken."""
        problem, watch, model = self.problem, self.keeper.watch, self.problem.model
        problem.snapshot.require_same_layout()
        try:
            self.keeper.require_finite({name for name, _ in model.named_parameters()})
            with borrowed(model):
                count = int(TIGHTEST * len(watch.held))
                if count and watch.work[watch.held].sum() >= COSTLY_SWEEP:
                    with suppress(Stuck):  # The repair of all pins will explain it.
                        self._repair(watch.tightest(watch.held, count).sort().values)
                if len(watch.held):
                    self._repair(watch.held)
                with Progress(problem.options.progress) as problem.unseen.progress:
                    problem.score_holdout()
        except Diverged as cause:
            return self.diverged(cause)
        except Stuck as stuck:
            message = (
                "training broke pins, and no repair was found for "
                f"{problem.bound.describe(stuck.pins)}. Train with a lower learning rate, call "
                "guard.step() after every step, or let the guard change more with params=. "
            )
            return problem.failed(stuck.reason, message + ROLLED_BACK, stuck.pins)
        result = problem.solved(
            f"{len(watch.held):,} kept through {self.keeper.steps:,} training steps, "
            "all checked on the model"
        )
        if result.patch and not result.patch.names:
            return replace(result, message=f"{result.message}; no weight of this model changed")
        return result

    def diverged(self, cause: Diverged) -> Result:
        message = (
            f"training diverged after {self.keeper.steps:,} steps: {cause}. Lower the learning "
            f"rate, clip the gradients, or look for NaN in the data. {ROLLED_BACK}"
        )
        result = self.problem.failed(Reason.DIVERGED, message)
        return replace(result, candidate=self.keeper.last_finite or result.candidate)

    def interrupted(self, error: BaseException) -> Result:
        message = f"{type(error).__name__} after {self.keeper.steps:,} steps. {ROLLED_BACK}"
        return self.problem.failed(Reason.EXCEPTION, message)

    def _first_look(self) -> Keeper:
        problem = self.problem
        with borrowed(problem.model), Progress(problem.options.progress) as bar:
            problem.bind(bar)
            bound = problem.bound
            slack, values = _sweep(bound)
            slack = problem.look(slack)
        bound.progress = Progress()
        if len(bound) and not len(problem.wanted):
            warnings.warn("none of the pins holds now, so none is protected", stacklevel=5)
        held, parts = bound.subsets(problem.wanted), slack.split(bound.numbering.sizes)
        anchors = [p._anchor(values.get(i), parts[i], held) for i, p in enumerate(bound.sets)]
        return Keeper(problem, Watch(bound, slack), anchors)

    def _repair(self, pins: Tensor) -> None:
        """With the usual few of the trained parameters if they can do it, and else with all."""
        problem, watch = self.problem, self.keeper.watch
        choices = [list(problem.tuned)]
        if problem.options.params is None:
            changed = problem.snapshot.changed()
            if trained := [name for name, _ in problem.model.named_parameters() if name in changed]:
                choices = [[name for name in trained if name in problem.tuned], trained]
        try:
            repair(problem, pins, choices)
        except ValueError:
            # The pins were sound at the start. Unless their outputs are lost, the cause is another.
            watch.note(watch.held, watch.bound.slack(watch.held))
            raise


def _sweep(bound: BoundPins) -> tuple[Tensor, dict[int, Tensor]]:
    """Every pin's slack and, by set, its flat values where they have one shape and fit."""
    slack, values = torch.empty(len(bound), dtype=torch.float64), {}
    bound.progress.stage("reading the pins", len(bound))
    for batch in bound.sweep(torch.arange(len(bound)), padded=False):
        slack[batch.at] = batch.slack
        for number, at, rows in bound.numbering.split(batch.at):
            shape = len(bound.sets[number]), batch.values[0].numel()
            if not batch.readout.per_token and math.prod(shape) <= MOST_VALUES:
                if number not in values:
                    values[number] = torch.empty(shape)
                values[number][rows] = batch.values[at].reshape(len(at), -1).float()
        bound.progress.advance(len(batch.at))
    return slack, values
