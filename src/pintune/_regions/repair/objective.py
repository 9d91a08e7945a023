"""What the solver pursues where there are regions: a proof of each, and every other pin holding."""

import time
from collections.abc import Iterator
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from pintune._jacobian.metric import Metric
from pintune._model.evaluator import Evaluator
from pintune._pins.labels import Labels
from pintune._regions.proofs.subject import Subject
from pintune._regions.regions import Regions
from pintune._regions.repair.cover import Cover
from pintune._regions.repair.descent import CUTS, Descent
from pintune._regions.repair.harm import Harm
from pintune._regions.repair.ordinary import most_rows, spared
from pintune._regions.repair.points import Corners, Points
from pintune._solver.outcome import Iteration, Reason, Stuck
from pintune._solver.solve import Solver
from pintune._tune.methods.base import Attempt, Method

# The exact solver has the last word where there are single inputs too. It takes so many turns,
# each with so many more of the boxes' worst corners, and spares so many ordinary inputs.
TURNS, CORNERS, SPARED = 8, 128, 4096


class Repair:
    def __init__(self, metric: Metric, attempt: Attempt, points: Points) -> None:
        self.metric, self._points, self._reference = metric, points, attempt.reference
        self._problem, self._bound = attempt.problem, attempt.problem.bound
        self._pins = self._problem.wanted[~points.among[self._problem.wanted]]
        self._draw = torch.Generator().manual_seed(0)

    def minimise(self, solver: Solver) -> None:
        if self._proved():
            solver.solve()
            if self._proved():
                return
        each, problem = [*self._regions()], self._problem
        subject = each[0][0]._subject(each[0][1])
        self._require_gradient(subject)
        network = subject.network()
        cover = Cover(subject, [regions._claim(row, network) for regions, _, row in each])
        x, free = spared(subject, cover, self._pins < problem.learned, self._known(cover))
        harm = Harm(subject, x, free, self._ends(), self._draw)
        some = subject.batch(x[torch.randperm(len(x), generator=self._draw)[:SPARED]])
        self._bound.progress.stage("splitting the regions", 1)
        descent = Descent(subject, cover, harm, [*solver.parameters], self._points)
        for settled in chain(descent.rounds(), [None]):  # At last, the exact solver alone.
            self._record(cover)
            exactly = settled is None or (settled and len(self._points.pins) > 0)
            done = self._finished(subject, cover, descent.aim, some) if exactly else settled
            if done and cover.proved:
                for number, (regions, _, row) in enumerate(each):
                    regions._remember(row, cover.boxes.stored(number))
                if self._proved():
                    remarks = filter(None, [problem.remark, harm.remark()])
                    problem.remark = "; ".join(remarks) or None
                    return
        raise self._stuck(cover)

    def _finished(self, subject: Subject, cover: Cover, aim: float, ordinary: Tensor) -> bool:
        """Descent is slow to part a region from a pin close by, or to meet a fine tolerance."""
        corners, method = list[Corners](), Method(reference=ordinary, headroom=aim)
        cover.examine(torch.arange(len(cover)))
        while self._points.look() or not cover.proved:
            if len(corners) == TURNS:
                return False
            boxes = cover.tightest(CORNERS)
            room = (cover.seen - cover.margin)[boxes].where(~cover.divisible[boxes], 0)
            x = subject.batch(cover.corner[boxes])
            corners.append(Corners(x, cover.conditions(boxes), room.nan_to_num(0, 0, 0) + aim / 4))
            if not self._points.mend(corners, method):
                return False
            cover.examine(torch.arange(len(cover)))
            cover.refine(CUTS, torch.inf)
        return True

    @torch.enable_grad()
    def _require_gradient(self, subject: Subject) -> None:
        if not subject(subject.example.flatten(1)).requires_grad:
            why = "no tuned parameter moves their outputs. Try other layers with `params=`."
            raise Stuck(Reason.ZERO_GRADIENT, self._pins, why)

    def _regions(self) -> Iterator[tuple[Regions, Evaluator, int]]:
        for evaluator, _, rows in self._bound.evaluators.split(self._pins):
            yield from ((cast(Regions, evaluator.readout), evaluator, row) for row in rows.tolist())

    def _proved(self) -> bool:
        self._bound.progress.stage("proving the regions", len(self._pins))
        return all(self._bound.slack(pin[None], self._bound.native) > 0 for pin in self._pins)

    def _known(self, cover: Cover) -> Tensor:
        """Some of the other pins' inputs, and of the reference."""
        evaluators, size = self._bound.evaluators, cover.corner.shape[1]
        parts = [own.inputs.subset(rows) for own, _, rows in evaluators.split(self._points.pins)]
        parts += [self._reference.inputs] if self._reference else []
        share, known = most_rows(size) / 2 / max(1, sum(map(len, parts))), [torch.zeros(0, size)]
        for inputs in (own for own in parts if own.leaves[0].shape[1:].numel() == size):
            rows = torch.randperm(len(inputs), generator=self._draw)[: int(share * len(inputs)) + 1]
            known.append(inputs.take(rows.sort().values)[0].reshape(-1, size).float().cpu())
        return torch.cat(known).float()

    def _ends(self) -> set[int]:
        """What all pins agree on, or else all that any of them may mean."""
        sets = self._bound.sets
        each = [own._form.ends(own.y) for own in sets if isinstance(own, Regions)]
        each = [*filter(None, each), *({1} for own in sets if isinstance(own, Labels))]
        return set.intersection(*each) or set.union(*each) if each else set()

    def _record(self, cover: Cover) -> None:
        history, unproved = self._problem.history, int((cover.margin <= 0).sum())
        violation, broken = max(0.0, float(-cover.margin.min())), len(cover.unproved())
        seconds = time.perf_counter() - self._problem.began
        history.append(Iteration(violation, broken, len(cover), unproved, seconds))
        stage = f"step {len(history)}, boxes that are proved"
        self._bound.progress.stage(stage, len(cover), len(cover) - unproved)

    def _stuck(self, cover: Cover) -> Stuck:
        regions, points = self._pins[cover.unproved()], self._points.broken()
        at_fault = torch.cat([regions if len(regions) else self._pins, points])
        if cover.seen.min() <= 0 or len(points):
            return Stuck(
                Reason.NO_PROGRESS,
                at_fault,
                "some of their inputs still get another answer. Look for pins that lie close to a "
                "region and ask for another, make the regions smaller, or tune more parameters.",
            )
        return Stuck(
            Reason.NOT_CONFIRMED,
            at_fault,
            f"no input in these regions was seen to fail, but {len(cover):,} boxes gave no proof. "
            "Make them smaller, or raise `max_boxes=`.",
        )
