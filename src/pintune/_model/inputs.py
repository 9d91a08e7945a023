"""Model inputs in any accepted structure, samples first."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

MASK = "attention_mask"
# Small arrays are copied, so that a caller may reuse them. Large ones are shared to save memory.
COPY_BELOW_BYTES = 32 * 2**20


def as_samples(value: Any, name: str) -> Tensor:
    """``value`` as a tensor of finite numbers with samples along the first axis."""
    if isinstance(value, Tensor):
        tensor = value.detach()
        if tensor.layout != torch.strided:
            raise ValueError(f"{name} is sparse; pass {name}.to_dense()")
    else:
        tensor = _from_array(value, name)
    if tensor.ndim == 0:
        raise ValueError(f"{name} is a single number; it needs one entry per sample")
    if tensor.is_complex():
        raise ValueError(f"{name} is complex; pass torch.view_as_real({name})")
    # A sum is the quickest test. It can also overflow, so it only tells when to look closer.
    if tensor.is_floating_point() and not tensor.sum().isfinite():
        bad = (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero()
        if len(bad):
            raise ValueError(f"{name} has NaN or infinity in row {int(bad[0])}")
    return tensor.clone() if tensor.nbytes < COPY_BELOW_BYTES else tensor


def _from_array(value: Any, name: str) -> Tensor:
    if isinstance(value, list) and any(isinstance(v, Tensor) and v.ndim for v in value):
        raise ValueError(
            f"{name} is a list of tensors; use torch.stack for samples, "
            "or a tuple for several arguments of the model"
        )
    try:
        array = np.asarray(value, order="C")
    except ValueError as error:
        raise ValueError(f"the rows of {name} differ in length; pad them") from error
    if array.dtype.kind not in "biufc":
        raise ValueError(
            f"{name} must hold numbers, not {array.dtype} values; "
            "tokenize texts and turn class names into indices first"
        )
    with warnings.catch_warnings():
        # torch warns of read-only arrays such as memory maps. Nothing writes to these.
        warnings.simplefilter("ignore", UserWarning)
        return torch.from_numpy(array)


def _padded(sequences: Tensor, width: int) -> Tensor:
    return torch.nn.functional.pad(
        sequences, [0, 0] * (sequences.ndim - 2) + [0, width - sequences.shape[1]]
    )


@dataclass(frozen=True, eq=False)
class Inputs:
    """Tensors with equally many rows, and the structure in which the model takes them.

    ``index`` picks rows of ``leaves``, so that a subset of a large set copies nothing.
    """

    leaves: tuple[Tensor, ...]
    structure: str  # "tensor", "tuple", "mapping", or that of `language`
    keys: tuple[str, ...]
    index: Tensor

    @classmethod
    def of(cls, x: Any) -> "Inputs":
        if isinstance(x, Inputs):
            return x
        if isinstance(x, Mapping):
            if not all(isinstance(key, str) for key in x):
                raise ValueError("the keys of x must be strings: they name the model's arguments")
            structure, keys = "mapping", tuple(sorted(x))
            named = {f"x[{key!r}]": x[key] for key in keys}
        elif isinstance(x, tuple):
            structure, keys, named = "tuple", (), {f"x[{i}]": v for i, v in enumerate(x)}
        else:
            structure, keys, named = "tensor", (), {"x": x}
        if not named:
            raise ValueError("x holds no tensors")
        leaves = tuple(as_samples(value, name) for name, value in named.items())
        if len({len(leaf) for leaf in leaves}) > 1:
            counts = ", ".join(f"{n} has {len(v)}" for n, v in zip(named, leaves, strict=True))
            raise ValueError(f"the parts of x differ in their number of rows: {counts}")
        return cls(leaves, structure, keys, torch.arange(len(leaves[0])))

    def __len__(self) -> int:
        return len(self.index)

    @classmethod
    def join(cls, parts: Sequence["Inputs"]) -> "Inputs":
        """One copy of ``parts``, which have one signature. Sequences are padded with zeros."""
        if len(parts) == 1:
            return parts[0]
        first, leaves = parts[0], []
        for like, pieces in zip(
            first.leaves, zip(*(part.take(slice(None)) for part in parts), strict=True), strict=True
        ):
            if first.is_sequence(like):
                width = max(piece.shape[1] for piece in pieces)
                pieces = tuple(_padded(piece, width) for piece in pieces)
            leaves.append(torch.cat([piece.to(like.device) for piece in pieces]))
        return cls(tuple(leaves), first.structure, first.keys, torch.arange(len(leaves[0])))

    @property
    def nbytes(self) -> int:
        return len(self) * sum(leaf[:1].nbytes for leaf in self.leaves)

    def subset(self, rows: Tensor) -> "Inputs":
        return replace(self, index=self.index[rows])

    def take(self, rows: Tensor | slice, width: int | None = None) -> list[Tensor]:
        """Fresh copies of ``rows`` of every leaf, with sequences cut to ``width`` tokens."""
        index = self.index[rows]
        return [
            (leaf[:, :width] if self.is_sequence(leaf) else leaf).index_select(
                0, index.to(leaf.device)
            )
            for leaf in self.leaves
        ]

    def assemble(self, leaves: Sequence[Tensor]) -> Any:
        """``leaves`` in the structure that ``x`` was given in."""
        if self.keys:
            return dict(zip(self.keys, leaves, strict=True))
        return tuple(leaves) if self.structure == "tuple" else leaves[0]

    @cached_property
    def mask(self) -> Tensor | None:
        """The attention mask of a tokenizer's batch: ``(rows of leaves, tokens)``."""
        mask = self.leaves[self.keys.index(MASK)] if MASK in self.keys else None
        return mask if mask is not None and mask.ndim == 2 else None

    def is_sequence(self, leaf: Tensor) -> bool:
        return self.mask is not None and leaf.shape[:2] == self.mask.shape

    @cached_property
    def lengths(self) -> Tensor | None:
        """Each row's number of tokens up to its last unmasked one."""
        if self.mask is None:
            return None
        padding = (self.mask != 0).flip(1).byte().argmax(1).cpu()
        return (self.mask.shape[1] - padding)[self.index]

    def signature(self, *, any_width: bool = False) -> tuple[Any, ...]:
        """Equal for inputs that the model treats alike."""
        shapes = (v.shape[1 + (any_width and self.is_sequence(v)) :] for v in self.leaves)
        return self.structure, self.keys, tuple(v.dtype for v in self.leaves), tuple(shapes)

    def describe(self) -> str:
        parts = [f"{v.dtype} of shape {(len(self), *v.shape[1:])}" for v in self.leaves]
        if self.keys:
            parts = [f"{key}: {part}" for key, part in zip(self.keys, parts, strict=True)]
        return ", ".join(parts)
