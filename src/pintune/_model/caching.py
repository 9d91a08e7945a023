"""Which frozen prefix a set of inputs gets a cache for."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pintune._model.cache import AnyPrefix, PrefixCache
from pintune._model.folded import Folded
from pintune._model.module_prefix import ModulePrefix, find_module_prefix
from pintune._model.parameters import size
from pintune._model.prefix import Prefix, find_prefix

# A prefix of modules may cache several tensors, so it has to skip this share of the weights that
# a prefix of blocks leaves to run.
WORTH_MORE = 0.15


def prefixes_of(evaluator: Any) -> list[AnyPrefix]:
    """Those that serve, the longest first."""
    model, readout, noise = evaluator.call.model, evaluator.readout, evaluator.traits.noise
    rows = evaluator.lengths.argsort()[[0, len(evaluator.inputs) // 2]]
    if readout._sequences == 1:
        ends = None if readout.per_token else evaluator.ends(rows)
        found = _found(model, partial(evaluator.uncached, rows), ends, noise)
        width = int(evaluator.lengths[rows].max())
        ragged = (own for own in found if own.width or own.example.shape[1:2] == (width,))
        return [*(ragged if evaluator.traits.trim else found)]
    # A sample's sequences end at different places, so only their first token will do.
    found = _found(model, _last_call(evaluator, rows), 0 * rows, noise)
    folded = (Folded(model, prefix, readout._sequences) for prefix in found)
    return [own for own in folded if _serves(own, evaluator, rows)]


def cache_for(evaluator: Any, prefixes: Sequence[AnyPrefix], room: int) -> PrefixCache | None:
    """Of the longest prefix whose outputs all fit, or else of the one with the smallest."""

    def ragged(prefix: AnyPrefix) -> bool:
        return evaluator.traits.trim and not prefix.width

    def needs(prefix: AnyPrefix) -> int:
        if ragged(prefix):
            return max(room, prefix.example[0, 0].nbytes * int(evaluator.lengths.sum()))
        return max(room, prefix.example[0].nbytes * len(evaluator.lengths))

    if not prefixes:
        return None
    return PrefixCache(prefix := min(prefixes, key=needs), evaluator.lengths, ragged(prefix), room)


def _found(
    model: nn.Module, run: Callable[..., Tensor], ends: Tensor | None, noise: float
) -> list[Prefix | ModulePrefix]:
    if (blocks := find_prefix(model, run, noise)) is None:
        return []
    modules = find_module_prefix(model, run, ends, noise) if blocks.example.ndim == 3 else None
    if modules is None:
        return [blocks]
    skipped = {p for call in modules.calls for p in call.module.parameters()}
    skipped -= {p for m in model.modules() if isinstance(m, nn.Embedding) for p in m.parameters()}
    shorter = {p for block in blocks.blocks for p in block.parameters()}
    tuned = size(p for p in model.parameters() if p.requires_grad)
    more = size(skipped - shorter)
    return [modules, blocks] if modules.width or more > WORTH_MORE * (more + tuned) else [blocks]


def _last_call(evaluator: Any, rows: Tensor) -> Callable[..., Tensor]:
    """The model on the last sequence of each of ``rows``."""
    call, inputs, readout, seen = evaluator.call, evaluator.inputs, evaluator.readout, []

    def note(batch: Mapping[str, Tensor], **options: Any) -> Tensor:
        seen.append((batch, options))
        return torch.zeros(len(rows))

    readout._outputs(
        call.model, note, inputs.assemble([call.placed(v, False) for v in inputs.take(rows)])
    )
    batch, options = seen[-1]

    def run(width: int | None = None) -> Tensor:
        return call.run(readout, len(rows), {k: v[:, :width] for k, v in batch.items()}, **options)

    return run


def _serves(prefix: Folded, evaluator: Any, rows: Tensor) -> bool:
    """Some sequences may take another way through the model."""
    seen: list[Tensor] = []
    with suppress(Exception):
        with prefix.recording(seen.append, rows):
            expected = evaluator.uncached(rows)
        with prefix.replaying(seen[0]):
            gap = evaluator.uncached(rows, prefix.width) - expected
        return bool(gap.abs().max() <= evaluator.traits.noise)
    return False
