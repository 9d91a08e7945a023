"""Run a model on samples and pins: the bridge from the user's terms to the library's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from pintune._cli.figures import chance, level
from pintune._cli.formats.cells import printable
from pintune._cli.formats.pins import Pin, Prediction, Sample
from pintune._cli.tasks.base import Task
from pintune._pins.base import PinSet
from pintune._tune.verification import verify


@dataclass(frozen=True)
class Group:
    """A set of pins for the library, and the pin behind each of its rows."""

    pin_set: PinSet
    pins: Sequence[Pin]


def groups(task: Task, pins: Sequence[Pin]) -> list[Group]:
    return [_group(task, [pins[i] for i in part]) for part in _alike(task, pins, len(pins))]


def margins(task: Task, pins: Sequence[Pin]) -> list[float]:
    """How far inside its bounds each pin is; it holds where that is positive.

    A promised confidence is such a bound. A pin whose answer the model cannot give, such as a
    class that it lacks, has minus infinity.
    """
    found = [-math.inf] * len(pins)
    own = [(i, task.translate(pin.answer)) for i, pin in enumerate(pins)]
    rows = [i for i, answer in own if answer is not None]
    possible = [replace(pins[i], answer=a, recorded=False) for i, a in own if a is not None]
    for part in _alike(task, possible, task.chunk):
        group = _group(task, [possible[i] for i in part])
        (slack,) = verify(task.module, group.pin_set).slack
        for i, value in zip(part, slack.tolist(), strict=True):
            found[rows[i]] = value * task.scale
    return found


def predictions(task: Task, samples: Sequence[Sample]) -> list[Prediction]:
    found: dict[int, Prediction] = {}
    for part in _parts(task.shapes(samples), task.chunk):
        found.update(zip(part, task.predict([samples[i] for i in part]), strict=True))
    return [found[i] for i in range(len(samples))]


def shortfall(task: Task, pin: Pin, said: Prediction) -> str:
    """In words, how a broken pin fails."""
    answer = task.translate(pin.answer)
    if pin.confidence and answer and answer.is_met_by(said) and said.probability is not None:
        now = chance(said.probability, pin.confidence)
        return f"{pin}, but the model gives that {now}, and {level(pin.confidence)} was promised"
    return f"{pin}, but the model says {printable(said.text)}"


def _group(task: Task, pins: Sequence[Pin]) -> Group:
    samples, answers = [pin.sample for pin in pins], [pin.answer for pin in pins]
    pin_set, levels = task.pin_set(samples, answers, pins[0].recorded), [p.confidence for p in pins]
    if any(levels):
        pin_set = pin_set._promising(torch.tensor(levels, dtype=torch.float64))
    return Group(pin_set, pins)


def _alike(task: Task, pins: Sequence[Pin], most: int) -> Iterator[list[int]]:
    """Positions of pins that can share a set."""
    shapes = zip(task.shapes([pin.sample for pin in pins]), pins, strict=True)
    return _parts([(shape, pin.recorded, pin.answer.group) for shape, pin in shapes], most)


def _parts(keys: Sequence[object], most: int) -> Iterator[list[int]]:
    positions: dict[object, list[int]] = {}
    for position, key in enumerate(keys):
        positions.setdefault(key, []).append(position)
    for same in positions.values():
        yield from (same[start : start + most] for start in range(0, len(same), most))
