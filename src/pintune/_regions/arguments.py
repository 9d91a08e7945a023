"""What users give to ``Regions``, checked and as tensors."""

import math
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pintune._regions.answers import Allowed, Label, Within

MOST_CLASSES = 2**16


def _numbers(value: Any, name: str) -> Tensor:
    try:
        found = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        return found.detach().to("cpu", torch.float64, copy=True)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be an array of numbers") from None


def _refuse(bad: Tensor, problem: str) -> None:
    if bad.any():
        raise ValueError(f"region {int(bad.nonzero()[0, 0])} {problem}")


def boxes(low: Any, high: Any) -> tuple[Tensor, Tensor]:
    low, high = _numbers(low, "low"), _numbers(high, "high")
    if low.shape != high.shape or low.ndim < 2:
        raise ValueError(
            "low and high must both have the shape (regions, ...), with a row even for one "
            f"region; got {tuple(low.shape)} and {tuple(high.shape)}"
        )
    _refuse(~(low.float().isfinite() & high.float().isfinite()), "has an end that isn't finite")
    _refuse(low > high, "is empty: it has a low end above its high end")
    return low, high


def ball(x: Tensor, radius: Any, clip: Any) -> tuple[Tensor, Tensor]:
    x, radius = _numbers(x, "x"), _spread(_numbers(radius, "radius"), x.shape, "radius")
    _refuse(~(radius >= 0), "has a radius below zero")
    least, most = (-math.inf, math.inf) if clip is None else _pair(clip, "clip")
    least, most = (_spread(_numbers(own, "clip"), x.shape, "clip") for own in (least, most))
    _refuse(~((least <= x) & (x <= most)), "has its centre outside clip")
    return (x - radius).maximum(least), (x + radius).minimum(most)


def answers(count: int, y: Any, allowed: Any, within: Any) -> tuple[str, Tensor]:
    if sum(own is not None for own in (y, allowed, within)) != 1:
        raise ValueError("Regions takes exactly one of y, allowed and within")
    if within is not None:
        return Within.name, _bounds(count, within)
    if allowed is not None:
        return Allowed.name, _allowed(count, allowed)
    classes = _classes(y, "y")
    classes = classes[:, 0] if classes.shape[1:] == (1,) else classes
    if classes.shape not in ((), (count,)):
        raise ValueError(
            f"y has shape {tuple(classes.shape)}, and must have one class for each of the "
            f"{count:,} regions. For several classes pass allowed=, and for numbers within="
        )
    return Label.name, classes.expand(count).clone()


def budget(boxes: Any) -> int | None:
    if boxes is not None and not (isinstance(boxes, Integral) and int(boxes) >= 1):
        raise ValueError(f"`max_boxes=` must be a whole number above 0; got {boxes!r}")
    return None if boxes is None else int(boxes)


def _classes(value: Any, name: str) -> Tensor:
    found = _numbers(value, name)
    if not ((found == found.round()) & (found >= 0) & (found < MOST_CLASSES)).all():
        raise ValueError(f"{name} takes the numbers of classes. For outputs' values pass within=")
    return found.long()


def _allowed(count: int, allowed: Any) -> Tensor:
    try:
        rows = [[*row] for row in (allowed.tolist() if hasattr(allowed, "tolist") else allowed)]
    except TypeError:
        rows = []
    if len(rows) != count:
        raise ValueError(f"allowed must have a list of classes for each of the {count:,} regions")
    marks = [[i for i, on in enumerate(row) if on] if _are_flags(row) else row for row in rows]
    lists = [_classes(row, "allowed") for row in marks]
    _refuse(torch.tensor([own.ndim != 1 or not len(own) for own in lists]), "allows no class")
    if any(len(own) > 2 and len(own.unique()) < len(own) for own in lists):
        raise ValueError("allowed names a class twice; a matrix of 0 and 1 must be of dtype bool")
    matrix = torch.zeros(count, 1 + max((int(own.max()) for own in lists), default=0)).bool()
    for row, classes in zip(matrix, lists, strict=True):
        row[classes] = True
    return matrix


def _are_flags(row: list[Any]) -> bool:
    return all(isinstance(own, bool | np.bool_) for own in row)


def _bounds(count: int, within: Any) -> Tensor:
    ends = [_numbers(own, "within") for own in _pair(within, "within")]
    ends = [own.flatten(1) if own.ndim > 1 else own for own in ends]
    shape = torch.Size([count, max(own.shape[-1:].numel() for own in ends)])
    low, high = (_spread(own, shape, "within") for own in ends)
    _refuse(~(low <= high) | (low == math.inf) | (high == -math.inf), "allows no output")
    _refuse(~(low.isfinite() | high.isfinite()).any(1), "has no finite bound")
    return torch.stack([low, high], 1)


def _pair(value: Any, name: str) -> tuple[Any, Any]:
    if not (isinstance(value, tuple | list) and len(value) == 2):
        raise ValueError(f"{name} takes a pair: the lower bounds, and the upper ones")
    return value[0], value[1]


def _spread(values: Tensor, shape: torch.Size, name: str) -> Tensor:
    try:
        return values.expand(shape)
    except RuntimeError:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}, which doesn't fit {tuple(shape)}"
        ) from None
