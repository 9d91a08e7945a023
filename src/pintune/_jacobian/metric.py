"""Metrics: what a change of the parameters costs.

A metric ``M`` is held as a factor ``W`` with ``W Wᵀ = M⁻¹``. The solver works with ``J W`` and with
steps ``z``, where ``δ = W z``, so that every metric looks Euclidean to it.

The whitened metric weighs a layer's change as ``‖δ‖² = tr(δᵀ G δ C)``. ``C`` is the second moment
of the layer's inputs on the old data, so that with ``G = I`` this is the mean squared change of the
layer's output. For a classifier or a language model, ``G`` is the second moment of the margin's
gradient at that output, and the whole approximates the mean squared change of old margins, as in
K-FAC.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from pintune._jacobian.blocks import Block, Dense, Factored, Summed
from pintune._jacobian.graph import gradients_at, survey
from pintune._jacobian.moments import Diagonal, Factor, Moments
from pintune._jacobian.uses import Product
from pintune._model.budget import Budget
from pintune._model.evaluator import Evaluator
from pintune._model.rows import logarithm
from pintune._progress import Progress

# Added to C, in units of its median diagonal entry. The mean would follow a few huge features.
SHRINKAGE = 0.05
# More for few inputs: this much of the mean diagonal entry, times features per input.
SCARCITY = 0.03
# Added to G, in units of its mean diagonal entry. Less makes a fix more local still.
GRADIENT_SHRINKAGE = 1.0
MILD_RANK, MILD_SCARCITY = 256, 2.5
TOKENS_PER_SAMPLE = 256  # Neighbouring patches of an image say much the same.


@dataclass(frozen=True)
class Whitener:
    """The factors of one weight matrix."""

    inputs: Factor
    outputs: Factor | None
    flipped: bool
    scale: float = 1.0  # Goes with `outputs`.

    def times(self, stack: Tensor, *, transpose: bool) -> Tensor:
        """Both factors, on ``(any, *parameter shape)``."""
        matrices = stack.mT if self.flipped else stack.flatten(2)
        matrices = self.inputs.times(matrices, transpose=transpose)
        if self.outputs is not None:
            matrices = self.outputs.times(matrices.mT, transpose=transpose).mT * self.scale
        return matrices.mT if self.flipped else matrices.reshape(stack.shape)

    def whiten(self, block: Block, transpose: bool) -> Block:
        if isinstance(block, Summed):
            terms = self._whiten_factors(block.terms, transpose)
            whitened: Block | None = terms and replace(block, terms=terms)
        else:
            whitened = (
                self._whiten_factors(block, transpose) if isinstance(block, Factored) else None
            )
        return whitened or Dense(self.times(block.dense().matrix, transpose=transpose))

    def _whiten_factors(self, block: Factored, transpose: bool) -> Factored | None:
        if block.flipped == self.flipped:
            g = block.g
            if self.outputs is not None:
                g = self.outputs.times(g, transpose=transpose) * self.scale
            if not block.lookup:
                return replace(block, g=g, a=self.inputs.times(block.a, transpose=transpose))
            if isinstance(self.inputs, Diagonal):
                return replace(block, g=g * self.inputs.scales[block.a[block.sample]].to(g))
        return None


@dataclass(frozen=True)
class Metric:
    """By parameter position. Parameters that aren't listed are measured by plain length."""

    whiteners: Mapping[int, Whitener] = field(default_factory=dict)

    def whiten(self, index: int, block: Block, transpose: bool = False) -> Block:
        """``J`` to ``J W``, or to ``J Wᵀ``."""
        return self.whiteners[index].whiten(block, transpose) if index in self.whiteners else block

    def step(self, index: int, z: Tensor) -> Tensor:
        """``δ = W z``."""
        if index not in self.whiteners:
            return z
        return self.whiteners[index].times(z[None], transpose=True)[0]


def whitened(
    parameters: Sequence[Tensor],
    samples: Iterable[tuple[Evaluator, Tensor]],
    budget: Budget,
    progress: Progress,
    *,
    margins: bool = False,
    mild: bool = False,
) -> Metric:
    """The whitened metric, from some rows of each evaluator. ``margins`` is for a classifier.

    A ``mild`` one only tempers the main directions. It lets a change spread to similar inputs.
    """
    room = budget.jacobian // max(1, sum(p.ndim > 1 for p in parameters))
    moments: dict[tuple[int, bool], tuple[Moments, Moments]] = {}
    generator = torch.Generator().manual_seed(0)
    for evaluator, rows in samples:
        for at in evaluator.batches(
            rows, min(evaluator.tokens, int(budget.jacobian / 4 / evaluator.traits.total))
        ):
            for key, a, g in _layers(parameters, evaluator, rows[at], margins, generator):
                if key not in moments:
                    shape = parameters[key[0]].shape
                    width = shape[0] if key[1] else math.prod(shape[1:])
                    moments[key] = Moments(width, room), Moments(shape.numel() // width, room)
                moments[key][0].add(a)
                if margins and g is not None:
                    moments[key][1].add(g)
            progress.advance(len(at))
    whiteners = {}
    for (index, flipped), (inputs, outputs) in moments.items():
        if mild:
            if factor := _mild(inputs):
                whiteners[index] = Whitener(factor, _mild(outputs), flipped)
        elif factor := inputs.factor(partial(_input_ridge, count=inputs.count)):
            whiteners[index] = Whitener(factor, outputs.factor(_output_ridge), flipped)
    return balanced(whiteners, [outputs for _, outputs in moments.values()])


def balanced(whiteners: Mapping[int, Whitener], outputs: Collection[Moments]) -> Metric:
    """One common scale gives the matrices the weight beside biases and norms that they have
    without ``G``."""
    before, after = (sum(moments.lengths[k] for moments in outputs) for k in (0, 1))
    scale = math.sqrt(before / after) if after > 0 else 1.0
    return Metric({i: replace(whitener, scale=scale) for i, whitener in whiteners.items()})


def _mild(moments: Moments) -> Factor | None:
    return moments.leading(
        MILD_RANK, SHRINKAGE + MILD_SCARCITY * moments.width / max(1, moments.count)
    )


def _input_ridge(diagonal: Tensor, count: int) -> float:
    scarcity = SCARCITY * min(len(diagonal) / count, 10)
    return float(SHRINKAGE * diagonal[diagonal > 0].median() + scarcity * diagonal.mean())


def _output_ridge(diagonal: Tensor) -> float:
    return GRADIENT_SHRINKAGE * float(diagonal.mean())


def _layers(
    parameters: Sequence[Tensor],
    evaluator: Evaluator,
    rows: Tensor,
    margins: bool,
    draw: torch.Generator,
) -> Iterator[tuple[tuple[int, bool], Tensor, Tensor | None]]:
    """Each weight matrix's inputs and output gradients, less tokens without one (padding)."""
    with torch.enable_grad():
        outputs = evaluator.run(rows)
        total = _sensed(outputs, evaluator, rows, margins, draw)
    graph = survey(outputs, parameters)
    uses = [(i, u) for i, found in graph.uses.items() for u in found if isinstance(u, Product)]
    grads = gradients_at([use for _, use in uses], [total])
    for index, use in uses:
        if use.node in grads:
            a, g = use.inputs().detach().flatten(0, 1), use.grads(grads[use.node])[0].flatten(0, 1)
            busy = g.any(1).nonzero()[:, 0]
            busy = busy[:: 1 + len(busy) // (TOKENS_PER_SAMPLE * len(rows))]
            yield (index, use.flipped), a[busy], g[busy] if a.is_floating_point() else None


def _sensed(
    outputs: Tensor, evaluator: Evaluator, rows: Tensor, margins: bool, draw: torch.Generator
) -> Tensor:
    """The sum of a classifier's margins, or else of outputs with random signs."""
    if (flat := evaluator.readout._telling(outputs)) is None:
        flat = outputs.reshape(len(rows), -1)
        if evaluator.readout.per_token:
            lengths = evaluator.lengths[rows, None] if evaluator.traits.trim else outputs.shape[1]
            real = (torch.arange(outputs.shape[1]) < lengths).expand(outputs.shape[:2])
            flat = outputs.reshape(real.numel(), -1)[real.flatten().nonzero()[:, 0]]
        if margins and flat.shape[1] > 1:
            top = flat.topk(2).values
            top = logarithm(top) if evaluator.traits.probabilities else top
            return (top[:, 0] - top[:, 1]).sum()
    return (flat * torch.randn(flat.shape, generator=draw).sign().to(flat)).sum()
