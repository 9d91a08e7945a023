"""Train on the pins to learn under ``protect``, then let ``tune`` make the last of them hold."""

import glob
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from pintune._errors import TuningError
from pintune._inputs.numbering import Numbering
from pintune._model import parameters
from pintune._model.budget import Budget
from pintune._model.calling import Caller
from pintune._model.feed import Runner
from pintune._model.precision import rounded, widened
from pintune._model.snapshot import Snapshot
from pintune._model.state import borrowed, finish, read, write
from pintune._pins.base import PinSet, as_sets
from pintune._pins.board import Board, named
from pintune._pins.clashes import find_clashes
from pintune._pins.labels import Labels
from pintune._pins.outputs import Outputs
from pintune._progress import Progress
from pintune._protect.protection import protect
from pintune._tune.job import Job
from pintune._tune.options import Options
from pintune._tune.patch import Patch
from pintune._tune.result import Holdout, Result


@dataclass(frozen=True)
class _Habit:
    rate: float
    batch: int
    epochs: int
    fewest_steps: int


SMALL, ADAPTER, LARGE = _Habit(2e-3, 64, 20, 200), _Habit(3e-4, 16, 3, 30), _Habit(2e-5, 16, 3, 30)


def train(
    model: nn.Module,
    learn: list[PinSet],
    keep: list[PinSet],
    request: Options,
) -> Result:
    """Ends as ``tune`` does. ``request.params`` serve for the last corrections."""
    began, snapshot = time.perf_counter(), Snapshot(model)
    learned = sum(map(len, learn))
    with borrowed(model), Progress(request.progress) as bar:
        runner = Runner(Caller(model), Budget(request.memory))
        board = Board(runner, named("learn", learn) | named("keep", keep), bar)
        unseen = Board(runner, named("holdout", as_sets(request.holdout, "holdout")), bar)
        clashes = find_clashes(board, learned, replace=request.replace, dtype=runner.call.dtype)
        if clashes.conflicts:
            # It refuses them, and says why.
            return Job(model, learn, keep, request).run(check=True)
        kept, replaced = torch.arange(learned, len(board)), torch.tensor(clashes.replaced).long()
        kept = kept[~torch.isin(kept, replaced)]
        holds, before = _holding(board, kept), _holding(unseen, torch.arange(len(unseen)))
    held = [pins for pins, _ in board.subsets(kept[holds])]
    try:
        _descend(model, learn, held, request)
        result = Job(model, learn + held, None, replace(request, holdout=None)).run(check=False)
        if not result.ok:
            everyone = torch.cat([torch.arange(learned), kept[holds]])
            at_fault = everyone[Numbering(list(map(len, learn + held))).items(result.conflicts)]
            raise TuningError(result.message, replace(result, conflicts=board.refs(at_fault)))
        with borrowed(model), Progress(request.progress) as unseen.progress:
            after = _holding(unseen, torch.arange(len(unseen)))
        patch = Patch._between(snapshot.changed(), model)
    except BaseException:
        finish(snapshot.restore)
        raise
    return replace(
        result,
        patch=patch,
        holdout=Holdout._of(unseen, before, after),
        learned=learned,
        kept=int(holds.sum()),
        skipped=board.refs(kept[~holds], len(learn)),
        replaced=board.refs(replaced, len(learn)),
        seconds=time.perf_counter() - began,
    )


def _holding(board: Board, pins: Tensor) -> Tensor:
    board.progress.stage("running the model", len(pins))
    return board.slack(pins) > 0


def _descend(
    model: nn.Module,
    learn: list[PinSet],
    keep: list[PinSet],
    request: Options,
) -> None:
    """AdamW with a warm-up and a linear decay, in eval mode, and in float32 at least."""
    trainable = [glob.escape(name) for name, p in model.named_parameters() if p.requires_grad]
    tuned = list(parameters.choose(model, request.trained or trainable).values())
    size, trained = (sum(p.numel() for p in part) for part in (model.parameters(), tuned))
    habit = SMALL if size <= parameters.SMALL_MODEL else ADAPTER if trained < size / 20 else LARGE
    count, rate = sum(map(len, learn)), request.learning_rate or habit.rate
    steps = (request.epochs or habit.epochs) * math.ceil(count / habit.batch)
    steps = steps if request.epochs else max(steps, habit.fewest_steps)
    with borrowed(model, tuned), widened(model):
        runner = Runner(Caller(model), Budget(request.memory))
        board = Board(runner, named("learn", learn), Progress())
        optimizer = torch.optim.AdamW(tuned, rate, weight_decay=0.01)
        with (
            protect(
                model, keep, check=False, progress=request.progress, memory=request.memory
            ) as guard,
            Progress(request.progress) as bar,
        ):
            bar.stage("training", steps)
            for step, pins in zip(range(steps), _batches(count, habit.batch), strict=False):
                optimizer.param_groups[0]["lr"] = rate * one_cycle(step, steps)
                _backward(board, pins)
                nn.utils.clip_grad_norm_(tuned, 1.0)
                optimizer.step()
                optimizer.zero_grad()
                guard.step()
                bar.advance(1)
        if guard.result is None or not guard.result.ok:
            raise TuningError(
                f"training at a learning rate of {rate:g} diverged, or broke pins beyond repair; "
                "try a lower rate"
            )
        point = read(tuned)
    finish(partial(write, tuned, rounded(point, tuned)))


def one_cycle(step: int, steps: int) -> float:
    """The share of the peak rate: up for a tenth of the run, then down to zero."""
    done = (step + 0.5) / steps
    return min(done / 0.1, (1 - done) / 0.9)


def _batches(count: int, size: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(0)
    while True:
        yield from torch.randperm(count, generator=generator).tensor_split(math.ceil(count / size))


@torch.enable_grad()
def _backward(board: Board, pins: Tensor) -> None:
    for at, outputs in board.differentiable(pins):
        parts = board.numbering.split(pins[at])
        losses = [_losses(board.sets[n], outputs[own], rows) for n, own, rows in parts]
        (torch.cat(losses).sum() / len(pins)).backward()


def _losses(pins: PinSet, outputs: Tensor, rows: Tensor) -> Tensor:
    """Squared error, or cross-entropy written in margins."""
    if isinstance(pins, Outputs):
        return (outputs - pins._targets(rows)).square().mean(1)
    assert isinstance(pins, Labels)
    margins = pins._margins(outputs, rows)
    if pins.y[0].numel() == outputs.shape[1]:
        return softplus(-margins).mean(1)
    return softplus((-margins).logsumexp(1))
