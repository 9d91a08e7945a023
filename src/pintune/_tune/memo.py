"""What one call knows of its pins, kept with ``result.pins`` to spare the next its first sweep.

A wrong memo can't break the promise: every pin is still run on the weights that a call ends with.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pintune._model.cache import PrefixCache
from pintune._pins.base import PinSet
from pintune._pins.bound import BoundPins
from pintune._tune.patch import Patch
from pintune._tune.result import Result

SPOT_CHECKS = 8


@dataclass(eq=False)
class Memo:
    patch: Patch  # The model was as this patch leaves it.
    slack: Tensor
    odds: Tensor
    cache: PrefixCache | None
    cached_rows: Tensor


_memos: dict[int, Memo] = {}  # By the `id` of a set, since a user's subclass may not be hashable.


def remember(result: Result, bound: BoundPins, wanted: Tensor, slack: Tensor) -> None:
    assert result.patch is not None
    for pins, numbers in zip(result.pins, wanted.split(list(map(len, result.pins))), strict=True):
        ((evaluator, _, rows),) = bound.evaluators.split(numbers)  # No set spans two.
        weakref.finalize(pins, _memos.pop, id(pins), None)
        _memos[id(pins)] = Memo(
            result.patch, slack[numbers], evaluator.odds[rows], evaluator.cache, rows
        )


def recall(model: nn.Module, bound: BoundPins, keep: Sequence[PinSet]) -> Tensor:
    """The slack of the bound's pins, which end with ``keep``. NaN where it isn't known."""
    slack = torch.full((len(bound),), torch.nan, dtype=torch.float64)
    sizes = [len(pins) for pins in keep]
    spans = torch.arange(len(bound) - sum(sizes), len(bound)).split(sizes)
    memos = [
        (_memos[id(pins)], span)
        for pins, span in zip(keep, spans, strict=True)
        if id(pins) in _memos
    ]
    fits = {patch: patch._has_made(model) for patch in {memo.patch for memo, _ in memos}}
    memos = [(memo, span) for memo, span in memos if fits[memo.patch]]
    for memo, span in memos:
        slack[span] = memo.slack
    if not memos or not _borne_out(bound, slack):
        return slack.fill_(torch.nan)
    for memo, span in memos:
        ((evaluator, _, rows),) = bound.evaluators.split(span)
        evaluator.odds[rows] = memo.odds
        if evaluator.cache is not None and memo.cache is not None:
            evaluator.cache.adopt(rows, memo.cache, memo.cached_rows)
        memo.cache = None  # So that a list of old results doesn't hold a cache each.
    return slack


def _borne_out(bound: BoundPins, slack: Tensor) -> bool:
    """Equal weights may give other outputs, as with another ``forward``."""
    known = (~slack.isnan()).nonzero()[:, 0]
    some = known[torch.linspace(0, len(known) - 1, SPOT_CHECKS).long().clamp(max=len(known) - 1)]
    noise = 4 * max(traits.noise for traits in bound.traits)
    return bool(((bound.slack(some, bound.native) - slack[some]).abs() <= noise).all())
