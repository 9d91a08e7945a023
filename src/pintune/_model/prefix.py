"""The frozen prefix: blocks that run before any tuned parameter need to run only once per pin."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# Below this many parameters, running a prefix is as quick as looking it up.
WORTH_SKIPPING = 200_000
TRIES = 4
ADOPTED_TOKENS = 2048


@dataclass(frozen=True, eq=False)
class Prefix:
    """Frozen blocks in the order they run. The model needs only the output of the last."""

    blocks: tuple[nn.Module, ...]
    tails: tuple[int | None, ...]  # For a block that returns a tuple, the entries after the first.
    example: Tensor  # The last block's output on the probe's batch.

    @contextmanager
    def recording(self, keep: Callable[[Tensor], None]) -> Iterator[None]:
        """Run the model as it is, and show ``keep`` the prefix's output."""
        with _replaced({self.blocks[-1]: _watched(self.blocks[-1], lambda y: keep(_head(y)))}):
            yield

    @contextmanager
    def replaying(self, output: Tensor) -> Iterator[None]:
        """Skip every block of the prefix, and go on from ``output``."""

        def stand_in(tail: int | None, *args: Any, **kwargs: Any) -> Any:
            return output if tail is None else (output, *[None] * tail)

        pairs = zip(self.blocks, self.tails, strict=True)
        with _replaced({block: partial(stand_in, tail) for block, tail in pairs}):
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
    calls: list[tuple[nn.Module, int | None, Tensor | None]] = []

    def note(block: nn.Module, output: Any) -> None:
        head = _head(output)
        frozen = isinstance(head, Tensor) and not head.requires_grad
        tail = len(output) - 1 if isinstance(output, tuple) else None
        calls.append((block, tail, head.clone() if frozen else None))

    with _replaced({b: _watched(b, partial(note, b)) for b in blocks}), torch.enable_grad():
        expected = run().detach()
    called = [block for block, _, _ in calls]
    usable = [(b, t, y) for b, t, y in calls if y is not None and called.count(b) == 1]
    for end in range(len(usable), 0, -1)[:TRIES]:
        skipped, tails, outputs = zip(*usable[:end], strict=True)
        prefix = Prefix(skipped, tails, outputs[-1])
        if _size(list(skipped)) < WORTH_SKIPPING or prefix.example.shape[:1] != expected.shape[:1]:
            continue
        try:
            with prefix.replaying(prefix.example.clone()):
                if (run() - expected).abs().max() <= noise:
                    return prefix
        except Exception:  # The model needs something else from these blocks. Try fewer.
            continue
    return None


class PrefixCache:
    """The prefix's output for rows of one set, stored without padding."""

    def __init__(self, prefix: Prefix, lengths: Tensor, ragged: bool, room: int) -> None:
        self.prefix = prefix
        self._ragged = ragged
        self._lengths = lengths if ragged else torch.ones_like(lengths)
        unit = prefix.example[0, 0] if ragged else prefix.example[0]
        capacity = min(int(self._lengths.sum()), room // max(unit.nbytes, 1))
        self.store = unit.new_empty((capacity, *unit.shape))
        self._start = torch.full_like(lengths, -1)
        self._used = 0

    def holds(self, rows: Tensor) -> bool:
        return bool((self._start[rows] >= 0).all())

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
        alike = (other.prefix.blocks, other._ragged) == (self.prefix.blocks, self._ragged)
        held = (other._start[theirs] >= 0).nonzero()[:, 0]
        if alike and other.store.device == self.store.device and len(held):
            for part in held.split(max(1, ADOPTED_TOKENS // int(self._lengths.max()))):
                if self.fits(rows[part]):
                    self.put(rows[part], other.get(theirs[part]))

    def get(self, rows: Tensor) -> Tensor:
        """Padded positions repeat the last token. They are masked, so any finite value serves."""
        lengths = self._lengths[rows, None]
        index = self._start[rows, None] + torch.arange(int(lengths.max())).minimum(lengths - 1)
        tokens = self.store[index.to(self.store.device)]
        return tokens if self._ragged else tokens[:, 0]


def _head(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) and output else output


def _size(blocks: list[nn.Module]) -> int:
    return sum(p.numel() for block in blocks for p in block.parameters())


def _watched(module: nn.Module, see: Callable[[Any], None]) -> Callable[..., Any]:
    forward = module.forward

    def watched(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        see(output)
        return output

    return watched


@contextmanager
def _replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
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
