"""Train a digit reader, then mend its mistakes in three ways."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pintune._pins.labels import Labels
from pintune._progress import Progress
from pintune._tune.tuning import tune
from pintune._tune.verification import verify
from pintune.control import ControlledODE

TRAINING, FIXES, EPOCHS = 1200, 30, 30
RATE, MOST_STEPS = 1e-3, 2000


@dataclass(frozen=True)
class Run:
    method: str
    learned: int
    broken: int
    negative_flips: int
    positive_flips: int
    accuracy: float  # On the held-out digits.
    similar: float  # On the held-out digits, shifted as the mistakes were.
    seconds: float


@dataclass(frozen=True)
class Demo:
    fixes: int
    pins: int
    held_out: int
    runs: list[Run]


def run_demo(seed: int = 0) -> Demo:
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        x, y = _digits()
        x, x_held, y, y_held = x[:TRAINING], x[TRAINING:], y[:TRAINING], y[TRAINING:]
        trained = _train(x, y)
        right, misread = _right(trained, x, y), ~_right(trained, _shifted(x), y)
        keep, learn = Labels(x, y)[right], Labels(_shifted(x), y)[misread][:FIXES]
        before = _right(trained, x_held, y_held)
        methods: dict[str, Callable[[nn.Module], object]] = {
            "before": lambda model: None,
            "fine-tuning": lambda model: _fine_tune(model, learn, keep[:0]),
            "with replay": lambda model: _fine_tune(model, learn, keep),
            "pintune": lambda model: tune(model, learn, keep),
        }
        runs = []
        for name, mend in methods.items():
            model, start = copy.deepcopy(trained), time.perf_counter()
            mend(model)
            seconds = time.perf_counter() - start
            after = _right(model, x_held, y_held)
            runs.append(
                Run(
                    name,
                    learned=len(learn) - len(verify(model, learn).broken),
                    broken=len(verify(model, keep).broken),
                    negative_flips=int((before & ~after).sum()),
                    positive_flips=int((after & ~before).sum()),
                    accuracy=after.double().mean().item(),
                    similar=_right(model, _shifted(x_held), y_held).double().mean().item(),
                    seconds=seconds,
                )
            )
    return Demo(len(learn), len(keep), len(y_held), runs)


def _digits() -> tuple[Tensor, Tensor]:
    with (
        files("pintune._cli.demo").joinpath("digits.npz").open("rb") as file,
        np.load(file) as data,
    ):
        x, y = torch.tensor(data["images"]).flatten(1) / 16, torch.tensor(data["labels"]).long()
    order = torch.randperm(len(y))
    return x[order], y[order]


def _shifted(x: Tensor) -> Tensor:
    """One pixel to the right, as from a scanner that has slipped."""
    return nn.functional.pad(x.view(-1, 8, 8), (1, -1)).flatten(1)


def _right(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    with torch.no_grad():
        return model(x).argmax(1) == y


def _train(x: Tensor, y: Tensor) -> nn.Module:
    model = ControlledODE(64, 10, state_dim=74, steps=4, horizon=4.0)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with Progress(None) as progress:
        progress.stage("training", EPOCHS)
        for _ in range(EPOCHS):
            for batch in torch.randperm(len(y)).split(64):
                optimizer.zero_grad()
                cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
            progress.advance(1)
    return model


def _fine_tune(model: nn.Module, learn: Labels, replay: Labels) -> None:
    """Adam until the fixes are right, with as many old samples in each batch, if there are any."""
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    x, old_x = learn.x, replay.x
    for _ in range(MOST_STEPS):
        old = torch.randperm(len(replay))[: len(learn)]
        logits = model(torch.cat([x, old_x[old]]))
        if torch.equal(logits[: len(learn)].argmax(1), learn.y):
            return
        optimizer.zero_grad()
        cross_entropy(logits, torch.cat([learn.y, replay.y[old]])).backward()
        optimizer.step()
