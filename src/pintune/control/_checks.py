"""Turn what the user passed into tensors, or say what is wrong with it."""

import math
from numbers import Integral, Real

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Array = Tensor | ArrayLike


def count(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be an integer {span}, not {value!r}")
    return int(value)


def positive(name: str, value: object, *, or_zero: bool = False) -> float:
    number = float(value) if isinstance(value, Real) else math.nan
    if not (0 < number < math.inf or (or_zero and number == 0)):
        kind = "zero or a positive number" if or_zero else "a positive number"
        raise ValueError(f"{name} must be {kind}, not {value!r}")
    return number


def tensor(name: str, value: Array) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    try:
        array = np.array(value)
        return torch.from_numpy(array if array.dtype == np.float32 else array.astype(np.float64))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a tensor or an array of numbers: {error}") from error


def matrix(name: str, value: Array, columns: int, like: Tensor) -> Tensor:
    """Return finite rows ``(samples, columns)`` with the dtype and device of ``like``."""
    rows = tensor(name, value).to(like)
    if rows.ndim == 1 and columns == 1:
        rows = rows.unsqueeze(1)
    if rows.ndim != 2 or rows.shape[1] != columns or not len(rows):
        raise ValueError(
            f"{name} must have shape (samples, {columns}) with at least one sample, "
            f"not {tuple(rows.shape)}"
        )
    if (row := first(~rows.isfinite().all(1))) is not None:
        raise ValueError(f"row {row} of {name} holds NaN or infinity")
    return rows


def first(mask: Tensor) -> int | None:
    """Return the index of the first true entry."""
    return int(mask.nonzero()[0, 0]) if mask.any() else None


def first_twin(rows: Tensor) -> Tensor:
    """Return, for each row, the index of the first row that equals it."""
    group = torch.unique(rows, dim=0, return_inverse=True)[1]
    index = torch.arange(len(rows), device=rows.device)
    return index.scatter_reduce(0, group, index, "amin", include_self=False)[group]
