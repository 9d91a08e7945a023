"""What the solver makes small while every pin holds."""

from dataclasses import dataclass
from typing import Protocol

from pintune._jacobian.metric import Metric
from pintune._solver.solve import Solver


class Objective(Protocol):
    """A call pursues a list of these in turn. The last leaves every pin holding."""

    @property
    def metric(self) -> Metric:
        """What a step costs."""

    def minimise(self, solver: Solver) -> None:
        """Change the parameters in place. ``solver`` takes its steps under ``metric``."""


@dataclass(frozen=True)
class LeastChange:
    """``½‖δ‖²_M`` of each step, up to the first weights at which the pins hold."""

    metric: Metric

    def minimise(self, solver: Solver) -> None:
        solver.solve()
