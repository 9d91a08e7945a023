"""A control that has memorized some disc points is given more, by each method in turn."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pintune import control
from pintune._errors import explained
from pintune._pins.outputs import Outputs
from pintune._progress import Progress
from pintune._tune.tuning import tune
from pintune.control import ControlledODE, History

METHODS = ("q-folded", "penalty", "phase1", "phase2", "phase3", "solver")
SPLITS = ((16, 64), (52, 64))
TEST_POINTS = 2000
ATOL = 1e-2  # for the gradient methods, which slow down sharply below it
EXACT = 1e-9  # for the old samples at the start, and for the solver
PENALTY_WEIGHTS = (3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
LIKE = 2  # A penalty run competes if its new error is within this factor of phase 3's.


@dataclass(frozen=True)
class Outcome:
    model: ControlledODE
    seconds: float
    converged: bool
    history: History | None = None
    violations: tuple[float, ...] = ()  # The solver's worst error after each step.
    weight: float | None = None  # The λ that was chosen for the penalty method.


@dataclass(frozen=True)
class Trial:
    """One split and one seed. The first ``held`` rows of ``x`` and ``y`` are the old samples."""

    held: int
    seed: int
    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor
    start: ControlledODE
    outcomes: dict[str, Outcome]

    @property
    def split(self) -> str:
        return f"{self.held}/{len(self.x)}"


def run_experiment(
    splits: Sequence[tuple[int, int]], seeds: int, field: str = "two-layer", steps: int = 10
) -> list[Trial]:
    trials = []
    with _one_thread(), Progress(None) as progress:
        progress.stage("trials", len(splits) * seeds)
        for held, total in splits:
            for seed in range(seeds):
                trials.append(run_trial(held, total, seed, field, steps))
                progress.advance(1)
    return trials


def run_trial(held: int, total: int, seed: int, field: str = "two-layer", steps: int = 10) -> Trial:
    points, labels = control.disc(total + TEST_POINTS, seed)
    x, y = points[:total], labels[:total]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        fresh = ControlledODE(2, 1, state_dim=8, steps=steps, field=field).double()
    start = _memorized(fresh, x[:held], y[:held])

    options: dict[str, Any] = {"atol": ATOL, "strict": False, "progress": False}
    first = _attempt(start, lambda m: control.learn(m, x, y, held=held, **options))
    second = _attempt(first.model, lambda m: control.shrink(m, x, y), first.seconds)
    third = _attempt(second.model, lambda m: control.refine(m, x, y, **options), second.seconds)
    outcomes = {
        "q-folded": _attempt(fresh, lambda m: control.q_folded(m, x, y, atol=ATOL)),
        "penalty": _best_penalty(start, x, y, held, float(errors(third.model, x, y)[held:].mean())),
        "phase1": first,
        "phase2": second,
        "phase3": third,
        "solver": _solve(start, x, y, held),
    }
    return Trial(held, seed, x, y, points[total:], labels[total:], start, outcomes)


@torch.no_grad()
def errors(model: ControlledODE, x: Tensor, y: Tensor) -> Tensor:
    return (model(x) - y).norm(dim=1)


def _memorized(fresh: ControlledODE, x: Tensor, y: Tensor) -> ControlledODE:
    """Fit the old samples exactly, so that all later error on them is forgetting."""
    model, pins = copy.deepcopy(fresh), Outputs(x, y, atol=EXACT)
    # The paper's metric first. The whitened one copes better with near points of opposite label.
    if not tune(model, pins, metric="euclidean", check=False, progress=False).ok:
        with explained(f"the control can't memorize the {len(x)} old samples; try more --steps"):
            tune(model, pins, progress=False)
    return model


def _attempt(
    start: ControlledODE, method: Callable[[ControlledODE], History], earlier: float = 0.0
) -> Outcome:
    model = copy.deepcopy(start)
    history = method(model)
    return Outcome(model, earlier + float(history.seconds[-1]), history.converged, history)


def _best_penalty(start: ControlledODE, x: Tensor, y: Tensor, held: int, goal: float) -> Outcome:
    """Lower λ until the new error is down to ``goal``, and keep the run that forgot least.

    The choice is made with hindsight, and only the chosen run's time counts.
    """
    runs = []
    for weight in PENALTY_WEIGHTS:
        model = copy.deepcopy(start)
        history = control.penalty_method(model, x, y, held=held, weight=weight)
        old, new = (float(part.mean()) for part in history.errors[-1].tensor_split([held]))
        outcome = Outcome(model, float(history.seconds[-1]), history.converged, history, (), weight)
        runs.append((max(new, LIKE * goal), old, outcome))
        if new <= goal:
            break
    return min(runs, key=lambda run: run[:2])[2]


def _solve(start: ControlledODE, x: Tensor, y: Tensor, held: int) -> Outcome:
    model = copy.deepcopy(start)
    began = time.perf_counter()
    result = tune(
        model,
        learn=Outputs(x[held:], y[held:], atol=EXACT),
        keep=Outputs(x[:held], y[:held], atol=EXACT),
        check=False,
        progress=False,
    )
    violations = tuple(step.violation for step in result.history)
    return Outcome(model, time.perf_counter() - began, result.ok, violations=violations)


@contextmanager
def _one_thread() -> Iterator[None]:
    """The tensors are too small to share out, and waiting for a busy core would spoil the times."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
