"""Where Gauss-Newton stalls: plain descent, which crosses kinks and plateaus that stop it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pintune._model.descent import add_gradients, scaled_adam
from pintune._model.state import read, write
from pintune._solver.working import WorkingSet

MOST_PINS = 1024  # The working pins, and the tightest others up to this many in all.
# Steps are limited by weights times tokens, so that a hopeless request to a large model ends soon.
FEWEST_STEPS, MOST_STEPS, MOST_WORK = 50, 1500, 2e12
PATIENCE, PROGRESS = 200, 0.05  # It ends when so many steps don't shrink the shortfall by so much.
RATE = 0.02  # In units of a parameter's mean size.
ROOM = 1.0  # Pins with one bound are pushed this far past their floor.
SHRINK = 0.5  # Of the matrices, for a second start. Milder factors left units saturated.


def rescue(working: WorkingSet, parameters: Sequence[Tensor]) -> bool:
    """False unless it halves the pins' shortfalls. A small model gets a second start."""
    bound = working.bound
    tightest = working.wanted[working.slack[working.wanted].argsort()]
    pins = torch.cat([working.pins, tightest[: max(0, MOST_PINS - len(working.pins))]]).unique()
    size = sum(p.numel() for p in bound.evaluators.runner.call.model.parameters())
    steps = int(MOST_WORK / size / int(bound.evaluators.lengths[pins].sum()))
    if steps < FEWEST_STEPS:
        return False
    start = read(parameters)
    first, least = _descend(working, parameters, pins, min(steps, MOST_STEPS))
    if least >= first / 2 and steps >= 2 * MOST_STEPS:
        write(parameters, [SHRINK * own if own.ndim > 1 else own for own in start])
        _, least = _descend(working, parameters, pins, MOST_STEPS)
    return least < first / 2


def _descend(
    working: WorkingSet, parameters: Sequence[Tensor], pins: Tensor, steps: int
) -> tuple[float, float]:
    """Adam. Leaves the best weights, and gives the total shortfall at first and at those."""
    bound, goals = working.bound, working.goals
    floor = goals.floor[pins]
    goal = goals.aim[pins].where(goals.banded[pins], floor + ROOM)
    best, point = read(parameters), read(parameters)
    optimizer, shortfalls = scaled_adam(point, RATE), [math.inf]
    for step in range(steps):
        bound.progress.stage("trying gradient descent", steps, step)
        shortfall = 0.0
        totals = [torch.zeros_like(own) for own in point]
        for batch in bound.differentiable(pins):
            with torch.enable_grad():
                slack = batch.readout._slack(batch.values, batch.rows)
                loss = (goal[batch.at] - slack).relu().sum()
            if not loss.requires_grad:
                return math.inf, math.inf
            shortfall += float((floor[batch.at] - batch.slack).relu().sum())
            add_gradients(totals, loss, parameters)
        if shortfall < shortfalls[-1]:
            best = read(parameters)
        shortfalls.append(min(shortfalls[-1], shortfall))
        stalled = step > PATIENCE and shortfalls[-1] > (1 - PROGRESS) * shortfalls[-PATIENCE]
        if stalled or not 0 < shortfall < math.inf:
            break
        for own, total in zip(point, totals, strict=True):
            own.grad = total
        torch.nn.utils.clip_grad_norm_(point, 1.0)
        optimizer.step()
        write(parameters, point)
    write(parameters, best)
    return shortfalls[1], shortfalls[-1]
