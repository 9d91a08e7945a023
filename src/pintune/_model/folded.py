"""The prefix of a model that is called once for each of a sample's sequences."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from pintune._inputs.arrays import MASK, padded
from pintune._model.module_prefix import ModulePrefix
from pintune._model.prefix import Prefix, replaced


class Folded:
    """A sample's sequences are cached side by side, along the last axis but one."""

    taps: tuple[nn.Module, ...] = ()

    def __init__(self, model: nn.Module, prefix: Prefix | ModulePrefix, sequences: int) -> None:
        self._model, self._prefix = model, prefix
        self.blocks, self.width = prefix.blocks, prefix.width
        self.example = self._fold([prefix.example] * sequences)

    def features(self, outputs: Sequence[Tensor], ends: Tensor) -> Tensor:
        raise NotImplementedError("it has no taps")

    @contextmanager
    def recording(
        self, keep: Callable[[Tensor], None], ends: Tensor, stop: bool = False
    ) -> Iterator[None]:
        """It never stops early. Sequences end at different places, so ``ends`` says nothing."""
        seen: list[Tensor] = []
        with self._around(lambda *_: self._prefix.recording(seen.append, 0 * ends)):
            yield
        keep(self._fold(seen))

    def replaying(self, output: Tensor) -> AbstractContextManager[None]:
        def replay(number: int, tokens: int) -> AbstractContextManager[None]:
            own = output.select(-2, number)
            return self._prefix.replaying(own if self.width else padded(own, tokens))

        return self._around(replay)

    def _around(
        self, context: Callable[[int, int], AbstractContextManager[None]]
    ) -> AbstractContextManager[None]:
        """Each call of the model runs in the ``context`` for its number and its tokens."""
        forward, numbers = self._model.forward, count()

        def within(*args: Any, **named: Any) -> Any:
            batch = next(own for own in (named, *args) if isinstance(own, Mapping) and MASK in own)
            with context(next(numbers), batch[MASK].shape[1]):
                return forward(*args, **named)

        return replaced({self._model: within})

    def _fold(self, outputs: Sequence[Tensor]) -> Tensor:
        widest = max(output.shape[1] for output in outputs)
        return torch.stack([own if self.width else padded(own, widest) for own in outputs], -2)
