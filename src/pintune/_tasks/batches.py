"""Run a task on many samples, in batches of those that may be encoded together."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from pintune._formats.samples import Prediction, Sample
from pintune._tasks.base import Task

T = TypeVar("T")


def predictions(task: Task, samples: Sequence[Sample]) -> list[Prediction]:
    return in_parts(task.predict, samples, task.shapes(samples), task.chunk)


def in_parts(
    run: Callable[[list[Any]], list[T]], rows: Sequence[Any], keys: Any, most: int
) -> list[T]:
    found: dict[int, T] = {}
    for part in parts(keys, most):
        found.update(zip(part, run([rows[i] for i in part]), strict=True))
    return [found[i] for i in range(len(rows))]


def parts(keys: Sequence[object], most: int) -> Iterator[list[int]]:
    positions: dict[object, list[int]] = {}
    for position, key in enumerate(keys):
        positions.setdefault(key, []).append(position)
    for same in positions.values():
        yield from (same[start : start + most] for start in range(0, len(same), most))
