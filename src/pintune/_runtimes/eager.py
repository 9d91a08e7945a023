"""The model's own forward path, with nothing cached."""

from collections.abc import Iterator

from torch import Tensor

from pintune._model.feed import Feed
from pintune._runtimes.base import Runtime


class Eager(Runtime):
    def slack(self, feed: Feed, rows: Tensor, most: int | None) -> Iterator[tuple[Tensor, Tensor]]:
        return feed.slack(rows, cached=False, most=most)

    def noise(self, feed: Feed) -> float:
        return 0.0
