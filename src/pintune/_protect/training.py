"""Train on the pins to learn under ``protect``, then let ``tune`` make the last of them hold."""

import glob
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from pintune._checks import require_positive, require_whole
from pintune._model import parameters
from pintune._model.calling import Caller
from pintune._model.descent import descend, shuffled
from pintune._model.evaluator import Runner
from pintune._model.precision import rounded, widened
from pintune._model.state import borrowed, finish, read, write
from pintune._pins.base import Pins
from pintune._pins.bound import BoundPins, named
from pintune._progress import Progress
from pintune._protect.graphs import graphs
from pintune._protect.guarded import GuardConfig
from pintune._protect.protection import Guard
from pintune._protect.repair import repair
from pintune._protect.team import Team, unchanged
from pintune._solver.outcome import Reason, Stuck
from pintune._tune.distributed import assembled
from pintune._tune.link import Link, LinkLost
from pintune._tune.methods.choice import default_method
from pintune._tune.options import Options
from pintune._tune.problem import Problem
from pintune._tune.result import Result, TuningError


@dataclass(frozen=True)
class _Schedule:
    rate: float
    batch: int
    epochs: int
    fewest_steps: int


SMALL = _Schedule(2e-3, 64, 20, 200)
ADAPTER, LARGE = _Schedule(3e-4, 16, 3, 30), _Schedule(2e-5, 16, 3, 30)


@dataclass(frozen=True)
class TrainingConfig:
    """What is left out suits the model."""

    epochs: int | None = None
    learning_rate: float | None = None
    params: Sequence[str] = ()  # Patterns. By default, all that is trainable.
    headroom: float | None = None  # Of the last corrections.

    def __post_init__(self) -> None:
        require_whole("epochs", self.epochs)
        require_positive("learning_rate", self.learning_rate)


def train(
    model: nn.Module, learn: Pins, keep: Pins, options: Options, config: TrainingConfig
) -> Result:
    """Ends as ``tune`` does. ``options.params`` serve for the last corrections."""
    try:
        with closing(Link()) if options.distributed else nullcontext() as link:
            team = Team(link)
            shown = options.progress if team.leads else False
            options = replace(options, distributed=link or False, progress=shown)
            choose = default_method(model, learn, keep).parameters
            problem = Problem(model, learn, keep, options, choose, trains=True)
            with problem.undone_on_error():
                return _train(problem, team, config)
    except LinkLost as lost:
        raise unchanged(lost) from None


def _train(problem: Problem, team: Team, config: TrainingConfig) -> Result:
    model, options = problem.model, problem.options
    with assembled(options.distributed) as processes:
        with borrowed(model), Progress(options.progress) as bar:
            problem.bind(bar, processes)
            bar.stage("reading the pins", len(problem.bound))
            problem.look(problem.bound.slack(torch.arange(len(problem.bound))))
        _descend(problem, team, config)
        try:
            repair(problem, problem.wanted, [list(problem.tuned)], config.headroom)
        except Stuck as stuck:
            result = problem.failed(stuck.reason, str(stuck), stuck.pins)
            result = replace(result, diagnosis=str(stuck))
            raise TuningError(result.message, result) from None
        with borrowed(model), Progress(options.progress) as problem.unseen.progress:
            problem.score_holdout()
        return problem.solved()


def _descend(problem: Problem, team: Team, config: TrainingConfig) -> None:
    """In eval mode, and in float32 at least."""
    model, options, count = problem.model, problem.options, problem.learned
    trainable = [glob.escape(name) for name, p in model.named_parameters() if p.requires_grad]
    tuned = list(parameters.choose(model, config.params or trainable).values())
    size, trained = (sum(p.numel() for p in part) for part in (model.parameters(), tuned))
    usual = SMALL if size <= parameters.SMALL_MODEL else ADAPTER if trained < size / 20 else LARGE
    rate = config.learning_rate or usual.rate
    steps = (config.epochs or usual.epochs) * math.ceil(count / usual.batch)
    steps = steps if config.epochs else max(steps, usual.fewest_steps)
    batches = shuffled(torch.arange(count), usual.batch, torch.Generator().manual_seed(0))
    keep, show = problem.bound.subsets(problem.wanted[count:]), options.progress
    with borrowed(model, tuned), widened(model):
        runner = Runner(Caller(model), problem.budget)
        bound = BoundPins(runner, named("learn", problem.learn), Progress())
        backward = partial(_backward, bound, batches, tuned, team)
        guarding = Options(progress=show, memory=options.memory, distributed=options.distributed)
        guard = Guard(model, keep, guarding, GuardConfig(), check=False)
        with guard, Progress(show) as bar:
            bar.stage("training", steps)
            for _ in descend(tuned, backward, steps, rate, decay=0.01):
                guard.step()
                bar.advance(1)
        if guard.result is not None and guard.result.reason is Reason.PROCESS_LOST:
            raise LinkLost("another process failed or died.")
        if guard.result is None or not guard.result.ok:
            raise TuningError(
                f"training at a learning rate of {rate:g} diverged, or broke pins beyond repair; "
                "try a lower rate"
            )
        point = read(tuned)
    finish(partial(write, tuned, rounded(point, tuned)))


def _backward(
    bound: BoundPins, batches: Iterator[Tensor], tuned: list[nn.Parameter], team: Team
) -> Iterable[Tensor]:
    """Fill ``.grad`` for the next batch, of which each process takes a share. No loss is left.

    The backward pass is taken here, since that is where memory may run out.
    """
    pins = next(batches)

    def attempt() -> None:
        for parameter in tuned:
            parameter.grad = None
        for batch in graphs(bound, team.share(pins)):
            (batch.readout._loss(batch.values, batch.rows).sum() / len(pins)).backward()

    bound.evaluators.runner.budget.fitting(attempt)
    team.add_gradients(tuned)
    return ()
