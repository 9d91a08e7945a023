"""The prefix of a model that runs several sequences for each sample, in one batch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from torch import Tensor, nn

from pintune._model.prefix import Prefix
from pintune._model.token_prefix import TokenPrefix


class Folded:
    """A sample's sequences are cached side by side, along the last axis but one."""

    taps: tuple[nn.Module, ...] = ()

    def __init__(self, prefix: Prefix | TokenPrefix, sequences: int) -> None:
        self._prefix, self._sequences = prefix, sequences
        self.blocks, self.width = prefix.blocks, prefix.width
        self.example = self._fold(prefix.example)

    def features(self, outputs: Sequence[Tensor], ends: Tensor) -> Tensor:
        return self._fold(self._prefix.features(outputs, ends.repeat_interleave(self._sequences)))

    def recording(
        self, keep: Callable[[Tensor], None], ends: Tensor, stop: bool = False
    ) -> AbstractContextManager[None]:
        ends = ends.repeat_interleave(self._sequences)
        return self._prefix.recording(lambda output: keep(self._fold(output)), ends, stop)

    def replaying(self, output: Tensor) -> AbstractContextManager[None]:
        return self._prefix.replaying(output.movedim(-2, 1).flatten(0, 1))

    def _fold(self, output: Tensor) -> Tensor:
        return output.unflatten(0, (-1, self._sequences)).movedim(1, -2)
