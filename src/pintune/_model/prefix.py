"""The frozen prefix: blocks that run before any tuned parameter need to run only once per pin."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

# Below this many parameters, running a prefix is as quick as looking it up.
WORTH_SKIPPING = 200_000
TRIES = 4


@dataclass(frozen=True, eq=False)
class Call:
    module: nn.Module
    output: Tensor
    tail: int | None  # If the module returns a tuple, the entries after the first.


@dataclass(frozen=True, eq=False)
class Prefix:
    """Frozen blocks in the order they run. The model needs only the output of the last."""

    blocks: tuple[nn.Module, ...]
    tails: tuple[int | None, ...]
    example: Tensor  # The last block's output on the probe's batch.
    width = None  # The rest of the model runs on all tokens.

    @property
    def taps(self) -> tuple[nn.Module, ...]:
        """The modules whose outputs make the ``features`` that are cached."""
        return self.blocks[-1:]

    def features(self, outputs: Sequence[Tensor], ends: Tensor) -> Tensor:
        return outputs[0]

    @contextmanager
    def recording(
        self, keep: Callable[[Tensor], None], ends: Tensor, stop: bool = False
    ) -> Iterator[None]:
        """Run the model as it is, and show ``keep`` the prefix's output. It never stops early."""
        with replaced({self.blocks[-1]: watched(self.blocks[-1], lambda y: keep(first_of(y)))}):
            yield

    @contextmanager
    def replaying(self, output: Tensor) -> Iterator[None]:
        """Skip every block of the prefix, and go on from ``output``."""
        pairs = zip(self.blocks, self.tails, strict=True)
        with replaced({block: partial(stand_in, output, tail) for block, tail in pairs}):
            yield


def find_prefix(model: nn.Module, run: Callable[[], Tensor], noise: float) -> Prefix | None:
    """The longest prefix that ``run`` can skip without a change in its result."""
    blocks = [
        block
        for stack in model.modules()
        if isinstance(stack, nn.ModuleList | nn.Sequential)
        for block in stack
        if not any(p.requires_grad for p in block.parameters())
    ]
    inner = {module for block in blocks for module in block.modules() if module is not block}
    blocks = [block for block in blocks if block not in inner]
    if _size(blocks) < WORTH_SKIPPING:
        return None
    usable, expected = frozen_calls(blocks, run)

    def serves(prefix: Prefix) -> bool:
        try:
            with prefix.replaying(prefix.example.clone()):
                return bool((run() - expected).abs().max() <= noise)
        except Exception:  # The model needs something else from these blocks.
            return False

    for end in range(len(usable), 0, -1)[:TRIES]:
        skipped, tails = zip(*((call.module, call.tail) for call in usable[:end]), strict=True)
        prefix = Prefix(skipped, tails, usable[end - 1].output)
        if _size(list(skipped)) < WORTH_SKIPPING or prefix.example.shape[:1] != expected.shape[:1]:
            continue
        if serves(prefix):
            longer = _with_stem(model, prefix, run)
            return longer if longer and serves(longer) else prefix
    return None


def _with_stem(model: nn.Module, prefix: Prefix, run: Callable[[], Tensor]) -> Prefix | None:
    """With the layers before its first block. In a convolutional model, they are costly."""
    if prefix.example.ndim < 4:
        return None
    inner = {module for block in prefix.blocks for module in block.modules()}
    layers = [m for m in model.modules() if m not in inner and not [*m.children()]]
    calls, _ = frozen_calls([*layers, prefix.blocks[0]], run)
    stem = [*takewhile(lambda call: call.module is not prefix.blocks[0], calls)]
    blocks, tails = tuple(call.module for call in stem), tuple(call.tail for call in stem)
    return Prefix(blocks + prefix.blocks, tails + prefix.tails, prefix.example)


def frozen_calls(modules: list[nn.Module], run: Callable[[], Tensor]) -> tuple[list[Call], Tensor]:
    """Of those ``modules`` that run once, and before anything tuned. Also the model's outputs."""
    calls, counts = [], Counter[nn.Module]()

    def note(module: nn.Module, output: Any) -> None:
        counts[module] += 1
        if isinstance(first := first_of(output), Tensor) and not first.requires_grad:
            tail = len(output) - 1 if isinstance(output, tuple) else None
            calls.append(Call(module, first.clone(), tail))

    with replaced({m: watched(m, partial(note, m)) for m in modules}), torch.enable_grad():
        outputs = run().detach()
    return [call for call in calls if counts[call.module] == 1], outputs


def outputs_of(modules: Sequence[nn.Module], run: Callable[[], Tensor]) -> list[Tensor]:
    """What ``run`` returns, and then what each of ``modules`` gave on the way."""
    seen: dict[nn.Module, Any] = {}
    with replaced({m: watched(m, partial(seen.__setitem__, m)) for m in modules}):
        return [run(), *(first_of(seen[module]) for module in modules)]


def stand_in(output: Tensor, tail: int | None, /, *args: Any, **kwargs: Any) -> Any:
    return output if tail is None else (output, *[None] * tail)


def first_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) and output else output


def _size(blocks: list[nn.Module]) -> int:
    return sum(p.numel() for block in blocks for p in block.parameters())


def watched(module: nn.Module, see: Callable[[Any], None]) -> Callable[..., Any]:
    forward = module.forward

    def watching(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        see(output)
        return output

    return watching


@contextmanager
def replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    own = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, previous in own.items():
            vars(module).pop("forward", None)
            if previous is not None:
                vars(module)["forward"] = previous
