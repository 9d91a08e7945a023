"""A prefix for classifiers that read one token, where no tuned layer mixes tokens.

All that is frozen is skipped, the last block's attention included, and the rest runs on that one
token. A pin then costs as much as one token of the tuned layers.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pintune._model.prefix import Call, first_of, frozen_calls, replaced, stand_in, watched


class _Seen(Exception):
    pass


@dataclass(frozen=True, eq=False)
class TokenPrefix:
    calls: Sequence[Call]  # Of every module that is skipped.
    blocks: tuple[nn.Module, ...]  # Those whose outputs the rest of the model needs.
    last: bool  # The token is a sequence's last, and not its first.
    example: Tensor  # Those outputs at that token, side by side.
    width = 1

    @property
    def taps(self) -> tuple[nn.Module, ...]:
        return self.blocks

    def features(self, outputs: Sequence[Tensor], ends: Tensor) -> Tensor:
        return torch.cat([_token(output, ends * self.last) for output in outputs], 1)

    @contextmanager
    def recording(
        self, keep: Callable[[Tensor], None], ends: Tensor, stop: bool = False
    ) -> Iterator[None]:
        """``ends`` has the position of each sample's last token.

        With ``stop``, the block ends as soon as all is seen: the other tokens need go no further.
        """
        seen: dict[nn.Module, Tensor] = {}

        def see(block: nn.Module, output: Any) -> None:
            seen[block] = _token(first_of(output).detach(), ends * self.last)
            if stop and len(seen) == len(self.blocks):
                raise _Seen

        watchers = {block: watched(block, partial(see, block)) for block in self.blocks}
        with suppress(_Seen), replaced(watchers):
            yield
        keep(torch.cat([seen[block] for block in self.blocks], 1))

    @contextmanager
    def replaying(self, output: Tensor) -> Iterator[None]:
        sizes = {call.module: call.output.shape[2] for call in self.calls}
        parts = output.split([sizes[block] for block in self.blocks], 1)
        given = dict(zip(self.blocks, parts, strict=True))
        with _giving(self.calls, given, len(output)):
            yield


def find_token_prefix(
    model: nn.Module, run: Callable[..., Tensor], ends: Tensor, noise: float
) -> TokenPrefix | None:
    """``run(width=)`` runs a batch whose last tokens are at ``ends``, cut to ``width`` tokens."""
    calls, expected = frozen_calls(list(_untuned(model)), run)
    calls = [c for c in calls if c.output.ndim == 3 and c.output.is_floating_point()]
    shape = calls[-1].output.shape[:2] if calls else (0, 0)
    if shape[0] != len(expected) or shape[1] < 3:
        return None
    calls = [call for call in calls if call.output.shape[:2] == shape]
    for last in (False, True):
        given = {c.module: _token(c.output, ends * last).requires_grad_() for c in calls}
        try:
            with torch.enable_grad(), _giving(calls, given, len(expected)):
                grads = torch.autograd.grad(
                    run(width=1).sum(), [*given.values()], allow_unused=True
                )
            blocks = tuple(block for block, g in zip(given, grads, strict=True) if g is not None)
            example = torch.cat([given[block].detach() for block in blocks], 1)
            light = [replace(call, output=call.output[:0].clone()) for call in calls]
            with (prefix := TokenPrefix(light, blocks, last, example)).replaying(example):
                outputs = run(width=1)
            if outputs.shape == expected.shape and (outputs - expected).abs().max() <= noise:
                return prefix
        except Exception:  # The model needs its other tokens.
            continue
    return None


def _untuned(module: nn.Module) -> Iterator[nn.Module]:
    """The largest modules that have weights, and none that is tuned."""
    for child in module.children():
        flags = [parameter.requires_grad for parameter in child.parameters()]
        if any(flags) or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _untuned(child)
        elif flags:
            yield child


def _token(output: Tensor, positions: Tensor) -> Tensor:
    return output[torch.arange(len(output)), positions]


def _giving(calls: Sequence[Call], given: Mapping[nn.Module, Tensor], count: int) -> Any:
    def output(call: Call) -> Tensor:
        if call.module in given:
            return given[call.module][:, None].to(call.output.dtype, copy=True)
        return call.output.new_zeros(count, 1, call.output.shape[2])

    return replaced({call.module: partial(stand_in, output(call), call.tail) for call in calls})
