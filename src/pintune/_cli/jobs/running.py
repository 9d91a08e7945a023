"""Run a model on samples and pins: the bridge from the user's terms to the library's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pintune._cli.formats.pins import Pin, Prediction, Sample
from pintune._cli.jobs.subject import Subject
from pintune._pins.base import PinSet
from pintune._tune.verification import verify


@dataclass(frozen=True)
class Group:
    """A set of pins for the library, and the pin behind each of its rows."""

    pin_set: PinSet
    pins: Sequence[Pin]


def groups(subject: Subject, pins: Sequence[Pin]) -> list[Group]:
    return [_group(subject, [pins[i] for i in part]) for part in _alike(subject, pins, len(pins))]


def margins(subject: Subject, pins: Sequence[Pin]) -> list[float]:
    """How far inside its bounds each pin is; it holds where that is positive.

    A pin whose answer the model cannot give, such as a class that it lacks, has minus infinity.
    """
    checkpoint, found = subject.checkpoint, [-math.inf] * len(pins)
    own = [(i, checkpoint.task.translate(pin.answer)) for i, pin in enumerate(pins)]
    rows = [i for i, answer in own if answer is not None]
    possible = [replace(pins[i], answer=a, recorded=False) for i, a in own if a is not None]
    for part in _alike(subject, possible, checkpoint.encoder.chunk):
        group = _group(subject, [possible[i] for i in part])
        (slack,) = verify(checkpoint.module, group.pin_set).slack
        for i, value in zip(part, slack.tolist(), strict=True):
            found[rows[i]] = value * checkpoint.task.scale
    return found


def predictions(subject: Subject, samples: Sequence[Sample]) -> list[Prediction]:
    checkpoint = subject.checkpoint
    found: dict[int, Prediction] = {}
    shapes = checkpoint.encoder.shapes(samples, subject.options)
    for part in _parts(shapes, checkpoint.encoder.chunk):
        x = checkpoint.encoder.encode([samples[i] for i in part], subject.options)
        decoded = checkpoint.task.predict(checkpoint.module, x, subject.options)
        found.update(zip(part, decoded, strict=True))
    return [found[i] for i in range(len(samples))]


def _group(subject: Subject, pins: Sequence[Pin]) -> Group:
    checkpoint = subject.checkpoint
    x = checkpoint.encoder.encode([pin.sample for pin in pins], subject.options)
    return Group(checkpoint.task.pin_set(x, [pin.answer for pin in pins], pins[0].recorded), pins)


def _alike(subject: Subject, pins: Sequence[Pin], most: int) -> Iterator[list[int]]:
    """Positions of pins that can share a set."""
    shapes = subject.checkpoint.encoder.shapes([pin.sample for pin in pins], subject.options)
    kinds = [(pin.recorded, getattr(pin.answer, "tolerance", None)) for pin in pins]
    return _parts(list(zip(shapes, kinds, strict=True)), most)


def _parts(keys: Sequence[object], most: int) -> Iterator[list[int]]:
    positions: dict[object, list[int]] = {}
    for position, key in enumerate(keys):
        positions.setdefault(key, []).append(position)
    for same in positions.values():
        yield from (same[start : start + most] for start in range(0, len(same), most))
