"""Distilled replay for any task, with pintune's default parameters, cached prefix and kernels.

Adam runs on the task's own loss for the fixes and some pins, plus a weight times the mean squared
change of those pins' outputs. Broken pins join the fixes, until a sweep finds none.
"""

import copy
import time

import torch

import pintune as pt
from pintune._model.budget import Budget
from pintune._model.calling import Caller
from pintune._model.evaluator import Runner
from pintune._model.kernels import quick_products
from pintune._model.parameters import choose
from pintune._model.state import borrowed, read, write
from pintune._pins.bound import BoundPins
from pintune._progress import Progress
from pintune._tune.methods.choice import default_method

WEIGHT, BATCH, MOST_STEPS = 1.0, 8, 600
TOP = 32  # Of a vocabulary, only the logits that were highest are distilled.


def distilled_replay(task, fixes, pins, scratch, began):
    """For each of the task's rates: a title, the folder of the model, and the seconds of a whole
    command that ``began`` then, if its pins hold on the saved files.

    The start of the command is run once for all rates.
    """
    model, processor = task.load(task.model)
    sets = [task.pin_set(model, processor, rows) for rows in (fixes, pins)]
    tuned = [*choose(model, None, default_method(model, sets).parameters).values()]
    with borrowed(model, tuned), quick_products(model):
        bound = BoundPins(Runner(Caller(model), Budget()), dict(enumerate(sets)), Progress(False))
        bound.evaluators.add_caches()
        bound.evaluators.hasten()
        start, everyone = read(tuned), torch.arange(len(bound))
        bound.slack(everyone)
        teacher = {pin: _taught(own) for pin, own, _ in _each(task, bound, everyone[len(fixes) :])}
    shared, found = time.time() - began, []
    for rate in task.rates:
        torch.manual_seed(0)
        write(tuned, start)
        began = time.time()
        with borrowed(model, tuned), quick_products(model):
            steps = _train(
                task, bound, teacher, len(fixes), torch.optim.Adam(tuned, rate, fused=True)
            )
        task.save(model, processor, folder := scratch / f"peer-{rate}")
        holds = pt.verify(task.load(str(folder))[0], sets)
        seconds = shared + time.time() - began if holds else None
        found.append((f"distilled replay, rate {rate:g}, {steps} steps", str(folder), seconds))
    return found


def _train(task, bound, teacher, fixes, optimizer):
    everyone, hard, waiting = torch.arange(len(bound)), torch.arange(fixes), []
    for step in range(MOST_STEPS):
        if not len(waiting):
            waiting = hard[bound.slack(hard) <= task.room]
            waiting = waiting if len(waiting) else everyone[bound.slack(everyone) <= 0]
            if not len(waiting):
                return step
            hard, waiting = (
                torch.cat([hard, waiting]).unique(),
                waiting[torch.randperm(len(waiting))],
            )
        rows = torch.cat([waiting[:BATCH], fixes + torch.randperm(len(teacher))[:BATCH]]).unique()
        waiting, total = waiting[BATCH:], 0
        with torch.enable_grad():
            for pin, outputs, y in _each(task, bound, rows):
                total = total + task.loss(outputs, y)
                if pin in teacher:
                    old, at = teacher[pin]
                    now = outputs if at is None else outputs.gather(-1, at)
                    total = total + WEIGHT * (now - old).square().mean()
            optimizer.zero_grad()
            (total / len(rows)).backward()
        optimizer.step()
    return MOST_STEPS


def _each(task, bound, pins):
    """Each pin's number, and its own outputs and answer."""
    for evaluator, positions, rows in bound.evaluators.split(pins):
        raw = copy.copy(evaluator)
        raw.readout = copy.copy(evaluator.readout)
        raw.readout._read = lambda logits, target: logits
        for at in evaluator.batches(rows, evaluator.tokens):
            outputs = _logits(raw, rows[at])
            for pin, row, own in zip(pins[positions[at]].tolist(), rows[at], outputs, strict=True):
                yield pin, *task.own(own, evaluator.readout, row)


def _logits(evaluator, rows):
    cache, call = evaluator.cache, evaluator.call
    width = cache.prefix.width or (
        int(evaluator.lengths[rows].max()) if evaluator.traits.trim else None
    )
    with cache.prefix.replaying(cache.get(rows)):
        return call(evaluator.inputs, rows, evaluator.readout, width=width)


def _taught(outputs):
    return outputs.topk(TOP) if outputs.shape[-1] > 1000 else (outputs, None)
