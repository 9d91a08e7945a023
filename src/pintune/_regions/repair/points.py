"""The pins of a repair that are single inputs. The usual solver mends them, in calls of its own."""

from collections.abc import Sequence
from dataclasses import replace
from glob import escape

import torch
from torch import Tensor

from pintune._pins.base import PinSet
from pintune._regions.proofs.conditions import Conditions
from pintune._regions.regions import Regions
from pintune._solver.outcome import Stuck
from pintune._tune.holdout import Limits
from pintune._tune.methods.base import Attempt, Method
from pintune._tune.result import Result
from pintune._tune.solving import solve

MOST_DRAWN, URGENT = 128, 30  # For one step, and how much likelier one is drawn if it is short.


class Corners(PinSet):
    """Inputs in regions, each of which must meet its condition with some room."""

    def __init__(self, x: Tensor, conditions: Conditions, room: Tensor) -> None:
        super().__init__(x, torch.arange(len(x)))
        self._conditions, self._room = conditions, room

    def margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        own = self._conditions[y]
        return own.by_clause(own.values(outputs.reshape(len(y), -1)))[0] - self._room[y, None]

    def agrees(self, y: Tensor, other: Tensor) -> bool:
        return True


class Points:
    def __init__(self, attempt: Attempt) -> None:
        self._problem, self._working = attempt.problem, attempt.working
        self._bound, self._draw = attempt.problem.bound, torch.Generator().manual_seed(0)
        kinds = [not isinstance(pins, Regions) for pins in self._bound.sets]
        self.among = self._bound.numbering.spread(kinds).bool()  # Whether each pin is one.
        self.pins = self._problem.wanted[self.among[self._problem.wanted]]

    def misses(self) -> Tensor:
        """By how much some of the watched ones are short, with gradients."""
        working, found = self._working, [torch.zeros(0).double()]
        if len(pins := working.pins[self.among[working.pins]]) > MOST_DRAWN:
            chances = 1.0 + URGENT * working.short(pins)
            pins = pins[chances.multinomial(MOST_DRAWN, generator=self._draw)].sort().values
        aims = working.goals.aim[pins].minimum(2 * working.goals.floor[pins])
        for own in self._bound.differentiable(pins):
            working.slack[pins[own.at]] = own.slack
            found.append((aims[own.at] - own.readout._slack(own.values, own.rows)).relu())
        return torch.cat(found)

    def look(self) -> float:
        """Run them all, and watch those that are short. Returns how far they are from holding."""
        working, pins = self._working, self.pins
        self._bound.progress.stage("looking for broken pins", len(pins))
        working.slack[pins] = self._bound.slack(pins)
        working.admit(pins[working.short(pins)], len(pins))
        return float((working.goals.least[pins] / 2 - working.slack[pins]).clamp(0, 1e30).sum())

    def broken(self) -> Tensor:
        """At the last look, the worst first."""
        slack = self._working.slack[self.pins]
        return self.pins[slack.argsort()][: int((slack <= 0).sum())]

    def learn(self, method: Method) -> None:
        """As a call without regions would, so that they carry over as they do there."""
        problem, numbers = self._problem, {}
        sets = [pins[:0] for pins in problem.learn + problem.keep]
        for number, at, rows in self._bound.numbering.split(self.pins):
            place = self._bound.positions[number]
            sets[place], numbers[place] = self._bound.sets[number][rows], self.pins[at]
        learn, keep = sets[: len(problem.learn)], sets[len(problem.learn) :]
        result = self._solved(learn, keep, method, problem.options.reviewed)
        problem.remark = result.remark
        if result.reason:
            at_fault = [int(numbers[place][row]) for place, row in result.conflicts]
            raise Stuck(result.reason, torch.tensor(at_fault).long(), result.diagnosis)

    def mend(self, corners: Sequence[Corners], method: Method) -> bool:
        """With the ``corners`` holding too. A failure changes nothing."""
        return self._solved([*corners, *self._bound.subsets(self.pins)], [], method, 0).ok

    def _solved(
        self, learn: Sequence[PinSet], keep: Sequence[PinSet], method: Method, reviewed: int
    ) -> Result:
        problem = self._problem
        options = replace(
            problem.options,
            params=[*map(escape, problem.tuned)],
            holdout=None,
            limits=Limits(),
            confidence=None,  # The sets have it by now.
            reviewed=reviewed,
            repairing=True,
            progress=False,
        )
        result = solve(problem.model, learn, keep, options, method, check=False)
        problem.history += result.history
        return result
