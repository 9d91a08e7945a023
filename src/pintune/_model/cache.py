"""The output of a frozen prefix, stored by sample."""

import copy

import torch
from torch import Tensor

from pintune._model.folded import Folded
from pintune._model.module_prefix import ModulePrefix
from pintune._model.prefix import Prefix

ADOPTED_TOKENS = 2048

AnyPrefix = Prefix | ModulePrefix | Folded


class PrefixCache:
    """The prefix's output for rows of one set, stored without padding."""

    def __init__(self, prefix: AnyPrefix, lengths: Tensor, ragged: bool, room: int) -> None:
        self.prefix = prefix
        self._ragged = ragged
        self._lengths = lengths if ragged else torch.ones_like(lengths)
        unit = prefix.example[0, 0] if ragged else prefix.example[0]
        capacity = min(int(self._lengths.sum()), room // max(unit.nbytes, 1))
        self.store = unit.new_empty((capacity, *unit.shape))
        self._start = torch.full_like(lengths, -1)
        self._used = 0

    def emptied(self) -> "PrefixCache":
        """Another with as much room."""
        cache = copy.copy(self)
        cache.store, cache._used = torch.empty_like(self.store), 0
        cache._start = torch.full_like(self._start, -1)
        return cache

    @property
    def share(self) -> float:
        """How full it is."""
        return self._used / max(1, len(self.store))

    def holds(self, rows: Tensor) -> bool:
        return bool(self.held(rows).all())

    def held(self, rows: Tensor) -> Tensor:
        return self._start[rows] >= 0

    def fits(self, rows: Tensor) -> bool:
        new = rows[self._start[rows] < 0]
        return self._used + int(self._lengths[new].sum()) <= len(self.store)

    def put(self, rows: Tensor, output: Tensor) -> None:
        new = self._start[rows] < 0
        lengths = self._lengths[rows] * new
        tokens = output if self._ragged else output[:, None]
        tokens = tokens[(torch.arange(tokens.shape[1]) < lengths[:, None]).to(tokens.device)]
        self.store[self._used : self._used + len(tokens)] = tokens
        self._start[rows[new]] = (self._used + lengths.cumsum(0) - lengths)[new]
        self._used += len(tokens)

    def adopt(self, rows: Tensor, other: "PrefixCache", theirs: Tensor) -> None:
        """Take over what ``other`` holds of the same samples, under its own numbers."""
        forms = {
            (c.prefix.blocks, c.prefix.width, c._ragged, c.store.shape[1:]) for c in (self, other)
        }
        alike = len(forms) == 1
        held = (other._start[theirs] >= 0).nonzero()[:, 0]
        if alike and other.store.device == self.store.device and len(held):
            for part in held.split(max(1, ADOPTED_TOKENS // int(self._lengths.max()))):
                if self.fits(rows[part]):
                    self.put(rows[part], other.get(theirs[part]))

    def get(self, rows: Tensor, places: Tensor | None = None) -> Tensor:
        """Of all tokens, or those at ``places``.

        Padded positions repeat the last token. They are masked, so any finite value serves.
        """
        lengths = self._lengths[rows, None]
        places = torch.arange(int(lengths.max())) if places is None else places
        index = self._start[rows, None] + places.minimum(lengths - 1)
        tokens = self.store[index.to(self.store.device)]
        return tokens if self._ragged else tokens[:, 0]
