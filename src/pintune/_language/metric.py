"""The whitened metric for a language model, from weighted tokens.

The solver uses whatever the metric leaves cheap, so every kind of token must be in it. That
includes first tokens, whose activations are huge: without them pins hold while perplexity doubles.
The output side matters as much: a change along the few directions that every prediction depends on
is the shortest way to an edit, and costs ordinary text the most.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pintune._inputs.arrays import MASK
from pintune._inputs.inputs import Inputs
from pintune._jacobian.graph import gradients_at, survey
from pintune._jacobian.metric import Metric, Whitener, balanced
from pintune._jacobian.moments import Moments
from pintune._jacobian.uses import Product
from pintune._language import forcing, leads
from pintune._language.forcing import Continued
from pintune._model.budget import Budget
from pintune._model.calling import Caller
from pintune._progress import Progress

BATCH_TOKENS = 512
# In units of the median diagonal entry. Less than for a classifier: it makes edits more specific.
SHRINKAGE = 0.03
GRADIENT_SHRINKAGE = 0.5  # In units of the mean diagonal entry.

Weighted = tuple[Sequence[int], Sequence[float]]  # Token ids, and the weight of each.
Key = tuple[int, bool]  # A parameter's position, and whether it is stored input first.


class FarEnough(Exception):
    """Carries the output of the last tuned layer. What follows it needn't run."""


def whitened_by_tokens(
    call: Caller,
    parameters: Sequence[Tensor],
    texts: Sequence[Weighted],
    continued: Sequence[Continued],
    budget: Budget,
    progress: Progress,
) -> Metric:
    """``texts`` give the layers' inputs, and the margins of ``continued`` their gradients."""
    room = budget.jacobian // max(1, sum(p.ndim > 1 for p in parameters))
    inputs: dict[Key, Moments] = {}
    outputs: dict[Key, Moments] = {}
    size = max(1, int(BATCH_TOKENS * budget.share))
    for rows in batches([len(ids) for ids, _ in texts], size):
        for key, a in _inputs(call, parameters, [texts[row] for row in rows]):
            shape = parameters[key[0]].shape
            width = shape[0] if key[1] else math.prod(shape[1:])
            inputs.setdefault(key, Moments(width, room)).add(a)
        progress.advance(len(rows))
    draw = torch.Generator().manual_seed(0)
    for rows in batches([len(prompt) + len(rest) - 1 for prompt, rest in continued], size // 2):
        for key, g in _gradients(call, parameters, [continued[row] for row in rows], draw):
            outputs.setdefault(key, Moments(g.shape[1], room)).add(g)
        progress.advance(len(rows))
    whiteners = {}
    for key, moment in inputs.items():
        if factor := moment.factor(_input_ridge):
            other = outputs[key].factor(_output_ridge) if key in outputs else None
            whiteners[key[0]] = Whitener(factor, other, key[1])
    return balanced(whiteners, outputs.values())


def _input_ridge(diagonal: Tensor) -> float:
    return SHRINKAGE * float(diagonal[diagonal > 0].median())


def _output_ridge(diagonal: Tensor) -> float:
    return GRADIENT_SHRINKAGE * float(diagonal.mean())


def batches(lengths: Sequence[int], tokens: int) -> Iterator[list[int]]:
    order, start = sorted(range(len(lengths)), key=lambda row: -lengths[row]), 0
    while start < len(order):
        count = max(1, tokens // lengths[order[start]])
        yield order[start : start + count]
        start += count


def _products(outputs: Tensor, parameters: Sequence[Tensor]) -> list[tuple[Key, Product]]:
    found = survey(outputs, parameters).uses.items()
    return [((i, u.flipped), u) for i, uses in found for u in uses if isinstance(u, Product)]


def _inputs(
    call: Caller, parameters: Sequence[Tensor], batch: list[Weighted]
) -> Iterator[tuple[Key, Tensor]]:
    width = len(batch[0][0])
    ids = leads.padded([tokens for tokens, _ in batch], width, 0)
    mask = leads.padded([[1] * len(tokens) for tokens, _ in batch], width, 0)
    weights = torch.tensor([weight for _, own in batch for weight in own])
    counted, weights = mask.flatten().nonzero()[weights > 0, 0], weights[weights > 0]
    outputs = _up_to_tuned(call, parameters, Inputs.of({"input_ids": ids, MASK: mask}))
    for key, use in _products(outputs, parameters):
        if len(a := use.inputs().detach()) == mask.numel():
            a = a[counted.to(a.device), 0]
            yield key, a * weights.sqrt().to(a)[:, None] if a.is_floating_point() else a


def _gradients(
    call: Caller, parameters: Sequence[Tensor], batch: list[Continued], draw: torch.Generator
) -> list[tuple[Key, Tensor]]:
    """Of the margins with random signs. They are scaled so that all batches count alike."""
    with torch.enable_grad():
        scores, own = forcing.scored(call, batch)
        margins = scores[..., leads.SOFT]
        total = (margins * (torch.randn(own.shape, generator=draw).sign() * own).to(margins)).sum()
    uses = [(k, u) for k, u in _products(margins, parameters) if u.inputs().is_floating_point()]
    grads = gradients_at([use for _, use in uses], [total])
    found = [(k, u.grads(grads[u.node])[0].flatten(0, 1)) for k, u in uses if u.node in grads]
    found = [(key, g[g.any(1)]) for key, g in found if g.any()]
    size = math.sqrt(sum(float(g.square().mean()) for _, g in found))
    return [(key, g / size) for key, g in found if 0 < size < math.inf]


def _up_to_tuned(call: Caller, parameters: Sequence[Tensor], inputs: Inputs) -> Tensor:
    def stop(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            raise FarEnough(output)

    owners = [
        m for m in call.model.modules() if any(p is parameters[-1] for p in m.parameters(False))
    ]
    try:
        with owners[-1].register_forward_hook(stop), torch.enable_grad():
            return call(inputs, torch.arange(len(inputs)))
    except FarEnough as reached:
        return reached.args[0]
