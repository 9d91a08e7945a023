"""``tune`` with a log."""

import time
from contextlib import nullcontext
from dataclasses import replace
from itertools import accumulate
from typing import Any

from torch import nn

from pintune._model import parameters
from pintune._pins.base import PinSet
from pintune._solver.outcome import Reason
from pintune._tune.changes import Traffic
from pintune._tune.link import excused
from pintune._tune.methods.choice import Request
from pintune._tune.options import Options
from pintune._tune.result import Result, TuningError
from pintune._tune.solving import UNCHANGED, solve
from pintune._tune.traffic.guides import Guides, can_guide
from pintune._tune.traffic.log import furthest, reaches_for
from pintune._tune.traffic.recorded import InputLog, PinLog


def solve_with_traffic(
    request: Request,
    learnt: int,
    options: Options,
    traffic: Any,
    baseline: nn.Module | None,
    *,
    check: bool,
) -> Result:
    """The first ``learnt`` sets of the request are to be learnt, and the others kept."""
    began, model, budget = time.perf_counter(), request.model, options.limits.changed
    learn, keep = request.sets[:learnt], request.sets[learnt:]
    with excused(options.distributed):
        if not request.sets:
            raise ValueError("traffic needs pins, which show what an answer is")
        if not isinstance(options.params, str | None):  # Each attempt reads them again.
            options = replace(options, params=[*options.params])
        kind = PinLog if isinstance(traffic, PinSet) else InputLog
        lent = None if baseline is None else lambda: nullcontext(baseline)
        log = kind(model, options, lent, traffic, learn, keep, guided=can_guide(request.sets))
        guides, rows = None, log.division.guides
        if rows and request.config.distillation:  # Guides would hold the answers that it changes.
            request = replace(request, config=request.config.distilling([log.today[rows]]))
        elif rows:
            tuned = parameters.choose(model, options.params, request.method.parameters)
            taught = learnt - options.reviewed
            labelled = learn[taught:], learn[:taught], keep
            guides = Guides.of(log, [log.today[rows]], labelled, tuned.values())

    def attempt(reach: float | None) -> Result:
        config = replace(request.config, guidance=guides.goals(reach) if guides else None)
        method = replace(request, config=config, reach=reach).method
        return solve(model, learn, keep, options, method)

    dial = request.has_dial and not options.distributed
    try:
        result, found = furthest(
            log, attempt, reaches_for(budget, request.reach, dial=dial), budget
        )
        found, seconds = _numbered(found, log.numbers), time.perf_counter() - began
        result = replace(result, traffic=found, seconds=seconds)
        if excess := found.excess(budget):
            raise _over_budget(result, excess)
    except TuningError as error:
        if check or error.result is None:
            raise
        return error.result
    return result


def _numbered(traffic: Traffic, numbers: list[int]) -> Traffic:
    """By the rows of the whole log, in its order."""
    changes = (replace(own, row=numbers[own.row]) for own in traffic.changes)
    return replace(
        traffic,
        changes=sorted(changes, key=lambda own: own.row),
        served={name: _numbered(own, numbers) for name, own in traffic.served.items()},
        since_first=traffic.since_first and _numbered(traffic.since_first, numbers),
    )


def _over_budget(solved: Result, excess: str) -> TuningError:
    assert solved.traffic is not None
    least = " even at a reach of 0" * (solved.traffic.reach == 0)
    message = f"every pin could hold, but{least} {excess}. {UNCHANGED}"
    ends = zip(solved.pins, accumulate(map(len, solved.pins)), strict=True)
    failed = Result(
        Reason.OVER_BUDGET.status,
        message,
        tuple(pins for pins, end in ends if end > solved.learned),
        reason=Reason.OVER_BUDGET,
        history=solved.history,
        holdout=solved.holdout,
        skipped=solved.skipped,
        seconds=solved.seconds,
        traffic=solved.traffic,
    )
    return TuningError(message, failed)
