"""A model as the prover sees it: affine maps and activations, on flat vectors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pintune._regions.proofs.activations import SIGMOID, Activation


@dataclass(frozen=True, eq=False)
class Linear:
    """``weight`` is ``(outputs, inputs)``. A longer vector is several rows, each mapped alone."""

    weight: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return (x.unflatten(-1, (-1, self.weight.shape[1])) @ self.weight.T).flatten(-2)

    def transposed(self, y: Tensor) -> Tensor:
        return (y.unflatten(-1, (-1, len(self.weight))) @ self.weight).flatten(-2)

    def columns(self, which: Tensor, size: int) -> Tensor:
        """What it makes of those unit vectors, which have ``size`` entries."""
        if self.weight.ndim == 2 and self.weight.shape[1] == size:
            return self.weight.T[which]
        return self(torch.nn.functional.one_hot(which, size).to(self.weight))

    @property
    def uses(self) -> int:
        """How many products it takes, at the least."""
        return self.weight.numel()

    def absolute(self) -> "Linear":
        return replace(self, weight=self.weight.abs())


@dataclass(frozen=True, eq=False)
class Gather(Linear):
    """``weight · x[index]``, of an ``x`` with ``size`` entries."""

    index: Tensor
    size: int

    def __call__(self, x: Tensor) -> Tensor:
        return x[..., self.index] * self.weight

    def transposed(self, y: Tensor) -> Tensor:
        return y.new_zeros(*y.shape[:-1], self.size).index_add(-1, self.index, y * self.weight)


@dataclass(frozen=True, eq=False)
class Convolution(Linear):
    inputs: torch.Size
    outputs: torch.Size
    options: Sequence[Any]  # Those of `torch.convolution`, from the stride on.

    @property
    def uses(self) -> int:
        return self.weight.numel() * self.outputs[2:].numel()

    def __call__(self, x: Tensor) -> Tensor:
        y = torch.convolution(x.reshape(-1, *self.inputs[1:]), self.weight, None, *self.options)
        return y.reshape(*x.shape[:-1], self.outputs.numel())

    def transposed(self, y: Tensor) -> Tensor:
        images = y.reshape(-1, *self.outputs[1:])
        like = images.new_empty(len(images), *self.inputs[1:])
        x, _, _ = torch.ops.aten.convolution_backward(
            images, like, self.weight, None, *self.options, [True, False, False]
        )
        return x.reshape(*y.shape[:-1], self.inputs.numel())


@dataclass(frozen=True, eq=False)
class Affine:
    """The sum of ``bias`` and of a linear map of each of some earlier values, by their numbers."""

    terms: Sequence[tuple[int, Linear]]
    bias: Tensor
    roundings: int  # The most that one product meets on its way into the sum.


@dataclass(frozen=True, eq=False)
class Activated:
    source: int
    activation: Activation


Layer = Affine | Activated


@dataclass(frozen=True, eq=False)
class Network:
    """Value 0 is the input, value ``k + 1`` is that of ``layers[k]``, and the last the output."""

    layers: Sequence[Layer]
    sizes: Sequence[int]  # Of the values.
    dtype: torch.dtype
    device: torch.device

    @property
    def squashed(self) -> bool:
        """Whether it ends in a sigmoid."""
        *_, before, last = None, *self.layers
        plain = isinstance(last, Affine) and not last.roundings
        return plain and isinstance(before, Activated) and before.activation is SIGMOID

    @property
    def products(self) -> int:
        affine = (own for own in self.layers if isinstance(own, Affine))
        return sum(linear.uses for layer in affine for _, linear in layer.terms)


def sources(layer: Layer) -> list[int]:
    return [source for source, _ in layer.terms] if isinstance(layer, Affine) else [layer.source]


def pruned(layers: Sequence[Layer], sizes: Sequence[int], like: Tensor) -> Network:
    """Only the layers that the last one needs."""
    needed = {0, len(layers)}
    for number in range(len(layers), 0, -1):
        needed.update(sources(layers[number - 1]) if number in needed else ())
    new = {old: number for number, old in enumerate(sorted(needed))}
    kept = [
        replace(own, terms=[(new[source], linear) for source, linear in own.terms])
        if isinstance(own, Affine)
        else replace(own, source=new[own.source])
        for own in (layers[old - 1] for old in new if old)
    ]
    return Network(kept, [sizes[old] for old in new], like.dtype, like.device)
