"""What frozen layers have given, kept by input, so that the parts of one call run them once.

A call may ask for a model's answers before it makes its pins, and again after it has tuned.
No verdict comes from a cached prefix. An ``output`` is just what its module would give again.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from pintune._inputs.inputs import Inputs, Streamed
from pintune._model.cache import PrefixCache
from pintune._model.precision import is_half

MOST_ROWS = 100_000


class Reuse:
    """For as long as no parameter of ``model`` changes but the ``tuned`` ones."""

    def __init__(self, model: nn.Module, tuned: Collection[nn.Parameter], room: int) -> None:
        self.model, self.tuned, self._room = model, [*tuned], room
        self._rows: dict[bytes, tuple[PrefixCache, int]] = {}
        self._outputs: dict[bytes, Tensor] = {}
        self.probes: dict[Any, Any] = {}  # What has been found out about the model, by its caller.

    @property
    def room(self) -> int:
        """The bytes that are left."""
        caches = {cache for cache, _ in self._rows.values()}
        taken = [*(cache.store for cache in caches), *self._outputs.values()]
        return max(0, self._room - sum(own.nbytes for own in taken))

    def fill(self, cache: PrefixCache, inputs: Inputs) -> None:
        """With the rows that other caches hold. From now on, this one stands for them."""
        if isinstance(inputs, Streamed) or len(inputs) + len(self._rows) > MOST_ROWS:
            return
        keys, found = [*_keys(inputs)], defaultdict(list)
        for row, key in enumerate(keys):
            if key in self._rows:
                found[self._rows[key][0]].append((row, self._rows[key][1]))
        for other, pairs in found.items():
            rows, theirs = torch.tensor(pairs).unbind(1)
            cache.adopt(rows, other, theirs)
        held = cache.held(torch.arange(len(keys))).tolist()
        for row, key in enumerate(keys):
            if held[row] or key not in self._rows:
                self._rows[key] = cache, row

    def output(self, given: Tensor) -> Tensor | None:
        """Of a frozen module, as it was kept for this input."""
        return self._outputs.get(_digest([given]))

    def keep(self, given: Tensor, output: Tensor) -> None:
        if output.nbytes <= self.room:
            self._outputs[_digest([given])] = output

    def is_frozen(self, module: nn.Module) -> bool:
        return {*self.tuned}.isdisjoint(module.parameters())


_open: ContextVar[Reuse | None] = ContextVar("reuse", default=None)


def reuse_of(model: nn.Module) -> Reuse | None:
    reuse = _open.get()
    return reuse if reuse and reuse.model is model else None


def end_reuse(model: nn.Module, unless: Collection[nn.Parameter] = ()) -> None:
    """It goes on only if it expects just the parameters in ``unless`` to change."""
    if (reuse := reuse_of(model)) and {*unless} != {*reuse.tuned}:
        _open.set(None)


@contextmanager
def reusing(model: nn.Module, tuned: Collection[nn.Parameter], room: int) -> Iterator[None]:
    """Within another such block, that one goes on. Half precision has none: caches are float32."""
    if reuse_of(model) or is_half(model):
        yield
        return
    token = _open.set(Reuse(model, tuned, room))
    try:
        yield
    finally:
        _open.reset(token)


def _keys(inputs: Inputs) -> Iterator[bytes]:
    lengths = [None] * len(inputs) if inputs.lengths is None else inputs.lengths.tolist()
    for row, length in enumerate(lengths):
        yield _digest(inputs.take(slice(row, row + 1), length))


def _digest(tensors: Collection[Tensor]) -> bytes:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()
