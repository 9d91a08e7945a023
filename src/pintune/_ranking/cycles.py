"""Find rankings that put scores in a cycle."""

from collections import deque
from collections.abc import Hashable, Sequence


def cycles(
    orders: Sequence[tuple[bool, int, Hashable, Hashable]], learned: int, replace: bool
) -> tuple[list[int], list[tuple[int, ...]]]:
    """Orders join a graph, the firmest first. One that would close a cycle stays out.

    Each has whether it is a recorded pin to keep, its pin, and two scores: the higher first.
    """
    graph: dict[Hashable, dict[Hashable, int]] = {}
    replaced, conflicts = [], []
    for recorded, pin, above, below in sorted(orders, key=lambda order: order[:2]):
        if (path := _path(graph, below, above)) is None:
            graph.setdefault(above, {}).setdefault(below, pin)
        elif min(path) < learned <= pin and (recorded or replace):
            replaced.append(pin)
        elif not recorded:
            conflicts.append(tuple(sorted([*path, pin])))
    return replaced, conflicts


def _path(
    graph: dict[Hashable, dict[Hashable, int]], start: Hashable, end: Hashable
) -> list[int] | None:
    """The fewest pins that put ``start`` above ``end``."""
    paths: dict[Hashable, list[int]] = {start: []}
    waiting = deque([start])
    while waiting and end not in paths:
        for lower, pin in graph.get(score := waiting.popleft(), {}).items():
            if lower not in paths:
                paths[lower] = [*paths[score], pin]
                waiting.append(lower)
    return paths.get(end)
