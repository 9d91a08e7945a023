"""Run the tuned layers on only the tokens that a pin's answer turns on.

Where they mix no tokens, the outputs at the others stay as they were last seen. Those are far from
deciding anything, so this serves to choose steps. It never says whether a pin holds.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pintune._model.evaluator import Evaluator

TOKENS = 8
BATCH = 64


class FewTokens(Evaluator):
    """It stands for an evaluator whose readout has a soft score as its first value."""

    def __init__(self, whole: Evaluator) -> None:
        vars(self).update(vars(whole))
        self._whole, self.taped = whole, whole.taped
        self._seen: dict[int, tuple[Tensor, Tensor]] = {}  # By row: outputs, and chosen tokens.
        self.lengths = whole.lengths.clamp(max=TOKENS)

    @classmethod
    def of(cls, evaluator: Evaluator) -> Evaluator:
        """``evaluator`` itself, unless a few tokens give the same outputs for much less."""
        cache, rows = evaluator.cache, evaluator.lengths.argmax()[None]
        everyone = torch.arange(len(evaluator.lengths))
        if not (cache and evaluator.traits.shape[:1] == (-1,) and evaluator.traits.trim):
            return evaluator
        if evaluator.lengths.double().mean() < 1.5 * TOKENS or not cache.fits(everyone):
            return evaluator
        if math.prod(evaluator.traits.shape[1:]) > cache.store.shape[-1]:
            return evaluator  # To keep its outputs would take more memory than the cache does.
        few = cls(evaluator)
        few.refresh(rows)
        gap = few.run(rows) - evaluator.run(rows)
        return few if gap.abs().max() <= evaluator.traits.noise else evaluator

    def refresh(self, rows: Tensor) -> None:
        """Run all their tokens, and choose those on which the score depends most."""
        whole = self._whole
        for at in whole.batches(rows, whole.tokens):
            outputs = whole.run(own := rows[at]).detach()
            with torch.enable_grad():
                score = whole.values(outputs.requires_grad_(), own)[:, 0]
                (grad,) = torch.autograd.grad(score.sum(), outputs)
            weight = grad.abs().reshape(*grad.shape[:2], -1).amax(2).cpu()
            for row, output, sizes in zip(own.tolist(), outputs.detach(), weight, strict=True):
                length = int(whole.lengths[row])
                chosen = sizes[:length].topk(min(TOKENS, length)).indices
                self._seen[row] = output[:length], chosen

    def batches(self, rows: Tensor, *_: Any, **__: Any) -> Iterator[Tensor]:
        order = self._whole.lengths[rows].argsort(stable=True)
        yield from order.split(max(1, int(BATCH * self.budget.share))) if len(rows) else ()

    def run(self, rows: Tensor, *, cached: bool = True, store: bool = True) -> Tensor:
        if self.cache is None:  # Memory ran out.
            return self._whole.run(rows)
        if unseen := {*rows.tolist()} - self._seen.keys():
            with torch.no_grad():
                self.refresh(torch.tensor(sorted(unseen)))
        old, chosen = zip(*(self._seen[row] for row in rows.tolist()), strict=True)
        outputs = torch.nn.utils.rnn.pad_sequence([*old], True)
        tokens = torch.nn.utils.rnn.pad_sequence([*chosen], True, -1)
        with self.cache.prefix.replaying(self.cache.get(rows, tokens.clamp(min=0))):
            new = self.uncached(rows, tokens.shape[1])
        sample, place = (tokens >= 0).nonzero(as_tuple=True)
        at = sample.to(new.device), tokens[sample, place].to(new.device)
        return outputs.index_put(at, new[sample, place])
