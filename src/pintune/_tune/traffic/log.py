"""A log's answers before a change, and the search for the furthest change within a budget."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from torch import nn

from pintune._pins.base import PinSet
from pintune._runtimes.served import Served
from pintune._tune.changes import Change, Traffic
from pintune._tune.options import Options
from pintune._tune.patch import Patch
from pintune._tune.result import TuningError
from pintune._tune.traffic.division import Division
from pintune._tune.verification import check

REACHES = (0.0, 0.25, 0.5, 0.75, 1.0)

Baseline = Callable[[], AbstractContextManager[nn.Module]]
"""Lends the model from before all rounds."""


class Log(ABC):
    """Call ``record`` before the weights change, and ``measure`` after."""

    division: Division

    def __init__(self, model: nn.Module, options: Options, baseline: Baseline | None) -> None:
        self.model, self.options, self.baseline = model, options, baseline

    @abstractmethod
    def answers(self, model: nn.Module, runtime: Served | None = None) -> Any:
        """Of ``model``, or of the ``runtime``'s copy of it."""

    @abstractmethod
    def changes(self, before: Any, after: Any) -> list[Change]:
        """Among the ``division``'s rows."""

    @abstractmethod
    def example(self) -> PinSet:
        """A few inputs, which show an exporter how the model is called."""

    def record(self, known: Any = None) -> None:
        """The model's own answers may be ``known``."""
        self._before, self._first = known or self.answers(self.model), None
        for runtime in self.options.runtimes:
            runtime.prepare(self.model)
        self._served = self._as_served()
        if self.baseline:
            with self.baseline() as first:
                self._first = self.answers(first)

    def measure(self) -> Traffic:
        """In the runtimes as the solver left them."""
        now = self.answers(self.model)

        def counted(before: Any, after: Any) -> Traffic:
            return self.division.counted(self.changes(before, after))

        served = {name: counted(self._served[name], own) for name, own in self._as_served().items()}
        since_first = None if self._first is None else counted(self._first, now)
        return replace(counted(self._before, now), served=served, since_first=since_first)

    def _as_served(self) -> dict[str, Any]:
        if lacking := [runtime for runtime in self.options.runtimes if runtime.model is None]:
            check(self.model, self.example(), lacking, Options(forward=self.options.forward))
        return {own.name: self.answers(self.model, own) for own in self.options.runtimes}


class Solved(Protocol):
    @property
    def patch(self) -> Patch | None: ...


T = TypeVar("T", bound=Solved)


def reaches_for(budget: float | None, reach: float | None, *, dial: bool) -> list[float | None]:
    """Those to try, from the least. A method without a ``dial`` is tried as it was asked for."""
    if budget is None or not dial:
        return [reach]
    most = 1.0 if reach is None else reach
    return [*(own for own in REACHES if own < most), most]


def furthest(
    log: Log,
    attempt: Callable[[float | None], T],
    reaches: Sequence[float | None],
    budget: float | None,
) -> tuple[T, Traffic]:
    """The last attempt before one misses the budget. If the first does, the model is as it was.

    Testing in a fixed order, up to the first failure, keeps the risk at that of one test (Learn
    then Test, arXiv 2110.01052). It doesn't keep each attempt's own bound valid, since that took
    part in the choice. What holds is the budget if a test failed, and else the highest bound on
    the way (Hsu and Berger's stepwise intervals, 1999).
    """
    model, runtimes = log.model, log.options.runtimes
    passed, best = list[Traffic](), None
    for reach in reaches:
        try:
            solved = attempt(reach)
        except TuningError:
            if best is None:
                raise
            break
        assert solved.patch is not None
        try:
            traffic = log.measure()
        except BaseException:
            solved.patch.revert(model)
            raise
        solved.patch.revert(model)
        if traffic.excess(budget):
            if best is None:
                return solved, replace(traffic, reach=reach if reaches[1:] else None)
            break
        passed.append(traffic)
        best = solved, solved.patch, [runtime.model for runtime in runtimes]
    assert best is not None
    solved, patch, served = best
    for runtime, own in zip(runtimes, served, strict=True):
        runtime.model = own
    traffic = passed[-1]
    if reaches[1:]:
        least = budget if budget and len(passed) < len(reaches) else 0.0
        traffic = replace(_highest(passed, least), reach=reaches[len(passed) - 1])
    patch.apply(model)
    return solved, traffic


def _highest(tried: Sequence[Traffic], least: float) -> Traffic:
    """The last one, with the highest bound of any."""
    served = {
        name: _highest([own.served[name] for own in tried], least) for name in tried[-1].served
    }
    return replace(tried[-1], bound=max(least, *(own.bound for own in tried)), served=served)
