"""A random sample of the rows of a log, which is read once and never held whole."""

import heapq
import random
from collections.abc import Iterable
from itertools import count
from operator import itemgetter
from typing import TypeVar

T = TypeVar("T")


class Draw:
    """The same rows are drawn in every run, and from every format."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.total: int | None = None
        """How many rows there were, once they have been drawn."""

    def of(self, rows: Iterable[T]) -> list[T]:
        """In a random order."""
        numbers, lots = count(), iter(random.Random(0).random, None)
        drawn = heapq.nsmallest(self.size, zip(rows, lots, numbers, strict=False), itemgetter(1))
        self.total = next(numbers)
        return [row for row, *_ in drawn]
