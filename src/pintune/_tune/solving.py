"""Solve a problem by Gauss-Newton steps, from the first look at the pins to commit or rollback."""

from contextlib import nullcontext
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pintune._jacobian.linearise import Lineariser
from pintune._jacobian.metric import Metric
from pintune._jacobian.tape import Tape
from pintune._model.kernels import quick_products
from pintune._model.precision import is_half, solvers_view
from pintune._model.reuse import reusing
from pintune._model.state import borrowed, read, write
from pintune._pins.base import Pins
from pintune._pins.clashes import equal_targets
from pintune._pins.twins import with_twins
from pintune._progress import Progress
from pintune._solver.confirm import solve_and_confirm
from pintune._solver.goals import Goals
from pintune._solver.outcome import Reason, Stuck
from pintune._solver.solve import Solver
from pintune._solver.working import WorkingSet
from pintune._tune.distributed import Processes, assembled
from pintune._tune.holdout import Perplexity, VariationScore
from pintune._tune.link import LinkLost, excused
from pintune._tune.memo import recall, remember
from pintune._tune.methods.base import Attempt, Method, Reference
from pintune._tune.options import Options
from pintune._tune.problem import Problem
from pintune._tune.result import Result, TuningError
from pintune._tune.variations import bind_variations

UNCHANGED = "The model is unchanged."
RESCUES = 3


def solve(
    model: nn.Module,
    learn: Pins,
    keep: Pins,
    options: Options,
    method: Method,
    *,
    check: bool = True,
    confirm: bool = True,
) -> Result:
    """Without ``confirm``, it is up to the caller to run every pin on the whole model."""
    with excused(options.distributed):
        problem = Problem(model, learn, keep, options, method.parameters)
    try:
        with problem.undone_on_error():
            slack = _among_processes(problem, method, confirm)
            result = problem.solved()
            if not options.distributed:
                remember(result, problem.bound, problem.wanted, slack)
            return result
    except TuningError as error:
        if check or error.result is None:
            raise
        return error.result


def _among_processes(problem: Problem, method: Method, confirm: bool) -> Tensor:
    try:
        with (
            assembled(problem.options.distributed) as processes,
            borrowed(problem.model, list(problem.tuned.values())),
            Progress(problem.options.progress if processes.leads else False) as bar,
            reusing(problem.model, problem.tuned.values(), problem.budget.cache),
        ):
            problem.bind(bar, processes)
            return _tune(problem, processes, method, confirm)
    except LinkLost as lost:
        result = problem.failed(Reason.PROCESS_LOST, f"{lost} {UNCHANGED}")
        raise TuningError(result.message, result) from None


def _tune(problem: Problem, processes: Processes, method: Method, confirm: bool) -> Tensor:
    """Returns the slack that the pins end with."""
    bound, unseen = problem.bound, problem.unseen
    reference, half = method.ordinary(problem), is_half(problem.model)
    with solvers_view(problem.model):
        bound.evaluators.add_caches()
        if not half:
            unseen.evaluators.add_caches()
            unseen.evaluators.hasten()
    slack = problem.look(_first_slack(problem, half))
    unseen.require_sound(torch.arange(len(unseen)), problem.unseen_before)

    def work() -> None:
        with reference.measured():
            _minimise(problem, method, slack, reference, confirm)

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
    # With nothing to fix, this look is also the last, and must be real.
    if fixing := bool((fixes <= 0).any()):
        bound.evaluators.hasten()
        if not problem.options.distributed:
            slack = recall(problem.model, bound, problem.keep)
    slack[:learned] = fixes
    unknown = pins[slack.isnan()]
    bound.progress.stage("reading the pins", len(unknown))
    with quick_products(problem.model) if fixing and not half else nullcontext():
        slack[unknown] = bound.slack(unknown, runtime)
    return slack


def _minimise(
    problem: Problem, method: Method, slack: Tensor, reference: Reference, confirm: bool
) -> None:
    """Brings ``slack`` up to date. The least change may succeed where a longer way fails."""
    try:
        _attempt(problem, method, slack, reference, confirm)
    except Stuck as stuck:
        too_coarse = stuck.reason is Reason.NOT_CONFIRMED and problem.options.runtimes
        # A change that was worth a remark may be what a coarse runtime can't follow.
        hopeless = too_coarse and not problem.remark
        if method.fallback is None or stuck.reason is Reason.ROW_LIMIT or hopeless:
            raise
        stuck.__traceback__ = None  # It holds the last Jacobian.
        problem.roll_back()
        problem.history.clear()
        problem.remark = "only the least change could meet the pins, so it may not carry over"
        _attempt(problem, method.fallback, slack, reference, confirm)


def _attempt(
    problem: Problem, method: Method, slack: Tensor, reference: Reference, confirm: bool
) -> None:
    bound, now = problem.bound, slack
    if method.distillation:
        rounding = problem.options.storage(parameters := method.stepped(problem))
        with solvers_view(problem.model):
            method.distillation.teach(bound.evaluators.runner, parameters, bound.progress)
            point = read(parameters)
        write(parameters, rounding(point))
        with solvers_view(problem.model):
            now = bound.slack(torch.arange(len(bound)))
    working = _working_set(problem, now, method.headroom)
    always = method.shrink or method.distillation or bound.served
    if not (len(working.pins) or (always and len(working.wanted))):
        return
    ordinary, rescues = reference.read(), 0 if method.fallback else RESCUES  # That will have them.
    with method.begun(problem, slack[problem.wanted] > 0, ordinary) as rest:
        if rest is not method:
            with solvers_view(problem.model):
                working.restart()
        stepped = [*problem.tuned.values()] if rest is method else rest.stepped(problem)
        with problem.tuning_only(stepped):
            _steps(problem, rest, working, ordinary, rescues, confirm)
    slack.copy_(working.slack[: len(bound)])


def _steps(
    problem: Problem,
    method: Method,
    working: WorkingSet,
    ordinary: Any,
    rescues: int,
    confirm: bool,
) -> None:
    bound, holds, parameters = (
        problem.bound,
        working.slack[problem.wanted] > 0,
        method.stepped(problem),
    )
    seen, unseen = bind_variations(method.variations, bound, problem.fixes(holds))
    attempt = Attempt(problem, working, parameters, holds, ordinary, seen.evaluators.each)
    with solvers_view(problem.model):
        tape, metric = Tape.of(parameters, close=bool(working.goals.banded.any())), Metric()
        if method.metric == "whitened":
            metric = problem.budget.fitting(partial(method.whitened, attempt))
        seen.evaluators.add_caches()
        seen.evaluators.hasten()
    with method.objectives(attempt, metric) as objectives:
        linearise = Lineariser(working.bound.evaluators, tape, metric, problem.budget)
        solver = Solver(working, linearise, problem.began, problem.history, rescues)
        solve_and_confirm(
            solver, objectives, problem.model, problem.options.storage, confirm=confirm
        )
        if any(solver.rescued):
            problem.remark = "only gradient descent could meet the pins, which may change much else"
        if bound.evaluators.odds.isfinite().any() and not is_half(problem.model):
            working.bound.slack(working.pins)  # Their odds may be those of a step not taken.
    if len(unseen):
        bound.progress.stage("running unseen variations", len(unseen))
        right = unseen.slack(torch.arange(len(unseen)), unseen.native) > 0
        problem.variations = VariationScore(len(unseen), int(right.sum()))


def _working_set(problem: Problem, slack: Tensor, headroom: float | None) -> WorkingSet:
    bound, wanted = problem.bound, problem.wanted
    if not problem.options.distributed:
        with solvers_view(problem.model):
            bound, wanted, slack = with_twins(bound, wanted, slack)
    goals = Goals.of(bound, slack, headroom)
    working = WorkingSet(bound, wanted, slack, goals, problem.budget.most_rows)
    working.start()
    return working
