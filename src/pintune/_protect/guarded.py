"""Training under a guard, from the first look at the pins to its ``Result``."""

import math
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import astuple, dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.jit import ScriptModule

from pintune._checks import require_whole
from pintune._files import FilePath
from pintune._model.state import borrowed, finish
from pintune._pins.bound import BoundPins
from pintune._progress import Progress
from pintune._protect import checkpoint
from pintune._protect.anchors import anchor_of
from pintune._protect.corrector import Corrector
from pintune._protect.monitor import Diverged, Monitor
from pintune._protect.recent import MOST_SAMPLES, Recent
from pintune._protect.repair import mend_sparing, repair
from pintune._protect.team import Team
from pintune._solver.outcome import Iteration, Reason, Stuck
from pintune._tune.distributed import assembled
from pintune._tune.link import LinkLost
from pintune._tune.problem import Problem
from pintune._tune.result import Result

ROLLED_BACK = "The model is as it was; the trained weights are in result.candidate."
# A repair costs two sweeps of its pins, and a check one. So where a sweep is this many
# multiply-adds, the tightest share of the pins is repaired first, and the rest mostly just checked.
COSTLY_SWEEP, TIGHTEST = 1e11, 1 / 8
MOST_VALUES = 2**26  # Of one set. Beyond that, only each pin's slack is remembered.


@dataclass(frozen=True)
class GuardConfig:
    """``protect`` documents the fields."""

    rehearse: int | None = None
    resume: FilePath | None = None

    def __post_init__(self) -> None:
        require_whole("rehearse", self.rehearse, 0)


class GuardedTraining:
    """Only ``close`` changes the model. The other endings just describe it."""

    def __init__(self, problem: Problem, team: Team, config: GuardConfig) -> None:
        self.problem, self.team, self._config = problem, team, config
        batches = []
        if config.resume is None:
            self.corrector = self._first_look()
        else:
            batches = self._resume(config.resume).recent
        team.meet("the start")
        self._recent = self._listen()
        if self._recent is not None:
            for batch in batches:
                self._recent.add(batch)

    def save(self, path: FilePath) -> None:
        if self.team.leads:
            batches = [] if self._recent is None else self._recent.batches
            checkpoint.save(path, self.problem.snapshot, self.corrector, self.problem.keep, batches)

    def unheard(self) -> AbstractContextManager[None]:
        """For the guard's own calls of the model, which are not training."""
        return nullcontext() if self._recent is None else self._recent.deaf()

    def stop_listening(self) -> None:
        if self._recent is not None:
            self._recent.remove()

    def close(self) -> Result:
        """Check every pin, and repair those that are broken."""
        problem, monitor, model = self.problem, self.corrector.monitor, self.problem.model
        problem.snapshot.require_same_layout()
        try:
            self.corrector.require_finite({name for name, _ in model.named_parameters()})
            self.team.meet("the end")
            self.team.spread_changes(problem.snapshot)
            steps = self.team.lead("the end", self._mend_gently)
            problem.history += [Iteration(*step) for step in steps]
            self.team.spread_changes(problem.snapshot)
            self.team.spread([monitor.slack])
            with borrowed(model):
                count = int(TIGHTEST * len(monitor.held))
                if count and monitor.work[monitor.held].sum() >= COSTLY_SWEEP:
                    with suppress(Stuck):  # The repair of all pins will explain it.
                        self._repair(monitor.tightest(monitor.held, count).sort().values)
                if len(monitor.held):
                    self._repair(monitor.held)
                with Progress(problem.options.progress) as problem.unseen.progress:
                    problem.score_holdout(judged=False)  # What training costs is its user's choice.
            result = problem.solved(
                f"{len(monitor.held):,} kept through {self.corrector.steps:,} training steps, "
                "all checked on the model"
            )
            self.team.meet("the end")
        except (Diverged, LinkLost) as cause:
            return self.stopped(cause)
        except Stuck as stuck:
            message = (
                "training broke pins, and no repair was found for "
                f"{problem.bound.describe(stuck.pins)}. Train with a lower learning rate, call "
                "guard.step() after every step, or let the guard change more with `params=`. "
            )
            return problem.failed(stuck.reason, message + ROLLED_BACK, stuck.pins)
        if result.patch and not result.patch.names:
            return replace(result, message=f"{result.message}; no weight of this model changed")
        return result

    def stopped(self, cause: Diverged | LinkLost) -> Result:
        if isinstance(cause, LinkLost):
            return self.problem.failed(Reason.PROCESS_LOST, f"{cause} {ROLLED_BACK}")
        message = (
            f"training diverged after {self.corrector.steps:,} steps: {cause}. Lower the learning "
            f"rate, clip the gradients, or look for NaN in the data. {ROLLED_BACK}"
        )
        result = self.problem.failed(Reason.DIVERGED, message)
        return replace(result, candidate=self.corrector.last_finite or result.candidate)

    def interrupted(self, error: BaseException) -> Result:
        message = f"{type(error).__name__} after {self.corrector.steps:,} steps. {ROLLED_BACK}"
        return self.problem.failed(Reason.EXCEPTION, message)

    def _resume(self, path: FilePath) -> checkpoint.GuardState:
        problem, snapshot = self.problem, self.problem.snapshot
        # Which pins count, and what rehearsal aims at, is a matter of the weights before training.
        saved = checkpoint.load(path, snapshot, problem.keep)
        present = {name: snapshot.values[name] for name in saved.original}
        try:
            snapshot.write(saved.original)
            self.corrector = self._first_look()
        finally:
            finish(partial(snapshot.write, present))
        snapshot.values |= saved.original
        self.corrector.monitor.slack = saved.slack
        self.corrector.resume(saved.state)
        return saved

    def _first_look(self) -> Corrector:
        problem = self.problem
        with (
            assembled(problem.options.distributed) as processes,
            borrowed(problem.model),
            Progress(problem.options.progress) as bar,
        ):
            problem.bind(bar, processes)
            bound = problem.bound
            slack, values = _sweep(bound)
            self.team.spread([slack])
            slack = problem.look(slack)
        bound.progress = Progress()
        if len(bound) and not len(problem.wanted):
            raise ValueError(
                "none of the pins holds now, so none could be protected. Check their answers, or "
                "make them hold first, with tune(model, learn=pins)"
            )
        held, parts = bound.subsets(problem.wanted), slack.split(bound.numbering.sizes)
        anchors = [anchor_of(p, values.get(i), parts[i], held) for i, p in enumerate(bound.sets)]
        return Corrector(problem, Monitor(bound, slack), anchors, self.team, self._config.rehearse)

    def _listen(self) -> Recent | None:
        """For a classifier that is cheap to run, and is called as its pins are."""
        problem, monitor = self.problem, self.corrector.monitor
        sets = monitor.bound.subsets(monitor.held)
        like = next((pins for pins in sets if Recent.suits(pins)), None)
        hooked = problem.options.forward is None and not isinstance(problem.model, ScriptModule)
        if like is None or not hooked or not self.team.leads:
            return None
        work = monitor.work[monitor.held]
        cheap = work.sum() + MOST_SAMPLES * work.mean() < COSTLY_SWEEP
        return Recent(problem.model, like) if cheap else None

    def _mend_gently(self) -> list[tuple[float, ...]]:
        """Mend the pins, if that can be done and training's last inputs keep their answers."""
        problem, held, model = self.problem, self.corrector.monitor.held, self.problem.model
        if self._recent is None:
            return []
        with borrowed(model):
            self._look_again()
            if (self.corrector.monitor.slack[held] > 0).all():
                return []
            # Training's inputs were never checked. If they won't do, the plain repair follows.
            with suppress(ValueError):
                if spared := self._recent.answers():
                    names = next(filter(None, self._choices()))
                    return list(map(astuple, mend_sparing(problem, held, spared, names)))
        return []

    def _repair(self, pins: Tensor) -> None:
        try:
            repair(self.problem, pins, self._choices())
        except ValueError:
            # The pins were sound at the start. Unless their outputs are lost, the cause is another.
            self._look_again()
            raise

    def _choices(self) -> list[list[str]]:
        """The usual few of the trained parameters, and if those can't do it, all."""
        problem = self.problem
        if problem.options.params is None:
            changed = problem.snapshot.changed()
            if trained := [name for name, _ in problem.model.named_parameters() if name in changed]:
                return [[name for name in trained if name in problem.tuned], trained]
        return [list(problem.tuned)]

    def _look_again(self) -> None:
        monitor = self.corrector.monitor
        slack = torch.empty(len(monitor.held), dtype=torch.float64)
        for batch in monitor.bound.sweep(monitor.held, padded=False):
            slack[batch.at] = batch.slack
        monitor.note(monitor.held, slack)


def _sweep(bound: BoundPins) -> tuple[Tensor, dict[int, Tensor]]:
    """Every pin's slack and, by set, its flat values where they have one shape and fit."""
    slack, values = torch.empty(len(bound), dtype=torch.float64), {}
    bound.progress.stage("reading the pins", len(bound))
    for batch in bound.sweep(torch.arange(len(bound)), padded=False):
        slack[batch.at] = batch.slack
        for number, at, rows in bound.numbering.split(batch.at):
            shape = len(bound.sets[number]), batch.values[0].numel()
            if not batch.readout.per_token and math.prod(shape) <= MOST_VALUES:
                if number not in values:
                    values[number] = torch.empty(shape)
                values[number][rows] = batch.values[at].reshape(len(at), -1).float()
        bound.progress.advance(len(batch.at))
    return slack, values
