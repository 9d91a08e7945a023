"""Model inputs in any accepted structure, samples first."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pintune._inputs.arrays import (
    MASK,
    as_samples,
    from_parts,
    padded,
    parts_of,
    require_equal_rows,
    require_finite,
)
from pintune._inputs.checksums import row_sums
from pintune._inputs.readers import Reader, reader_of

CHECKSUM_BYTES = 4 * 2**20
SCAN_BYTES, SCAN_ROWS = 8 * 2**20, 4096


@dataclass(frozen=True, eq=False)
class Inputs:
    """Tensors with equally many rows, and the structure in which the model takes them.

    ``index`` picks rows of ``leaves``, so that a subset of a large set copies nothing.
    """

    leaves: tuple[Tensor, ...]
    structure: str  # "tensor", "tuple", "mapping", or a mapping that a kind of pin names
    keys: tuple[str, ...]
    index: Tensor

    @classmethod
    def of(cls, x: Any) -> "Inputs":
        if isinstance(x, Inputs):
            return x
        if (reader := reader_of(x)) is not None:
            return Streamed.scan(reader)[0]
        structure, keys, named = parts_of(x)
        named = {name: as_samples(value, name) for name, value in named.items()}
        require_equal_rows(named)
        leaves = tuple(named.values())
        return cls(leaves, structure, keys, torch.arange(len(leaves[0])))

    def __len__(self) -> int:
        return len(self.index)

    @classmethod
    def join(cls, parts: Sequence["Inputs"], fill: Sequence[Tensor] | None) -> "Inputs":
        """One copy of ``parts``, which differ only in width. ``fill`` is as from ``padding``."""
        if len(parts) == 1:
            return parts[0]
        first, leaves = parts[0], []
        columns = zip(*(part.take(slice(None)) for part in parts), strict=True)
        for i, (like, pieces) in enumerate(zip(first.leaves, columns, strict=True)):
            if first.is_sequence(like):
                width = max(piece.shape[1] for piece in pieces)
                pieces = tuple(padded(p, width, None if fill is None else fill[i]) for p in pieces)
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
        return from_parts(self.structure, self.keys, leaves)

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

    @property
    def tokens(self) -> Tensor:
        """Each row's number of unmasked tokens."""
        assert self.mask is not None
        return (self.mask != 0).sum(1).cpu()[self.index]

    def right_padded(self) -> tuple["Inputs", Tensor | None]:
        """With any padding moved from the left to the right, and where each token came from."""
        if self.mask is None or not len(self) or self.mask[:, 0].all():
            return self, None
        leaves, width = self.take(slice(None)), self.mask.shape[1]
        first = (leaves[self.keys.index(MASK)] != 0).byte().argmax(1, keepdim=True).cpu()
        origin, rows = (torch.arange(width) + first) % width, torch.arange(len(self))
        moved = (
            leaf[rows[:, None], origin] if self.is_sequence(like) else leaf
            for leaf, like in zip(leaves, self.leaves, strict=True)
        )
        return Inputs(tuple(moved), self.structure, self.keys, rows), origin

    @cached_property
    def padding(self) -> tuple[Tensor, ...] | None:
        """What each leaf holds at a padded place. Some models find a text's end by that token."""
        if self.mask is None or self.lengths is None or self.lengths.min() == self.mask.shape[1]:
            return None
        pairs = zip(self.take(self.lengths.argmin()[None]), self.leaves, strict=True)
        return tuple(v[0, -1] if self.is_sequence(like) else v[:0] for v, like in pairs)

    def checksums(self, *, thorough: bool = True) -> Tensor:
        """Equal for equal rows, however they are padded."""
        step = max(1, CHECKSUM_BYTES // max(1, sum(leaf[:1].nbytes for leaf in self.leaves)))
        step *= 1 if thorough else 4
        whole = len(self) * 2 > len(self.leaves[0])  # Then summing all rows beats gathering some.
        sums = torch.empty(len(self.leaves[0]) if whole else len(self), dtype=torch.int32)
        sequences = [self.is_sequence(leaf) for leaf in self.leaves]
        for start in range(0, len(sums), step):
            rows = slice(start, start + step)
            chunk = [leaf[rows] for leaf in self.leaves] if whole else self.take(rows)
            mask = None if self.mask is None else chunk[self.keys.index(MASK)]
            sums[rows] = row_sums(chunk, sequences, mask, thorough)
        return sums[self.index] if whole else sums

    def signature(self, *, any_width: bool = False) -> tuple[Any, ...]:
        """Equal for inputs that the model treats alike."""
        shapes = (v.shape[1 + (any_width and self.is_sequence(v)) :] for v in self.leaves)
        return self.structure, self.keys, tuple(v.dtype for v in self.leaves), tuple(shapes)

    def describe(self) -> str:
        parts = [f"{v.dtype} of shape {(len(self), *v.shape[1:])}" for v in self.leaves]
        if self.keys:
            parts = [f"{key}: {part}" for key, part in zip(self.keys, parts, strict=True)]
        return ", ".join(parts)


@dataclass(frozen=True, eq=False)
class Streamed(Inputs):
    """Inputs that are read when they are needed. ``leaves`` have their shapes, and no memory."""

    reader: Reader
    sums: Tensor  # By row of the reader, like `widths`.
    widths: Tensor | None
    filled: bool  # Rows differ in width, and are padded with zeros as they are read.

    @classmethod
    def scan(cls, reader: Reader) -> tuple["Streamed", Tensor | None]:
        """Check every row, in one pass. Also gives the answers, if the rows bring any."""
        count = len(reader)
        if not count:
            raise ValueError("the dataset has no rows")
        first, again = (Inputs.of(reader.read(torch.arange(min(count, 2)))[0]) for _ in range(2))
        if not all(map(torch.equal, first.leaves, again.leaves)):
            raise ValueError("the dataset gives other inputs each time; turn off its augmentation")
        step = min(SCAN_ROWS, max(1, SCAN_BYTES * len(first) // max(1, first.nbytes)))
        sums, widths = torch.empty(count, dtype=torch.int32), torch.zeros(count, dtype=torch.long)
        answers, widest = None, 0
        for rows in torch.arange(count).split(step):
            x, y = reader.read(rows)
            chunk = _checked(x, first, int(rows[0]))
            sums[rows] = chunk.checksums()
            if chunk.mask is not None and chunk.lengths is not None:
                widths[rows], widest = chunk.lengths, max(widest, chunk.mask.shape[1])
            if y is not None:
                answers = y.new_empty(count, *y.shape[1:]) if answers is None else answers
                if y.shape[1:] != answers.shape[1:]:
                    raise ValueError(f"y changes its shape in row {int(rows[0])}")
                answers = answers.to(torch.promote_types(answers.dtype, y.dtype))
                answers[rows] = y.to(answers)
        rows_of = [padded(v[:1], widest) if first.is_sequence(v) else v[:1] for v in first.leaves]
        leaves = tuple(row.expand(count, *row.shape[1:]) for row in rows_of)
        layout = leaves, first.structure, first.keys, torch.arange(count)
        filled = widest > 0 and reader.read(widths.argmin()[None])[0][MASK].shape[1] < widest
        return cls(*layout, reader, sums, widths if widest else None, filled), answers

    def take(self, rows: Tensor | slice, width: int | None = None) -> list[Tensor]:
        if not len(index := self.index[rows]):
            return [leaf[:0].clone() for leaf in self.leaves]
        read = parts_of(self.reader.read(index)[0])[2].values()
        return [
            padded(leaf, width or like.shape[1]) if self.is_sequence(like) else leaf
            for leaf, like in zip(read, self.leaves, strict=True)
        ]

    @cached_property
    def lengths(self) -> Tensor | None:
        return None if self.widths is None else self.widths[self.index]

    @property
    def tokens(self) -> Tensor:
        assert self.lengths is not None
        return self.lengths

    def right_padded(self) -> tuple[Inputs, None]:
        return self, None

    def checksums(self, *, thorough: bool = True) -> Tensor:
        assert thorough, "the scan made only this kind"
        return self.sums[self.index]


def _checked(x: Any, like: Inputs, first_row: int) -> Inputs:
    structure, keys, named = parts_of(x)
    for name, leaf in named.items():
        require_finite(leaf, name, first_row)
    leaves = tuple(named.values())
    chunk = Inputs(leaves, structure, keys, torch.arange(len(leaves[0])))
    if chunk.signature(any_width=True) != like.signature(any_width=True):
        raise ValueError(
            f"from row {first_row} the inputs are {chunk.describe()}, "
            f"but the first are {like.describe()}"
        )
    return chunk
