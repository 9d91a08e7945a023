"""Run many texts that start alike. A system prompt or a list of tools is then read only once."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from pintune._inputs.arrays import MASK
from pintune._language.metric import batches
from pintune._model.state import device_of

CACHED_TOKENS = 32  # Each row of a batch has a copy of the cache. So many count as one new token.


class Opening:
    """Of ``ids``, only ``length`` are cached: none, unless the model keeps plain keys and values."""

    def __init__(self, model: Any, ids: list[int]) -> None:
        self._model, self._cache, self.length = model, None, 0
        if ids:
            tokens = torch.tensor([ids], device=device_of(model))
            cache = getattr(model.base_model(tokens, use_cache=True), "past_key_values", None)
            kinds = {type(layer).__name__ for layer in getattr(cache, "layers", [None])}
            if kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}:
                self._cache, self.length = cache, len(ids)

    def batches(self, texts: Sequence[Sequence[int]], tokens: int) -> Iterator[list[int]]:
        costs = [len(ids) - self.length + self.length // CACHED_TOKENS for ids in texts]
        return batches(costs, tokens)

    @contextmanager
    def taken_as_read(self) -> Iterator[None]:
        """The model is then given texts without their first ``length`` tokens."""

        def resume(_: nn.Module, args: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            cache, mask = copy.deepcopy(self._cache), named[MASK]
            if cache is None:
                return args, named
            cache.batch_repeat_interleave(len(mask))
            mask = nn.functional.pad(mask, (self.length, 0), value=1)
            return args, named | {"past_key_values": cache, "use_cache": True, MASK: mask}

        with self._model.register_forward_pre_hook(resume, with_kwargs=True):
            yield
