"""One call to ``tune``, from the first look at the pins to commit or rollback."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pintune._api.metrics import SampleMetric, TextMetric
from pintune._api.patch import Patch
from pintune._api.result import Holdout, Result
from pintune._errors import ConflictError, TuningError
from pintune._jacobian.linearise import Lineariser
from pintune._jacobian.metric import Metric
from pintune._jacobian.tape import Tape
from pintune._model import parameters
from pintune._model.budget import DEFAULT_BYTES, Budget
from pintune._model.calling import Caller, Forward
from pintune._model.feed import Runner
from pintune._model.precision import is_half, widened
from pintune._model.state import borrowed, finish, read, write
from pintune._pins.base import PinRef, Pins, PinSet, as_sets
from pintune._pins.board import Board, named
from pintune._pins.clashes import equal_targets, find_clashes
from pintune._pins.completions import Completions
from pintune._progress import Progress
from pintune._solver.confirm import solve_and_confirm
from pintune._solver.goals import Goals
from pintune._solver.outcome import Iteration, Status, Stuck
from pintune._solver.solve import Solver
from pintune._solver.working import WorkingSet

METRICS = ("whitened", "euclidean")


@dataclass(frozen=True)
class Request:
    """The options of ``tune``."""

    params: str | Iterable[str] | None = None
    metric: str = "whitened"
    holdout: Pins = None
    reference: Any = None
    replace: bool = False
    forward: Forward | None = None
    progress: bool | None = None
    headroom: float | None = None
    shrink: bool = False
    memory: int = DEFAULT_BYTES
    confirm: bool = True

    def __post_init__(self) -> None:
        if self.metric not in METRICS:
            raise ValueError(f"metric must be one of {METRICS}, not {self.metric!r}")
        if self.headroom is not None and not 0 <= self.headroom < math.inf:
            raise ValueError(f"headroom must be zero or a positive number, not {self.headroom}")


class Job:
    def __init__(self, model: nn.Module, learn: Pins, keep: Pins, request: Request) -> None:
        self.began = time.perf_counter()
        self.model, self.request = model, request
        self.budget = Budget(request.memory)
        self.learn, self.keep = as_sets(learn, "learn"), as_sets(keep, "keep")
        self.holdout = as_sets(request.holdout, "holdout")
        self.language = any(isinstance(pins, Completions) for pins in self.learn + self.keep)
        self.learned = sum(map(len, self.learn))
        self.tuned = parameters.choose(model, request.params, language=self.language)
        self.parameters = list(self.tuned.values())
        parameters.require_finite(model)
        self.original = read(self.parameters)
        self.history: list[Iteration] = []
        self.skipped = self.replaced = torch.arange(0)

    def run(self, *, check: bool) -> Result:
        roll_back = partial(write, self.parameters, self.original)
        try:
            with borrowed(self.model, self.parameters), Progress(self.request.progress) as bar:
                holdout = self._tune(bar)
            return self._success(holdout)
        except TuningError as error:
            finish(roll_back)
            if check or error.result is None:
                raise
            return error.result
        except BaseException:
            finish(roll_back)
            raise

    def _tune(self, bar: Progress) -> Holdout | None:
        request = self.request
        runner = Runner(Caller(self.model, request.forward), self.budget)
        board = self.board = Board(
            runner, named("learn", self.learn) | named("keep", self.keep), bar
        )
        unseen = Board(runner, named("holdout", self.holdout), bar)
        try:
            source = (TextMetric if self.language else SampleMetric)(
                runner, board, request.reference
            )
        except ValueError as error:
            raise ValueError(f"reference: {error}") from error
        self._refuse_clashes(runner.call.dtype)
        half = is_half(self.model)
        with widened(self.model):
            for feed in board.feeds.feeds + unseen.feeds.feeds * (not half):
                runner.add_cache(feed)
        slack = self._first_look(board, "reading the pins", real=half)
        before = self._first_look(unseen, "reading the held-out set", real=half) > 0
        pins = torch.arange(len(board))
        staying = ~torch.isin(pins, self.replaced)
        self.skipped = pins[staying & (slack <= 0) & (pins >= self.learned)]
        wanted = pins[staying & ((slack > 0) | (pins < self.learned))]
        goals = Goals.of(board, slack, request.headroom)
        working = WorkingSet(board, wanted, slack, goals, self.budget.rows)
        working.start()
        if len(working.pins) or (request.shrink and len(wanted)):
            self._solve(working, source)
        if not len(unseen):
            return None
        bar.stage("scoring the held-out set", len(unseen))
        everyone = torch.arange(len(unseen))
        after = unseen.slack(everyone, real=unseen.decodes or not board.feeds.cached) > 0
        flips = unseen.refs(everyone[before & ~after]), unseen.refs(everyone[after & ~before])
        return Holdout(
            len(unseen), before.double().mean().item(), after.double().mean().item(), *flips
        )

    def _refuse_clashes(self, dtype: torch.dtype) -> None:
        board = self.board
        clashes = find_clashes(board, self.learned, replace=self.request.replace, dtype=dtype)
        self.replaced = torch.tensor(clashes.replaced, dtype=torch.long)
        if not clashes.conflicts:
            return
        pairs = torch.tensor(clashes.conflicts)
        first, second = (board.describe(pin[None]) for pin in pairs[0])
        more = f" ({len(pairs) - 1:,} more pairs do too)" if len(pairs) > 1 else ""
        advice = "Remove one of them"
        if pairs[0, 0] < self.learned <= pairs[0, 1]:
            advice += ", or pass replace=True to let the new answer win"
        message = f"{first} and {second} give one input two answers{more}. {advice}."
        result = self._failure(Status.CONFLICT, message, pairs.flatten(), ())
        raise ConflictError(result.message, result)

    def _first_look(self, board: Board, stage: str, *, real: bool) -> Tensor:
        pins = torch.arange(len(board))
        board.progress.stage(stage, len(board))
        slack = board.slack(pins, real=real or board.decodes)
        if len(bad := pins[slack == -math.inf]):
            raise ValueError(f"the model's output is NaN or infinite for {board.describe(bad)}")
        return slack

    def _solve(self, working: WorkingSet, source: SampleMetric | TextMetric) -> None:
        with widened(self.model):
            # Close tolerances need all the rank that the Gram matrix has.
            wide = working.goals.limit.isfinite().any() or self.parameters[0].dtype == torch.float64
            wide = wide and self.parameters[0].device.type != "mps"
            tape = Tape(self.parameters, torch.float64 if wide else torch.float32)
            plain = self.request.metric == "euclidean"
            metric = Metric() if plain else source.measure(self.parameters, working)
            linearise = Lineariser(self.board.feeds, tape, metric, self.budget)
        solver = Solver(working, linearise, self.began, self.history)
        try:
            solve_and_confirm(
                solver, self.model, shrink=self.request.shrink, confirm=self.request.confirm
            )
        except Stuck as stuck:
            message = f"no solution for {self.board.describe(stuck.pins)}: {stuck}"
            if (pair := equal_targets(self.board, stuck.pins)) is not None:
                message += (
                    f" Two have equal targets ({self.board.describe(pair)}), which an invertible "
                    "model, such as a flow with fixed end-points, can't give to different inputs."
                )
            result = self._failure(stuck.status, message, stuck.pins, self._holding(self.keep))
            raise TuningError(result.message, result) from None

    def _holding(self, sets: list[PinSet]) -> tuple[PinSet, ...]:
        """The last ``sets`` of the board, less the pins that were left out."""
        gone = torch.cat([self.skipped, self.replaced])
        stays = ~torch.isin(torch.arange(len(self.board)), gone)
        parts = zip(self.board.sets, stays.split(self.board.numbering.sizes), strict=True)
        holding = [(pins if mask.all() else pins[mask]) for pins, mask in parts]
        first = len(holding) - sum(len(pins) > 0 for pins in sets)
        return tuple(pins for pins in holding[first:] if len(pins))

    def _in_keep(self, pins: Tensor) -> list[PinRef]:
        return [PinRef(ref.set - len(self.learn), ref.row) for ref in self.board.refs(pins)]

    def _result(
        self, status: Status, message: str, pins: tuple[PinSet, ...], **more: Any
    ) -> Result:
        return Result(
            status,
            message,
            pins,
            history=tuple(self.history),
            skipped=self._in_keep(self.skipped),
            seconds=time.perf_counter() - self.began,
            **more,
        )

    def _success(self, holdout: Holdout | None) -> Result:
        pins = self._holding(self.learn + self.keep)
        kept = sum(map(len, pins)) - self.learned
        return self._result(
            Status.SOLVED,
            f"{self.learned:,} learned and {kept:,} kept, all checked on the model",
            pins,
            patch=Patch._between(dict(zip(self.tuned, self.original, strict=True)), self.model),
            holdout=holdout,
            learned=self.learned,
            kept=kept,
            replaced=self._in_keep(self.replaced),
        )

    def _failure(
        self, status: Status, message: str, at_fault: Tensor, pins: tuple[PinSet, ...]
    ) -> Result:
        tuned = set(self.parameters)
        candidate = {
            name: value.detach().clone() if value in tuned else value.detach()
            for name, value in self.model.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor)
        }
        conflicts = list(dict.fromkeys(self.board.refs(at_fault)))
        message += " The model is unchanged."
        return self._result(status, message, pins, candidate=candidate, conflicts=conflicts)
