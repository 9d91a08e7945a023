"""Run a model on samples and pins: the bridge from the user's terms to the library's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from pintune._formats.samples import Pin, Prediction, Sample
from pintune._pins.base import PinSet, with_confidence
from pintune._tasks.base import Task
from pintune._tasks.batches import in_parts, parts


@dataclass(frozen=True)
class Group:
    """A set of pins for the library, and the pin behind each of its rows."""

    pin_set: PinSet
    pins: Sequence[Pin]


def groups(task: Task, pins: Sequence[Pin]) -> list[Group]:
    return [_group(task, [pins[i] for i in part]) for part in _alike(task, pins, len(pins))]


def chunks(task: Task, pins: Sequence[Pin]) -> Iterator[tuple[list[int], Group]]:
    """Like ``groups``, a few at a time, each with its positions in ``pins``."""
    for part in _alike(task, pins, task.chunk):
        yield part, _group(task, [pins[i] for i in part])


def attempts(task: Task, pins: Sequence[Pin]) -> list[Prediction]:
    return in_parts(task.attempt, pins, task.shapes([pin.sample for pin in pins]), task.chunk)


def scores(task: Task, samples: Sequence[Sample], said: Sequence[Prediction]) -> list[float | None]:
    rows, keys = [*zip(samples, said, strict=True)], task.shapes(samples)
    return in_parts(lambda part: task.scores(*zip(*part, strict=True)), rows, keys, task.chunk)


def _group(task: Task, pins: Sequence[Pin]) -> Group:
    samples, answers = [pin.sample for pin in pins], [pin.answer for pin in pins]
    pin_set, levels = task.pin_set(samples, answers, pins[0].recorded), [p.confidence for p in pins]
    if any(levels):
        pin_set = with_confidence(pin_set, torch.tensor(levels, dtype=torch.float64))
    pin_set._resume([pin.partition for pin in pins])
    return Group(pin_set, pins)


def _alike(task: Task, pins: Sequence[Pin], most: int) -> Iterator[list[int]]:
    """Positions of pins that can share a set."""
    shapes = zip(task.shapes([pin.sample for pin in pins]), pins, strict=True)
    return parts([(shape, pin.recorded, pin.answer.group) for shape, pin in shapes], most)
