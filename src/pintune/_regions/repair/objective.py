"""What the solver pursues when there are regions: a proof of each, with every other pin holding."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from pintune._jacobian.metric import Metric
from pintune._model.evaluator import Evaluator
from pintune._pins.labels import Labels
from pintune._regions.regions import Regions
from pintune._regions.repair.cover import Cover
from pintune._regions.repair.descent import Descent
from pintune._regions.repair.harm import Harm
from pintune._regions.repair.ordinary import most_rows, spared
from pintune._solver.outcome import Iteration, Reason, Stuck
from pintune._solver.solve import Solver
from pintune._tune.methods.base import Attempt

MOST_POINTS = 128  # Of the watched pins that are single inputs, in one step.


@dataclass
class Repair:
    metric: Metric
    attempt: Attempt
    _draw: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def __post_init__(self) -> None:
        problem = self.attempt.problem
        kinds = [isinstance(pins, Regions) for pins in problem.bound.sets]
        self._bound, self._is_region = problem.bound, problem.bound.numbering.spread(kinds).bool()
        self._pins = problem.wanted[self._is_region[problem.wanted]]

    def minimise(self, solver: Solver) -> None:
        if self._proved():
            solver.solve()
            if self._proved():
                return
        each = [*self._regions()]
        subject = each[0][0]._subject(each[0][1])
        network = subject.network()
        cover = Cover(subject, [regions._claim(row, network) for regions, _, row in each])
        x, free = spared(
            subject, cover, self._pins < self.attempt.problem.learned, self._known(cover)
        )
        harm = Harm(subject, x, free, self._ends(), self._draw)
        self._bound.progress.stage("splitting the regions", 1)
        descent = Descent(subject, cover, harm, [*solver.parameters], self._shortfall)
        for settled in descent.rounds():
            if cover.seen.min() > 0 and self._mended_points(solver):
                cover.examine(torch.arange(len(cover)))
                cover.refine(len(cover))
            self._record(cover)
            if settled and cover.proved:
                for number, (regions, _, row) in enumerate(each):
                    regions._remember(row, cover.boxes.stored(number))
                if self._proved():
                    problem = self.attempt.problem
                    problem.remark = (
                        "; ".join(filter(None, [problem.remark, harm.remark()])) or None
                    )
                    return
        raise self._stuck(cover)

    def _regions(self) -> Iterator[tuple[Regions, Evaluator, int]]:
        for evaluator, _, rows in self._bound.evaluators.split(self._pins):
            yield from ((cast(Regions, evaluator.readout), evaluator, row) for row in rows.tolist())

    def _proved(self) -> bool:
        self._bound.progress.stage("proving the regions", len(self._pins))
        slacks = (self._bound.slack(pin[None], self._bound.native) for pin in self._pins)
        return all(slack > 0 for slack in slacks)

    def _mended_points(self, solver: Solver) -> bool:
        """Whether that took a step."""
        steps = len(solver.history)
        solver.solve()
        return len(solver.history) > steps

    def _shortfall(self) -> Tensor | float:
        working = self.attempt.working
        pins = working.pins[~self._is_region[working.pins]]
        pins = pins[torch.randperm(len(pins), generator=self._draw)[:MOST_POINTS]].sort().values
        aims = working.goals.aim[pins].minimum(2 * working.goals.floor[pins])
        misses = (
            (aims[own.at] - own.readout._slack(own.values, own.rows)).relu().sum()
            for own in self._bound.differentiable(pins)
        )
        return sum(misses) / MOST_POINTS

    def _known(self, cover: Cover) -> Tensor:
        """The other pins' inputs and the reference."""
        problem, low, reference = self.attempt.problem, cover.regions[0], self.attempt.reference
        points = problem.wanted[~self._is_region[problem.wanted]]
        parts = [own.inputs.subset(rows) for own, _, rows in self._bound.evaluators.split(points)]
        size, known = low.shape[1], [low[:0].float()]
        parts += [reference.inputs] if reference else []
        share = most_rows(size) / 2 / max(1, sum(map(len, parts)))
        for inputs in (own for own in parts if own.leaves[0].shape[1:].numel() == size):
            rows = torch.randperm(len(inputs), generator=self._draw)[: int(share * len(inputs)) + 1]
            known.append(inputs.take(rows.sort().values)[0].reshape(-1, size).float().cpu())
        return torch.cat(known)

    def _ends(self) -> set[int]:
        """What all pins agree on, or else all that any of them may mean."""
        sets = self._bound.sets
        each = [own._form.ends(own.y) for own in sets if isinstance(own, Regions)]
        each = [own for own in each if own != {0}] + [
            {1} for own in sets if isinstance(own, Labels)
        ]
        return set.intersection(*each) or set.union(*each) if each else set()

    def _record(self, cover: Cover) -> None:
        problem, unproved = self.attempt.problem, cover.margin <= 0
        violation, broken = float(-cover.margin.min().clamp(max=0)), len(cover.unproved())
        seconds = time.perf_counter() - problem.began
        problem.history.append(
            Iteration(violation + 0.0, broken, len(cover), int(unproved.sum()), seconds)
        )
        stage = f"step {len(problem.history)}, boxes that are proved"
        self._bound.progress.stage(stage, len(cover), int((~unproved).sum()))

    def _stuck(self, cover: Cover) -> Stuck:
        at_fault = self._pins[cover.unproved()] if not cover.proved else self._pins
        if cover.seen.min() <= 0:
            return Stuck(
                Reason.NO_PROGRESS,
                at_fault,
                "some inputs in these regions still get another answer. Look for pins in or near "
                "them that ask for another, make them smaller, or tune more parameters.",
            )
        return Stuck(
            Reason.NOT_CONFIRMED,
            at_fault,
            f"no input in these regions was seen to fail, but {len(cover):,} boxes gave no proof. "
            "Make them smaller, or raise `max_boxes=`.",
        )
