"""Run a model on samples and pins: the bridge from the user's terms to the library's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from pintune._formats.samples import Pin, Prediction, Sample
from pintune._pins.base import PinSet, with_confidence
from pintune._tasks.base import Task

T = TypeVar("T")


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


def predictions(task: Task, samples: Sequence[Sample]) -> list[Prediction]:
    return _in_parts(task.predict, samples, task.shapes(samples), task.chunk)


def attempts(task: Task, pins: Sequence[Pin]) -> list[Prediction]:
    return _in_parts(task.attempt, pins, task.shapes([pin.sample for pin in pins]), task.chunk)


def scores(task: Task, samples: Sequence[Sample], said: Sequence[Prediction]) -> list[float | None]:
    rows, keys = [*zip(samples, said, strict=True)], task.shapes(samples)
    return _in_parts(lambda part: task.scores(*zip(*part, strict=True)), rows, keys, task.chunk)


def _in_parts(
    run: Callable[[list[Any]], list[T]], rows: Sequence[Any], keys: Any, most: int
) -> list[T]:
    found: dict[int, T] = {}
    for part in _parts(keys, most):
        found.update(zip(part, run([rows[i] for i in part]), strict=True))
    return [found[i] for i in range(len(rows))]


def _group(task: Task, pins: Sequence[Pin]) -> Group:
    samples, answers = [pin.sample for pin in pins], [pin.answer for pin in pins]
    pin_set, levels = task.pin_set(samples, answers, pins[0].recorded), [p.confidence for p in pins]
    if any(levels):
        pin_set = with_confidence(pin_set, torch.tensor(levels, dtype=torch.float64))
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
