"""The whitened metric for a language model, from weighted tokens.

The solver uses whatever the metric leaves cheap, so every kind of token must be in it. That
includes first tokens, whose activations are huge: without them pins hold while perplexity doubles.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pintune._jacobian.graph import survey
from pintune._jacobian.metric import Metric, Whitener
from pintune._jacobian.moments import Moments
from pintune._jacobian.uses import Product
from pintune._model import language
from pintune._model.arrays import MASK
from pintune._model.budget import Budget
from pintune._model.calling import Caller
from pintune._model.inputs import Inputs
from pintune._progress import Progress

BATCH_TOKENS = 512
# In units of the median diagonal entry. Less than for a classifier: it makes edits more specific.
SHRINKAGE = 0.03

Weighted = tuple[Sequence[int], Sequence[float]]  # Token ids, and the weight of each.


class _FarEnough(Exception):
    """Carries the output of the last tuned layer. What follows it needn't run."""


def whitened_by_tokens(
    call: Caller,
    parameters: Sequence[Tensor],
    texts: Sequence[Weighted],
    budget: Budget,
    progress: Progress,
) -> Metric:
    room = budget.jacobian // max(1, sum(p.ndim > 1 for p in parameters))
    moments: dict[tuple[int, bool], Moments] = {}
    for batch in _batches(texts):
        width = len(batch[0][0])
        ids = language.padded([tokens for tokens, _ in batch], width, 0)
        mask = language.padded([[1] * len(tokens) for tokens, _ in batch], width, 0)
        weights = torch.tensor([weight for _, own in batch for weight in own])
        counted, weights = mask.flatten().nonzero()[weights > 0, 0], weights[weights > 0]
        outputs = _up_to_tuned(call, parameters, Inputs.of({"input_ids": ids, MASK: mask}))
        for index, uses in survey(outputs, parameters).uses.items():
            for use in uses:
                if not isinstance(use, Product) or len(a := use.inputs().detach()) != mask.numel():
                    continue
                a = a[counted.to(a.device), 0]
                shape = parameters[index].shape
                size = shape[0] if use.flipped else math.prod(shape[1:])
                moment = moments.setdefault((index, use.flipped), Moments(size, room))
                moment.add(a * weights.sqrt().to(a)[:, None] if a.is_floating_point() else a)
        progress.advance(len(batch))
    whiteners = {}
    for (index, flipped), moment in moments.items():
        if factor := moment.factor(_ridge):
            whiteners[index] = Whitener(factor, None, flipped)
    return Metric(whiteners)


def _ridge(diagonal: Tensor) -> float:
    return SHRINKAGE * float(diagonal[diagonal > 0].median())


def _batches(texts: Sequence[Weighted]) -> Iterator[Sequence[Weighted]]:
    texts, start = sorted(texts, key=lambda text: -len(text[0])), 0
    while start < len(texts):
        count = max(1, BATCH_TOKENS // len(texts[start][0]))
        yield texts[start : start + count]
        start += count


def _up_to_tuned(call: Caller, parameters: Sequence[Tensor], inputs: Inputs) -> Tensor:
    def stop(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            raise _FarEnough(output)

    owners = [
        m for m in call.model.modules() if any(p is parameters[-1] for p in m.parameters(False))
    ]
    try:
        with owners[-1].register_forward_hook(stop), torch.enable_grad():
            return call(inputs, torch.arange(len(inputs)))
    except _FarEnough as reached:
        return reached.args[0]
