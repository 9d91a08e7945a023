"""One call to ``tune``, from the first look at the pins to commit or rollback."""

import time
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pintune._errors import ConflictError, TuningError
from pintune._jacobian.linearise import Lineariser
from pintune._jacobian.metric import Metric
from pintune._jacobian.tape import Tape
from pintune._language.completions import Completions
from pintune._language.defaults import Effort, tuned_for
from pintune._model import parameters
from pintune._model.budget import Budget
from pintune._model.calling import Caller
from pintune._model.feed import Runner
from pintune._model.language import BARELY, decodes_plainly
from pintune._model.precision import is_half, widened
from pintune._model.state import borrowed, finish, read, write
from pintune._pins.base import PinRef, Pins, PinSet, as_sets
from pintune._pins.board import Board, named
from pintune._pins.clashes import equal_targets, find_clashes
from pintune._progress import Progress
from pintune._solver.confirm import solve_and_confirm
from pintune._solver.goals import Goals
from pintune._solver.outcome import Iteration, Reason, Status, Stuck
from pintune._solver.solve import Solver
from pintune._solver.working import WorkingSet
from pintune._tune.distributed import Team, assembled
from pintune._tune.link import LinkLost
from pintune._tune.memo import recall, remember
from pintune._tune.metrics import SampleMetric, TextMetric
from pintune._tune.options import Options
from pintune._tune.patch import Patch
from pintune._tune.result import Holdout, Result


class Job:
    def __init__(self, model: nn.Module, learn: Pins, keep: Pins, request: Options) -> None:
        self.began = time.perf_counter()
        self.model, self.request = model, request
        self.budget = Budget(request.memory)
        self.learn, self.keep = as_sets(learn, "learn"), as_sets(keep, "keep")
        self.holdout = as_sets(request.holdout, "holdout")
        self.effort = Effort.of(self.learn + self.keep)
        self.learned = sum(map(len, self.learn))
        self.budget.require_room(self.learned + sum(map(len, self.keep)))
        self.tuned = tuned_for(model, request.params, self.learn + self.keep)
        self.parameters = list(self.tuned.values())
        parameters.require_finite(model)
        self.original = read(self.parameters)
        self.history: list[Iteration] = []
        self.replaced = torch.arange(0)
        self._skipped: list[PinRef] = []

    def run(self, *, check: bool) -> Result:
        roll_back = partial(write, self.parameters, self.original)
        try:
            return self._success(self._with_team())
        except TuningError as error:
            finish(roll_back)
            if check or error.result is None:
                raise
            return error.result
        except BaseException:
            finish(roll_back)
            raise

    def _with_team(self) -> Holdout | None:
        request = self.request
        try:
            with (
                assembled(request.distributed) as team,
                borrowed(self.model, self.parameters),
                Progress(request.progress if team.leads else False) as bar,
            ):
                options = list(self.tuned), request.replace, len(self.learn), len(self.keep)
                team.require_same(self.model, self.learn + self.keep + self.holdout, options)
                return self._tune(team, bar)
        except LinkLost as lost:
            result = self._failure(Reason.PROCESS_LOST, str(lost), [], ())
            raise TuningError(result.message, result) from None

    def _tune(self, team: Team, bar: Progress) -> Holdout | None:
        request = self.request
        runner = Runner(Caller(self.model, request.forward), self.budget)
        sets = named("learn", self.learn) | named("keep", self.keep)
        board = self.board = team.board(runner, sets, bar)
        unseen = team.board(runner, named("holdout", self.holdout), bar)
        try:
            source: SampleMetric | TextMetric = (
                TextMetric(runner, board, request.reference, self.effort)
                if self.effort
                else SampleMetric(runner, board, request.reference)
            )
        except ValueError as error:
            raise ValueError(f"reference: {error}") from error
        self._refuse_clashes(runner.call.dtype)
        half = is_half(self.model)
        with widened(self.model):
            board.feeds.add_caches(runner)
            if not half:
                unseen.feeds.add_caches(runner)
        slack, everyone = self._first_look(real=half), torch.arange(len(unseen))
        before = _sound_slack(unseen, everyone, "reading the held-out set", real=half) > 0
        working = self._working_set(slack)
        try:
            team.solve(partial(self._solve, working, source), self.parameters, self.history)
        except Stuck as stuck:
            raise self._no_solution(stuck) from None
        self.slack = working.slack
        bar.stage("scoring the held-out set", len(unseen))
        after = unseen.slack(everyone, real=unseen.decodes or not board.feeds.cached) > 0
        return Holdout._of(unseen, before, after)

    def _first_look(self, *, real: bool) -> Tensor:
        board, stage = self.board, "reading the pins"
        pins = torch.arange(len(board))
        if self.request.distributed or not any(own._memo for own in self.keep):
            if board.decodes and not real and decodes_plainly(self.model):
                return self._teacher_forced_look(pins, stage)
            return _sound_slack(board, pins, stage, real=real)
        fixes = _sound_slack(board, pins[: self.learned], stage, real=real)
        # With nothing to fix, this look is also the last, and has to be a real one.
        slack = recall(self.model, board, self.keep if (fixes <= 0).any() else [])
        slack[: self.learned] = fixes
        unknown = pins[slack.isnan()]
        slack[unknown] = _sound_slack(board, unknown, stage, real=real)
        return slack

    def _teacher_forced_look(self, pins: Tensor, stage: str) -> Tensor:
        """It runs in fuller batches than decoding, which has the last word after any change."""
        board = self.board
        board.progress.stage(stage, len(pins))
        slack = board.require_sound(pins, board.slack(pins))
        if (slack[: self.learned] <= 0).any():
            noise = max(traits.noise for traits in board.traits)
            pins = pins[(pins >= self.learned) & (slack.abs() <= 4 * noise)]
        slack[pins] = _sound_slack(board, pins, stage, real=True)
        return slack

    def _forgiving(self, slack: Tensor) -> Tensor:
        """A recorded near-tie may fall the other way in another batch. It is kept, and mended."""
        sets = zip(self.board.sets, self.board.traits, strict=True)
        noise = self.board.spread(
            [t.noise * (isinstance(pins, Completions) and pins.recorded) for pins, t in sets]
        )
        return slack.masked_fill((slack <= 0) & (slack > -2 * noise), BARELY)

    def _working_set(self, slack: Tensor) -> WorkingSet:
        pins, slack = torch.arange(len(slack)), self._forgiving(slack)
        staying = ~torch.isin(pins, self.replaced)
        left_out = pins[staying & (slack <= 0) & (pins >= self.learned)]
        self._skipped = self.board.refs(left_out, len(self.learn))
        self.wanted = pins[staying & ((slack > 0) | (pins < self.learned))]
        goals = Goals.of(self.board, slack, self.request.headroom)
        return WorkingSet(self.board, self.wanted, slack, goals, self.budget.most_rows)

    def _refuse_clashes(self, dtype: torch.dtype) -> None:
        board = self.board
        clashes = find_clashes(board, self.learned, replace=self.request.replace, dtype=dtype)
        self.replaced = torch.tensor(clashes.replaced, dtype=torch.long)
        if not clashes.conflicts:
            return
        pairs = torch.tensor(clashes.conflicts)
        advice = "Remove one of them"
        if pairs[0, 0] < self.learned <= pairs[0, 1]:
            advice += ", or pass replace=True to let the new answer win"
        message = f"{clashes.describe(board)} {advice}."
        result = self._failure(Reason.TWO_ANSWERS, message, board.refs(pairs.flatten()), ())
        raise ConflictError(result.message, result)

    def _solve(self, working: WorkingSet, source: SampleMetric | TextMetric) -> None:
        working.start()
        if not (len(working.pins) or (self.request.shrink and len(working.wanted))):
            return
        with widened(self.model):
            tape = Tape.of(self.parameters, close=bool(working.goals.limit.isfinite().any()))
            measure = partial(source.measure, self.parameters, working)
            metric = self.budget.fitting(measure) if self.request.metric == "whitened" else Metric()
            linearise = Lineariser(self.board.feeds, tape, metric, self.budget)
        solver = Solver(working, linearise, self.began, self.history)
        shrink, confirm = self.request.shrink, self.request.confirm
        solve_and_confirm(solver, self.model, shrink=shrink, confirm=confirm)

    def _no_solution(self, stuck: Stuck) -> TuningError:
        message = f"no solution for {self.board.describe(stuck.pins)}: {stuck}"
        if (pair := equal_targets(self.board, stuck.pins)) is not None:
            message += (
                f" Two have equal targets ({self.board.describe(pair)}), which an invertible "
                "model, such as a flow with fixed end-points, can't give to different inputs."
            )
        kept = tuple(pins for pins, _ in self.board.subsets(self.wanted[self.learned :]))
        result = self._failure(stuck.reason, message, self.board.refs(stuck.pins), kept)
        return TuningError(result.message, result)

    def _result(
        self, status: Status, message: str, pins: tuple[PinSet, ...], **more: Any
    ) -> Result:
        return Result(
            status,
            message,
            pins,
            history=tuple(self.history),
            skipped=self._skipped,
            seconds=time.perf_counter() - self.began,
            **more,
        )

    def _success(self, holdout: Holdout | None) -> Result:
        patch = Patch._between(dict(zip(self.tuned, self.original, strict=True)), self.model)
        holding = list(self.board.subsets(self.wanted))
        for pins, numbers in () if self.request.distributed else holding:
            remember(pins, numbers, self.board, self.slack, patch)
        kept = len(self.wanted) - self.learned
        return self._result(
            Status.SOLVED,
            f"{self.learned:,} learned and {kept:,} kept, all checked on the model",
            tuple(pins for pins, _ in holding),
            patch=patch,
            holdout=holdout,
            learned=self.learned,
            kept=kept,
            replaced=self.board.refs(self.replaced, len(self.learn)),
        )

    def _failure(
        self, reason: Reason, message: str, at_fault: list[PinRef], pins: tuple[PinSet, ...]
    ) -> Result:
        tuned = set(self.parameters)
        candidate = {
            name: value.detach().clone() if value in tuned else value.detach()
            for name, value in self.model.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor)
        }
        conflicts = list(dict.fromkeys(at_fault))
        message += " The model is unchanged."
        return self._result(
            reason.status, message, pins, reason=reason, candidate=candidate, conflicts=conflicts
        )


def _sound_slack(board: Board, pins: Tensor, stage: str, *, real: bool) -> Tensor:
    board.progress.stage(stage, len(pins))
    return board.require_sound(pins, board.slack(pins, real=real or board.decodes))
