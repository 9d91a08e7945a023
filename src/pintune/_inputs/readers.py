"""Read some rows of inputs that stay outside memory: in mapped files, or behind a ``Dataset``."""

import mmap
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset

from pintune._inputs.arrays import (
    COPY_BELOW_BYTES,
    MASK,
    as_tensor,
    from_parts,
    parts_of,
    require_equal_rows,
)

# The system maps more than it is asked for, so pages are given back after this many rows.
MAPPED_ROWS = 256
TARGET_KEYS = ("labels", "label")


class Reader(Protocol):
    def __len__(self) -> int: ...

    def read(self, rows: Tensor) -> tuple[Any, Tensor | None]:
        """A fresh batch in the structure that the model takes, and its answers if it has any."""


def reader_of(x: Any, *, labelled: bool = False) -> Reader | None:
    """``None`` for inputs that are in memory, or small enough to be."""
    if isinstance(x, IterableDataset | DataLoader):
        raise ValueError(
            f"pins are read again by their row, which a {type(x).__name__} can't do; "
            "pass a Dataset with __getitem__ and __len__"
        )
    if isinstance(x, Dataset) or hasattr(x, "__getitems__"):
        return Items(x, labelled)
    parts = parts_of(x)[2].values()
    large = any(isinstance(p, np.memmap) and p.nbytes >= COPY_BELOW_BYTES for p in parts)
    return Mapped(x) if large else None


class Mapped:
    """Arrays of which some are memory maps."""

    def __init__(self, x: Any) -> None:
        self._structure, self._keys, named = parts_of(x)
        self._arrays = {
            name: part if isinstance(part, np.memmap) else as_tensor(part, name)
            for name, part in named.items()
        }
        require_equal_rows(self._arrays)

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def read(self, rows: Tensor) -> tuple[Any, None]:
        leaves = [
            as_tensor(_copied(part, rows), name) if isinstance(part, np.memmap) else part[rows]
            for name, part in self._arrays.items()
        ]
        return from_parts(self._structure, self._keys, leaves), None


def _copied(array: np.memmap, rows: Tensor) -> np.ndarray:
    """Pages that were read count as the process's memory until they are released."""
    mapping: Any = array
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    # Releasing a copy-on-write map would lose the changes made to it.
    release = hasattr(mapping, "madvise") and array.mode != "c"
    copy = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for start in range(0, len(rows), MAPPED_ROWS):
        copy[start : start + MAPPED_ROWS] = array[rows[start : start + MAPPED_ROWS].numpy()]
        if release:
            mapping.madvise(mmap.MADV_DONTNEED)
    return copy


class Items:
    """A map-style dataset. If ``labelled``, each item brings its answer."""

    def __init__(self, dataset: Any, labelled: bool) -> None:
        if not hasattr(dataset, "__len__"):
            raise ValueError("the dataset has no __len__")
        self._dataset, self._labelled = dataset, labelled

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, rows: Tensor) -> tuple[Any, Tensor | None]:
        numbers, dataset = rows.tolist(), self._dataset
        several = getattr(dataset, "__getitems__", None)
        items = several(numbers) if several else [dataset[number] for number in numbers]
        if not self._labelled:
            return _collated(items, numbers), None
        inputs, answers = zip(*map(_with_answer, items), strict=True)
        return _collated(inputs, numbers), _stacked(answers, "y", numbers)


def _with_answer(item: Any) -> tuple[Any, Any]:
    if isinstance(item, tuple | list) and len(item) > 1:
        return item[0] if len(item) == 2 else tuple(item[:-1]), item[-1]
    for key in TARGET_KEYS if isinstance(item, Mapping) else ():
        if key in item:
            return {k: v for k, v in item.items() if k not in TARGET_KEYS}, item[key]
    raise ValueError(
        "without y, the dataset's items must be pairs (x, y), or mappings with the key 'labels'"
    )


def _collated(items: Sequence[Any], numbers: list[int]) -> Any:
    first = items[0]
    if not isinstance(first, Mapping | tuple):
        return _stacked(items, "x", numbers)
    keys = list(first) if isinstance(first, Mapping) else range(len(first))
    for number, item in zip(numbers, items, strict=True):
        if len(item) != len(first) or (isinstance(first, Mapping) and item.keys() != first.keys()):
            raise ValueError(f"rows {numbers[0]} and {number} of the dataset have different parts")
    columns = {
        key: _stacked([item[key] for item in items], f"x[{key!r}]", numbers, MASK in keys)
        for key in keys
    }
    return columns if isinstance(first, Mapping) else tuple(columns.values())


def _stacked(values: Sequence[Any], name: str, numbers: list[int], pad: bool = False) -> Tensor:
    """With ``pad``, as for a tokenizer's output, shorter sequences are filled with zeros."""
    if not isinstance(values[0], Tensor) and not pad:
        return as_tensor(values, name)
    tensors = [value if isinstance(value, Tensor) else as_tensor(value, name) for value in values]
    try:
        ragged = pad and tensors[0].ndim > 0
        return as_tensor(pad_sequence(tensors, True) if ragged else torch.stack(tensors), name)
    except RuntimeError as error:
        odd = next((i for i, t in enumerate(tensors) if t.shape != tensors[0].shape), None)
        if odd is None:
            raise
        raise ValueError(
            f"{name} has shape {tuple(tensors[0].shape)} in row {numbers[0]}, "
            f"but {tuple(tensors[odd].shape)} in row {numbers[odd]}"
        ) from error
