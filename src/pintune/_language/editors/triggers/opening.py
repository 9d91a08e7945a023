"""Read the start of some texts once, and run the model on the rest as often as needed.

A system prompt or a list of tools is the same for all probes, and no neuron changes what comes
before the token that it fires on.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pintune._inputs.arrays import MASK
from pintune._language.metric import batches
from pintune._model.state import device_of

CACHED_TOKENS = 32  # Each row of a batch has a copy of the cache. So many count as one new token.


@dataclass(frozen=True, eq=False)
class Opening:
    """The keys and values of ``length`` tokens: of one text that all rows share, or of each row."""

    model: Any
    length: int = 0
    cache: Any = None
    keyword: str = ""  # For the cache. Versions of transformers differ in it.

    def extended(self, ids: Sequence[Sequence[int]]) -> "Opening":
        """By rows of equal length. It stays as it is unless the model has a plain cache."""
        if not ids[0]:
            return self
        tokens = torch.tensor(ids, device=device_of(self.model))
        options = self._resumed(torch.ones_like(tokens), None) | {"use_cache": True}
        for name, own in self.model.base_model(tokens, **options).items():
            kinds = {type(layer).__name__ for layer in getattr(own, "layers", [None])}
            if kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}:
                return Opening(self.model, self.length + len(ids[0]), own, name)
        return self

    def for_generate(self, rows: int) -> dict[str, Any]:
        """Options with which ``generate()`` goes on from here, for prompts that start with it."""
        if self.cache is None:
            return {}
        cache = self._resumed(torch.ones(rows, 1, device=device_of(self.model)), None)[self.keyword]
        return {self.keyword: cache, "cache_implementation": None, "use_cache": True}

    def batches(self, texts: Sequence[Sequence[int]], tokens: int) -> Iterator[list[int]]:
        costs = [len(ids) - self.length + self.length // CACHED_TOKENS for ids in texts]
        return batches(costs, tokens)

    @contextmanager
    def taken_as_read(self, rows: Tensor | None = None) -> Iterator[None]:
        """The model is then given texts without their first tokens: all, or those ``rows``."""

        def resume(_: nn.Module, args: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, named | self._resumed(named[MASK], rows)

        with self.model.register_forward_pre_hook(resume, with_kwargs=True):
            yield

    def _resumed(self, mask: Tensor, rows: Tensor | None) -> dict[str, Any]:
        if self.cache is None:
            return {MASK: mask}
        cache, last = copy.deepcopy(self.cache), len(self.cache.layers[0].keys) - 1
        rows = torch.arange(len(mask)) if rows is None else rows
        cache.batch_select_indices(rows.clamp(max=last).to(mask.device))
        mask = nn.functional.pad(mask, (self.length, 0), value=1)
        return {self.keyword: cache, "use_cache": True, MASK: mask}
