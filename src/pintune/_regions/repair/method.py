"""The method of a call that has regions: the other fixes first, and then the regions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product

from torch import nn

from pintune._jacobian.metric import Metric
from pintune._pins.base import PinSet
from pintune._regions.regions import Regions
from pintune._regions.repair.objective import Repair
from pintune._regions.repair.points import Points
from pintune._solver.objective import Objective
from pintune._tune.methods.base import Attempt, Method, Reference
from pintune._tune.methods.choice import Request, method_of
from pintune._tune.problem import Problem


@dataclass(frozen=True, kw_only=True)
class RegionMethod(Method):
    points: Method
    """For the fixes that are single inputs."""

    def parameters(self, model: nn.Module, trainable: set[nn.Parameter]) -> set[nn.Parameter]:
        return self.points.parameters(model, trainable)

    def ordinary(self, problem: Problem) -> Reference:
        for pins, runtime in product(problem.bound.sets, problem.options.runtimes):
            pins._require_servable(runtime.name)
        if problem.options.distributed:
            raise ValueError("regions are repaired in one process; leave out `distributed=`")
        return super().ordinary(problem)

    @contextmanager
    def objectives(self, attempt: Attempt, metric: Metric) -> Iterator[list[Objective]]:
        problem, points = attempt.problem, Points(attempt)
        if problem.options.confidence and any(isinstance(own, Regions) for own in problem.learn):
            problem.cautions.append("the confidence is promised for single inputs, not for regions")
        if points.among[problem.wanted[~attempt.holds]].any():
            points.learn(self.points)
        yield [Repair(metric, attempt, points)]


@method_of.register
def _(pins: Regions, request: Request) -> Method:
    others: Sequence[PinSet] = [own for own in request.sets if not isinstance(own, Regions)]
    if request.config.shrink or request.config.distillation:
        raise ValueError("shrink and distil_from have no meaning for Regions")
    points = replace(request, sets=others).method
    return request.config.extended(RegionMethod, points=points, variations=None, guidance=None)
