"""A prefix that ends right before the tuned layers, and so inside a block.

Every frozen module that runs before them is skipped, the last block's attention included. The
outputs that the rest of the model needs are cached side by side.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pintune._model.prefix import Call, first_of, frozen_calls, replaced, stand_in, watched


class _Seen(Exception):
    pass


@dataclass(frozen=True, eq=False)
class ModulePrefix:
    """For all tokens."""

    calls: Sequence[Call]  # Of every module that is skipped.
    blocks: tuple[nn.Module, ...]  # Those whose outputs the rest of the model needs.
    example: Tensor

    @property
    def width(self) -> int | None:
        """The tokens that the rest of the model runs on, if not all."""
        return None

    @property
    def taps(self) -> tuple[nn.Module, ...]:
        return self.blocks

    def features(self, outputs: Sequence[Tensor], ends: Tensor) -> Tensor:
        return torch.cat([self._kept(output, ends) for output in outputs], -1)

    @contextmanager
    def recording(
        self, keep: Callable[[Tensor], None], ends: Tensor, stop: bool = False
    ) -> Iterator[None]:
        """``ends`` has the position of each sample's last token.

        With ``stop``, the block ends as soon as all is seen, if fewer tokens need to go on.
        """
        seen: dict[nn.Module, Tensor] = {}

        def see(block: nn.Module, output: Any) -> None:
            seen[block] = self._kept(first_of(output).detach(), ends).clone()
            if stop and self.width and len(seen) == len(self.blocks):
                raise _Seen

        watchers = {block: watched(block, partial(see, block)) for block in self.blocks}
        with suppress(_Seen), replaced(watchers):
            yield
        keep(torch.cat([seen[block] for block in self.blocks], -1))

    def replaying(self, output: Tensor) -> AbstractContextManager[None]:
        sizes = {call.module: call.output.shape[2] for call in self.calls}
        output = output[:, None] if self.width else output
        parts = output.split([sizes[block] for block in self.blocks], 2)
        return _giving(self.calls, dict(zip(self.blocks, parts, strict=True)), output.shape[:2])

    def _kept(self, output: Tensor, ends: Tensor) -> Tensor:
        return output


@dataclass(frozen=True, eq=False)
class TokenPrefix(ModulePrefix):
    """For a classifier that reads one token, where no tuned layer mixes tokens.

    The rest runs on that one token, so a pin costs as much as one token of the tuned layers.
    """

    last: bool  # The token is a sequence's last, and not its first.

    @property
    def width(self) -> int:
        return 1

    def _kept(self, output: Tensor, ends: Tensor) -> Tensor:
        return output[torch.arange(len(output)), ends * self.last]


def find_module_prefix(
    model: nn.Module, run: Callable[..., Tensor], ends: Tensor | None, noise: float
) -> ModulePrefix | None:
    """``run(width=)`` runs a batch, cut to ``width`` tokens.

    With ``ends``, the positions of its last tokens, a prefix for one token is tried first.
    """
    calls, expected = frozen_calls(list(_untuned(model)), run)
    calls = [c for c in calls if c.output.ndim == 3 and c.output.is_floating_point()]
    shape = calls[-1].output.shape[:2] if calls else (0, 0)
    if shape[0] != len(expected):
        return None
    calls = [call for call in calls if call.output.shape[:2] == shape]
    light = [replace(call, output=call.output[:0].clone()) for call in calls]
    blank = light, tuple(call.module for call in calls), expected
    single = () if ends is None or shape[1] < 3 else (False, True)
    for prefix in (*(TokenPrefix(*blank, last) for last in single), ModulePrefix(*blank)):
        rest = partial(run, width=1) if prefix.width else run
        given = {
            c.module: prefix._kept(c.output, torch.as_tensor(0) if ends is None else ends)
            for c in calls
        }
        with suppress(Exception):  # The model needs something else, such as its other tokens.
            blocks = _needed(calls, given, rest)
            example = torch.cat([given[block] for block in blocks], -1)
            with (prefix := replace(prefix, blocks=blocks, example=example)).replaying(example):
                outputs = rest()
            if outputs.shape == expected.shape and (outputs - expected).abs().max() <= noise:
                return prefix
    return None


def _needed(
    calls: Sequence[Call], outputs: Mapping[nn.Module, Tensor], run: Callable[[], Tensor]
) -> tuple[nn.Module, ...]:
    given = {
        m: y.reshape(len(y), -1, y.shape[-1]).detach().requires_grad_() for m, y in outputs.items()
    }
    with torch.enable_grad(), _giving(calls, given, next(iter(given.values())).shape[:2]):
        grads = torch.autograd.grad(run().sum(), [*given.values()], allow_unused=True)
    return tuple(module for module, grad in zip(given, grads, strict=True) if grad is not None)


def _untuned(module: nn.Module) -> Iterator[nn.Module]:
    """The largest modules that have weights, and none that is tuned."""
    for child in module.children():
        flags = [parameter.requires_grad for parameter in child.parameters()]
        if any(flags) or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _untuned(child)
        elif flags:
            yield child


def _giving(
    calls: Sequence[Call], given: Mapping[nn.Module, Tensor], shape: Sequence[int]
) -> AbstractContextManager[None]:
    def output(call: Call) -> Tensor:
        if call.module in given:
            return given[call.module].to(call.output.dtype, copy=True)
        return call.output.new_zeros(*shape, call.output.shape[2])

    return replaced({call.module: partial(stand_in, output(call), call.tail) for call in calls})
