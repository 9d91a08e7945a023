"""Solve a problem by Gauss-Newton steps, from the first look at the pins to commit or rollback."""

from dataclasses import astuple, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pintune._jacobian.linearise import Lineariser
from pintune._jacobian.metric import Metric
from pintune._jacobian.tape import Tape
from pintune._model.precision import is_half, rounded, widened
from pintune._model.state import borrowed, read, write
from pintune._pins.base import Pins
from pintune._pins.clashes import equal_targets
from pintune._pins.defaults import Start
from pintune._pins.twins import with_twins
from pintune._progress import Progress
from pintune._solver.confirm import solve_and_confirm
from pintune._solver.goals import Goals
from pintune._solver.harm import LeastHarm
from pintune._solver.objective import LeastChange, Objective
from pintune._solver.outcome import Reason, Stuck
from pintune._solver.shrink import Shrink
from pintune._solver.solve import Solver
from pintune._solver.working import WorkingSet
from pintune._tune.distributed import Processes, assembled
from pintune._tune.holdout import Estimate, Perplexity, Survival
from pintune._tune.link import LinkLost, excused
from pintune._tune.memo import recall, remember
from pintune._tune.options import Options
from pintune._tune.problem import Problem
from pintune._tune.reach import bind_variations, reach_of, require_within_reach
from pintune._tune.reference import Reference
from pintune._tune.result import Result, TuningError

UNCHANGED = "The model is unchanged."
RESCUES = 3


def solve(
    model: nn.Module, learn: Pins, keep: Pins, options: Options, *, check: bool = True
) -> Result:
    with excused(options.distributed):
        problem = Problem(model, learn, keep, options)
    try:
        with problem.undone_on_error():
            slack = _among_processes(problem)
            result = problem.solved()
            if not options.distributed:
                remember(result, problem.bound, problem.wanted, slack)
            return result
    except TuningError as error:
        if check or error.result is None:
            raise
        return error.result


def _among_processes(problem: Problem) -> Tensor:
    try:
        with (
            assembled(problem.options.distributed) as processes,
            borrowed(problem.model, list(problem.tuned.values())),
            Progress(problem.options.progress if processes.leads else False) as bar,
        ):
            problem.bind(bar, processes)
            return _tune(problem, processes)
    except LinkLost as lost:
        result = problem.failed(Reason.PROCESS_LOST, f"{lost} {UNCHANGED}")
        raise TuningError(result.message, result) from None


def _tune(problem: Problem, processes: Processes) -> Tensor:
    """Returns the slack that the pins end with."""
    bound, unseen = problem.bound, problem.unseen
    reference, half = Reference(problem), is_half(problem.model)
    with widened(problem.model):
        bound.evaluators.add_caches()
        if not half:
            unseen.evaluators.add_caches()
            unseen.evaluators.hasten()
    slack = problem.look(_first_slack(problem, half))
    unseen.require_sound(torch.arange(len(unseen)), problem.unseen_before)
    work = partial(_measured, problem, slack, reference)
    try:
        processes.lead(work, list(problem.tuned.values()), problem.history)
        _share_findings(problem, processes)
    except Stuck as stuck:
        if stuck.reason is Reason.OVER_BUDGET:
            message = f"every pin could hold, but {stuck}. {UNCHANGED}"
            raise TuningError(message, problem.failed(stuck.reason, message)) from None
        stuck.pins = torch.tensor([*dict.fromkeys((stuck.pins % len(bound)).tolist())])  # Twins.
        sentences = [*bound.obstacles(stuck.pins), str(stuck) + equal_targets(bound, stuck.pins)]
        diagnosis = " ".join(filter(None, sentences))
        message = f"no solution for {bound.describe(stuck.pins)}: {diagnosis} {UNCHANGED}"
        result = replace(problem.failed(stuck.reason, message, stuck.pins), diagnosis=diagnosis)
        raise TuningError(message, result) from None
    problem.score_holdout()
    return slack


def _share_findings(problem: Problem, processes: Processes) -> None:
    """So that every process reports what only the leader measured."""
    measured = problem.perplexity and astuple(problem.perplexity)
    found = processes.from_leader([measured, problem.remark, problem.cautions])
    measured, problem.remark, problem.cautions = found
    problem.perplexity = measured and Perplexity(*measured)


def _first_slack(problem: Problem, half: bool) -> Tensor:
    """The caches hold float32, so a half-precision model runs without them."""
    bound, learned, runtime = problem.bound, problem.learned, problem.bound.native if half else None
    pins, slack = torch.arange(len(bound)), torch.full((len(bound),), torch.nan).double()
    bound.progress.stage("reading the fixes", learned)
    fixes = bound.slack(pins[:learned], runtime)
    if (fixes <= 0).any():  # With nothing to fix, this look is also the last, and must be real.
        bound.evaluators.hasten()
        if not problem.options.distributed:
            slack = recall(problem.model, bound, problem.keep)
    slack[:learned] = fixes
    unknown = pins[slack.isnan()]
    bound.progress.stage("reading the pins", len(unknown))
    slack[unknown] = bound.slack(unknown, runtime)
    return slack


def _measured(problem: Problem, slack: Tensor, reference: Reference) -> None:
    reference.require_measurable()
    _minimise(problem, slack, reference)
    reference.measure_again()


def _minimise(problem: Problem, slack: Tensor, reference: Reference) -> None:
    """Brings ``slack`` up to date. The least change may succeed where a longer way fails."""
    reach = reach_of(problem)
    try:
        _attempt(problem, slack, reference, reach)
    except Stuck as stuck:
        too_coarse = stuck.reason is Reason.NOT_CONFIRMED and problem.options.runtimes
        # A start may be what a coarse runtime can't follow.
        hopeless = too_coarse and not problem.remark
        if reach is None or stuck.reason is Reason.ROW_LIMIT or hopeless:
            raise
        stuck.__traceback__ = None  # It holds the last Jacobian.
        problem.roll_back()
        problem.history.clear()
        problem.remark = "only the least change could meet the pins, so it may not carry over"
        _attempt(problem, slack, reference, None)


def _attempt(problem: Problem, slack: Tensor, reference: Reference, reach: float | None) -> None:
    bound, options, starts = problem.bound, problem.options, problem.defaults.starts
    tuned = list(problem.tuned.values())
    parameters = problem.defaults.stepped(problem.model, tuned, reach is not None)
    wide, wanted, first = bound, problem.wanted, slack
    if not options.distributed:
        with widened(problem.model):
            wide, wanted, first = with_twins(bound, wanted, slack)
    # Under `LeastHarm`, headroom is a goal that may be missed. Forcing it wrecks a model.
    goals = Goals.of(wide, first, options.headroom if starts or reach_of(problem) is None else None)
    working = WorkingSet(wide, wanted, first, goals, problem.budget.most_rows)
    working.start()
    if not (len(working.pins) or ((options.shrink or options.runtimes) and len(working.wanted))):
        return
    pins, ordinary = problem.wanted, reference.inputs
    fixes = pins[slack[pins] <= 0]
    seen, unseen = bind_variations(problem, fixes)
    with widened(problem.model):
        require_within_reach(problem, fixes)
        tape, metric = Tape.of(parameters, close=bool(working.goals.banded.any())), Metric()
        if options.metric == "whitened":
            measure, holds = problem.defaults.metric, working.slack > 0
            given = parameters, bound.evaluators, pins, holds[pins], ordinary, bound.progress
            metric = problem.budget.fitting(partial(measure, *given, reach is not None))
        seen.evaluators.add_caches()
        seen.evaluators.hasten()
    harm = start = None
    if reach is not None and starts:
        whiteners = {parameters[i]: whitener for i, whitener in metric.whiteners.items()}
        if start := _start(problem, whiteners, slack[pins] > 0, ordinary, reach):
            with widened(problem.model):
                first = first.index_put((working.pins,), wide.slack(working.pins))
            working = WorkingSet(wide, wanted, first, goals, problem.budget.most_rows)
            working.start()
    elif reach is not None:
        harm = LeastHarm(metric, reach, options.headroom or 0, seen.evaluators.each)
    solver = Solver(
        working,
        Lineariser(wide.evaluators, tape, metric, problem.budget),
        problem.began,
        problem.history,
        RESCUES if reach is None else 0,  # A longer way is followed by the least change anyway.
    )
    objectives = objectives_for(problem, metric, harm)
    solve_and_confirm(solver, objectives, problem.model, confirm=options.confirm)
    if any(solver.rescued):
        problem.remark = "only gradient descent could meet the pins, which may change much else"
    slack.copy_(working.slack[: len(bound)])
    if bound.evaluators.odds.isfinite().any() and not is_half(problem.model):
        wide.slack(working.pins)  # Their odds may be those of a step that was not taken.
    if harm and harm.withheld is not None:
        problem.estimate = Estimate(len(harm.withheld), int(harm.withheld.sum()))
    if start:
        with widened(problem.model):
            varied, right = start.survival()
        problem.survival = Survival(varied, right) if varied else None
    if len(unseen):
        bound.progress.stage("running unseen variations", len(unseen))
        slack = unseen.slack(torch.arange(len(unseen)), unseen.native)
        problem.survival = Survival(len(unseen), int((slack > 0).sum()))


def _start(
    problem: Problem, metric: Any, holds: Tensor, reference: Any, reach: float
) -> Start | None:
    """Let the kind of pin change the weights first, if it knows how."""
    bound, tuned = problem.bound, list(problem.tuned.values())
    given = metric, bound.evaluators, problem.wanted, holds, reference, bound.progress, reach
    with widened(problem.model):
        if not (start := problem.defaults.start(*given)):
            return None
        point = read(tuned)
    write(tuned, rounded(point, tuned))
    problem.remark = start.remark
    return start


def objectives_for(problem: Problem, metric: Metric, harm: LeastHarm | None) -> list[Objective]:
    first: list[Objective] = [harm] if harm else []
    return [*first, LeastChange(metric), *([Shrink()] if problem.options.shrink else [])]
