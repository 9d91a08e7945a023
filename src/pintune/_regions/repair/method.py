"""The method of a call that has regions: the other fixes first, and then the regions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from glob import escape

import torch
from torch import Tensor, nn

from pintune._jacobian.metric import Metric
from pintune._pins.base import PinSet
from pintune._regions.regions import Regions
from pintune._regions.repair.objective import Repair
from pintune._solver.objective import Objective
from pintune._solver.outcome import Stuck
from pintune._tune.holdout import Limits
from pintune._tune.methods.base import Attempt, Method, Reference
from pintune._tune.methods.choice import Request, method_of
from pintune._tune.problem import Problem
from pintune._tune.solving import UNCHANGED, solve


@dataclass(frozen=True, kw_only=True)
class RegionMethod(Method):
    points: Method
    """For the fixes that are single inputs."""

    def parameters(self, model: nn.Module, trainable: set[nn.Parameter]) -> set[nn.Parameter]:
        return self.points.parameters(model, trainable)

    def ordinary(self, problem: Problem) -> Reference:
        for runtime in problem.options.runtimes:
            raise ValueError(
                f"a region is proved on the model's own layers, and not in {runtime.name}; pass "
                "`serve='none'`, or leave it out"
            )
        if problem.options.distributed:
            raise ValueError("regions are repaired in one process; leave out `distributed=`")
        return super().ordinary(problem)

    @contextmanager
    def objectives(self, attempt: Attempt, metric: Metric) -> Iterator[list[Objective]]:
        self._learn_points(attempt.problem, attempt.problem.wanted[~attempt.holds])
        yield [Repair(metric, attempt)]

    def _learn_points(self, problem: Problem, broken: Tensor) -> None:
        """In a call of their own, so that they carry over as they do without regions."""
        bound = problem.bound
        if all(isinstance(pins, Regions) for pins in bound.subsets(broken)):
            return
        sets, numbers = [pins[:0] for pins in problem.learn + problem.keep], {}
        for number, at, rows in bound.numbering.split(problem.wanted):
            if not isinstance(pins := bound.sets[number], Regions):
                place = bound.positions[number]
                sets[place], numbers[place] = pins[rows], problem.wanted[at]
        options = replace(
            problem.options,
            params=[*map(escape, problem.tuned)],
            holdout=None,
            limits=Limits(),
            confidence=None,  # The sets have it by now.
            repairing=True,
            progress=False,
        )
        learn, keep = sets[: len(problem.learn)], sets[len(problem.learn) :]
        result = solve(problem.model, learn, keep, options, self.points, check=False)
        problem.history += result.history
        problem.remark = result.remark
        if result.reason:
            at_fault = torch.stack([numbers[place][row] for place, row in result.conflicts])
            raise Stuck(result.reason, at_fault, result.diagnosis.removesuffix(UNCHANGED))


@method_of.register
def _(pins: Regions, request: Request) -> Method:
    others: Sequence[PinSet] = [own for own in request.sets if not isinstance(own, Regions)]
    if request.config.shrink or request.config.distillation:
        raise ValueError("shrink and distil_from have no meaning for Regions")
    points = replace(request, sets=others).method
    return request.config.extended(RegionMethod, points=points, variations=None, guidance=None)
