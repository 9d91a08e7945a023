"""``select_pins``: the few samples that best stand for many."""

import numbers
from typing import Any

import torch
from torch import Tensor, nn

from pintune._inputs.arrays import as_samples
from pintune._inputs.inputs import Inputs
from pintune._model.budget import Budget
from pintune._model.calling import Caller, Forward
from pintune._model.evaluator import Runner
from pintune._model.state import borrowed
from pintune._pins.base import PinSet
from pintune._pins.bound import BoundPins
from pintune._pins.labels import Labels
from pintune._pins.outputs import Outputs
from pintune._progress import Progress
from pintune._protect.features import Features

EDGE = 0.15  # The share of the pins that go to the samples nearest to a decision boundary.
CANDIDATES = 2000  # Of one class, or this many per pin if that is more:
CANDIDATES_PER_PIN = 4
WIDTH = 0.5  # Of the kernel, in mean squared distances.


def select_pins(
    model: nn.Module,
    x: Any,
    y: Any,
    budget: int,
    *,
    atol: float | None = None,
    forward: Forward | None = None,
) -> PinSet:
    """Pins on at most ``budget`` of the samples that ``model`` gets right.

    They are ``Labels``, or with ``atol``, ``Outputs``. Classes get equal shares, and the pins of a
    class are spread as its samples are, in the eyes of the model. The most useful come first, so
    ``pins[:n]`` is a good choice for a smaller budget.
    """
    if not isinstance(budget, numbers.Integral) or isinstance(budget, bool) or budget < 1:
        raise ValueError(f"budget is a number of pins, 1 or more; got {budget!r}")
    pins = _all_pins(x, y, atol)
    generator = torch.Generator().manual_seed(0)
    with borrowed(model), Progress(None) as bar:
        bound = BoundPins(Runner(Caller(model, forward), Budget()), {"samples": pins}, bar)
        bar.stage("selecting pins", len(pins))
        slack, features = torch.empty(len(pins), dtype=torch.float64), Features(model, len(pins))
        with features.recording():
            for evaluator in bound.evaluators.each:
                for at, outputs in evaluator.sweep(torch.arange(len(pins))):
                    slack[at] = evaluator.score(outputs, at)[1]
                    features.keep(at, outputs.reshape(len(at), -1))
                    bar.advance(len(at))
    right = (slack > 0).nonzero()[:, 0]
    right = right[torch.randperm(len(right), generator=generator)]
    if not len(right):
        return pins[right]
    classes = pins.y[right].reshape(len(right), -1)
    one_class_each = atol is None and classes.shape[1] == 1
    groups = [right[classes[:, 0] == c] for c in classes.unique()] if one_class_each else [right]
    quotas, vectors = _shares([len(group) for group in groups], int(budget)), features.vectors()
    chosen = [
        group[_choose(vectors[group], slack[group], quota, EDGE * (atol is None))]
        for group, quota in zip(groups, quotas, strict=True)
    ]
    rank = torch.cat([torch.arange(len(rows)) for rows in chosen])
    rows = torch.cat(chosen)[rank.argsort(stable=True)]
    selected = pins[rows]
    selected._inputs = Inputs.of(selected.x)  # A copy, so that the rest can be freed.
    return selected


def _all_pins(x: Any, y: Any, atol: float | None) -> PinSet:
    if atol is not None:
        return Outputs(x, y, atol)
    if y is not None and ((y := as_samples(y, "y")) != y.long()).any():
        raise ValueError("y is not a class index in every row; for numbers, pass atol=")
    return Labels(x, y)


def _shares(sizes: list[int], budget: int) -> list[int]:
    """As equal as the sizes allow. What doesn't divide goes to the largest."""
    quotas = [0] * len(sizes)
    for done, group in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        quotas[group] = min(sizes[group], budget // (len(sizes) - done))
        budget -= quotas[group]
    return quotas


def _choose(vectors: Tensor, slack: Tensor, count: int, edge: float) -> Tensor:
    """Kernel herding: each pick goes where the samples are dense and the picks so far are not.

    Typical samples keep a class from being forgotten, but a small change breaks those at its edge
    first. So a share ``edge`` of the picks are made among the narrowest margins.
    """
    if not count:
        return torch.arange(0)
    narrow = slack.argsort()[: max(1, int(CANDIDATES_PER_PIN * edge * count))]
    pool = torch.arange(min(len(vectors), max(CANDIDATES, CANDIDATES_PER_PIN * count)))
    pool = torch.cat([pool, narrow]).unique()
    at_edge, points = torch.isin(pool, narrow), vectors[pool]
    points = points - points.mean(0)
    points /= (2 * WIDTH * points.square().sum(1).mean()).sqrt().clamp(min=1e-12)
    squares = points.square().sum(1)

    def kernel(rows: slice) -> Tensor:
        return (2 * points[rows] @ points.T - squares[rows, None] - squares).exp()

    # Each point's own term is left out, or isolated points would seem dense.
    witnesses = min(len(pool), CANDIDATES // 2)
    density = kernel(slice(witnesses)).fill_diagonal_(0).mean(0)
    crowding, free, picks = torch.zeros(len(pool)), torch.ones(len(pool), dtype=torch.bool), []
    for turn in range(count):
        allowed = free
        if int((turn + 1) * edge) > int(turn * edge) and (free & at_edge).any():
            allowed = free & at_edge
        pick = int((density - crowding / (turn + 1)).where(allowed, -torch.inf).argmax())
        picks.append(pick)
        free[pick] = False
        crowding += kernel(slice(pick, pick + 1))[0]
    return pool[picks]
