"""One protected run of training, from the first look at the pins to its ``Result``."""

import time
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pintune._errors import ConflictError
from pintune._files import FilePath
from pintune._inputs.numbering import Numbering
from pintune._language.defaults import tuned_for
from pintune._model import parameters
from pintune._model.budget import Budget
from pintune._model.calling import Caller
from pintune._model.feed import Runner
from pintune._model.snapshot import Snapshot
from pintune._model.state import borrowed, finish
from pintune._pins.base import Pins, PinSet, as_sets
from pintune._pins.board import Board, named
from pintune._pins.clashes import find_clashes
from pintune._progress import Progress
from pintune._protect import checkpoint
from pintune._protect.drills import first_look
from pintune._protect.keeper import Keeper
from pintune._protect.watch import Diverged, Watch, as_served
from pintune._solver.outcome import Iteration, Status
from pintune._tune.options import Options
from pintune._tune.patch import Patch
from pintune._tune.repair import repair
from pintune._tune.result import Holdout, Result

ROLLED_BACK = "The model is as it was; the trained weights are in result.candidate."
# A repair costs two sweeps of its pins, and a check one. So where a sweep is this many
# multiply-adds, the tightest share of the pins is repaired first, and the rest mostly just checked.
COSTLY_SWEEP, TIGHTEST = 1e11, 1 / 8


class Run:
    """Only ``close`` and ``roll_back`` change the model. The other endings just describe it."""

    def __init__(self, model: nn.Module, keep: Pins, options: Options) -> None:
        self._began = time.perf_counter()
        self._model, self._options = model, options
        self._keep = as_sets(keep, "keep")
        # The last check would refuse these, and only after all the training.
        Budget(options.memory).require_room(sum(map(len, self._keep)))
        with borrowed(model):  # It refuses what isn't a model with weights.
            parameters.require_finite(model)
        self._chosen = tuned_for(model, options.params, self._keep)
        self._snapshot = snapshot = Snapshot(model)
        if options.resume is None:
            self.keeper = self._first_look()
            return
        # Which pins count, and what rehearsal aims at, is a matter of the weights before training.
        saved = checkpoint.load(options.resume, snapshot, self._keep)
        present = {name: snapshot.values[name] for name in saved.original}
        try:
            snapshot.write(saved.original)
            self.keeper = self._first_look()
        finally:
            finish(partial(snapshot.write, present))
        snapshot.values |= saved.original
        self.keeper.watch.slack = saved.slack
        self.keeper.resume(saved.state)

    def save(self, path: FilePath) -> None:
        checkpoint.save(path, self._snapshot, self.keeper, self._keep)

    def roll_back(self) -> None:
        finish(self._snapshot.restore)

    def close(self) -> Result:
        """Check every pin, and repair those that are broken."""
        model, watch, options = self._model, self.keeper.watch, self._options
        self._snapshot.require_same_layout()
        history: tuple[Iteration, ...] = ()
        held = self._holding()
        try:
            self.keeper.require_finite({name for name, _ in model.named_parameters()})
            if held:
                with as_served(model):
                    history = self._mend_tightest()
                    repaired = self._repair(held)
                if not repaired.ok:
                    return self._unrepaired(repaired)
                history += repaired.history
        except Diverged as cause:
            return self.diverged(cause)
        stored = model.state_dict().keys()
        before = {name: old for name, old in self._snapshot.changed().items() if name in stored}
        with as_served(model), Progress(options.progress) as bar:
            holdout = Holdout._of(self._unseen, self._right_before, self._right(bar))
        message = (
            f"{len(watch.held):,} kept through {self.keeper.steps:,} training steps, "
            "all checked on the model"
        )
        if not before:
            message += "; no weight of this model changed"
        return self._result(
            Status.SOLVED,
            message,
            patch=Patch._between(before, model),
            history=history,
            holdout=holdout,
            kept=len(watch.held),
        )

    def diverged(self, cause: Diverged) -> Result:
        message = (
            f"training diverged after {self.keeper.steps:,} steps: {cause}. Lower the learning "
            f"rate, clip the gradients, or look for NaN in the data. {ROLLED_BACK}"
        )
        candidate = self.keeper.last_finite or self._snapshot.state_dict()
        return self._result(Status.STALLED, message, candidate=candidate)

    def interrupted(self, error: BaseException) -> Result:
        message = f"{type(error).__name__} after {self.keeper.steps:,} steps. {ROLLED_BACK}"
        return self._result(Status.INTERRUPTED, message, candidate=self._snapshot.state_dict())

    def _first_look(self) -> Keeper:
        model, options, budget = self._model, self._options, Budget(self._options.memory)
        with as_served(model), Progress(options.progress) as bar:
            runner = Runner(Caller(model, options.forward), budget)
            board = Board(runner, named("keep", self._keep), bar)
            self._unseen = Board(runner, named("holdout", as_sets(options.holdout, "holdout")), bar)
            self._refuse_clashes(board, runner.call.dtype)
            bar.stage("reading the pins", len(board))
            slack, drills = first_look(board)
            board.require_sound(torch.arange(len(board)), slack)
            self._right_before = self._right(bar)
        board.progress = Progress()
        self._held = slack > 0
        if len(board) and not self._held.any():
            warnings.warn("none of the pins holds now, so none is protected", stacklevel=5)
        return Keeper(
            self._snapshot,
            Watch(board, slack),
            drills,
            named=None if options.params is None else self._chosen,
            usual=self._chosen,
            rehearse=options.rehearse,
            budget=budget,
        )

    def _refuse_clashes(self, board: Board, dtype: torch.dtype) -> None:
        if (clashes := find_clashes(board, 0, replace=False, dtype=dtype)).conflicts:
            pairs = torch.tensor(clashes.conflicts)
            message = f"{clashes.describe(board)} Remove one of them."
            at_fault = list(dict.fromkeys(board.refs(pairs.flatten())))
            raise ConflictError(message, Result(Status.CONFLICT, message, (), conflicts=at_fault))

    def _right(self, bar: Progress) -> Tensor:
        self._unseen.progress = bar
        bar.stage("scoring the held-out set", len(self._unseen))
        return self._unseen.slack(torch.arange(len(self._unseen)), real=True) > 0

    def _holding(self) -> tuple[PinSet, ...]:
        watch = self.keeper.watch
        return tuple(pins for pins, _ in watch.board.subsets(watch.held))

    def _mend_tightest(self) -> tuple[Iteration, ...]:
        """A failure changes nothing, and is left for the repair of all pins to explain."""
        watch = self.keeper.watch
        count = int(TIGHTEST * len(watch.held))
        if not count or watch.work[watch.held].sum() < COSTLY_SWEEP:
            return ()
        subsets = watch.board.subsets(watch.tightest(watch.held, count).sort().values)
        result = self._repair(tuple(pins for pins, _ in subsets))
        return result.history if result.ok else ()

    def _repair(self, held: tuple[PinSet, ...]) -> Result:
        """With the usual few of the trained parameters if they can do it, and else with all."""
        options, choices = self._options, [list(self._chosen)]
        request = Options(forward=options.forward, progress=options.progress, memory=options.memory)
        if options.params is None:
            changed = self._snapshot.changed()
            trained = [name for name, _ in self._model.named_parameters() if name in changed]
            if trained:
                choices = [[name for name in trained if name in self._chosen], trained]
        try:
            return repair(self._model, held, choices, request)
        except ValueError:
            # The pins were sound at the start. Unless their outputs are lost, the cause is another.
            watch = self.keeper.watch
            watch.note(watch.held, watch.board.slack(watch.held))
            raise

    def _unrepaired(self, failed: Result) -> Result:
        watch = self.keeper.watch
        pins = watch.held[Numbering(list(map(len, self._holding()))).items(failed.conflicts)]
        message = (
            f"training broke pins, and no repair was found for {watch.board.describe(pins)}. "
            "Train with a lower learning rate, call guard.step() after every step, or let the "
            f"guard change more with params=. {ROLLED_BACK}"
        )
        result = self._result(failed.status, message, candidate=self._snapshot.state_dict())
        return replace(result, history=failed.history, conflicts=watch.board.refs(pins))

    def _result(self, status: Status, message: str, **more: Any) -> Result:
        skipped = self.keeper.watch.board.refs((~self._held).nonzero()[:, 0])
        seconds = time.perf_counter() - self._began
        return Result(status, message, self._holding(), skipped=skipped, seconds=seconds, **more)
