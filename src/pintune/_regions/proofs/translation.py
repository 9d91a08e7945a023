"""From a model's recorded operations to a network."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from pintune._regions.proofs.activations import GELU, RELU, SIGMOID, TANH, Activation
from pintune._regions.proofs.network import (
    Activated,
    Affine,
    Convolution,
    Gather,
    Layer,
    Linear,
    Network,
    pruned,
)
from pintune._regions.proofs.tracing import Step, Value, record

NORM_ROUNDINGS = 8  # A kernel may fold a batch norm into one product and one sum.


def network_of(
    model: nn.Module, run: Callable[[Tensor], Tensor], x: Tensor, dtype: torch.dtype
) -> Network:
    """What ``run`` does to one sample like ``x``. Its weights keep their autograd graph."""
    steps, output = record(model, run, x, RULES)
    builder = _Builder(x, dtype)
    for step in steps:
        RULES[step.name](builder, step)
    last = builder.sum([(output, 1.0)], output.shape, 0)  # It is then an affine layer.
    return pruned(builder.layers[:last], builder.sizes, builder.like)


class _Builder:
    def __init__(self, x: Tensor, dtype: torch.dtype) -> None:
        self.like, self._own_dtype = x.new_empty(0, dtype=dtype), x.dtype
        self.layers: list[Layer] = []
        self.sizes, self.numbers = [x.numel()], {0: 0}  # Of a recorded value, in the network.

    def add(self, layer: Layer, size: int) -> int:
        self.layers.append(layer)
        self.sizes.append(size)
        return len(self.layers)

    def spread(self, constant: Any, shape: torch.Size) -> Tensor:
        tensor = torch.as_tensor(constant, dtype=self.like.dtype, device=self.like.device)
        return tensor.expand(shape).flatten()

    def sum(self, parts: list[tuple[Any, Any]], shape: torch.Size, roundings: int) -> int:
        """Of values or constants, each with a constant factor."""
        bias, terms = self.spread(0.0, shape), list[tuple[int, Linear]]()
        for part, factor in parts:
            if isinstance(part, Value):
                size = part.shape.numel()
                index = torch.arange(size, device=bias.device).view(part.shape).expand(shape)
                gather = Gather(self.spread(factor, shape), index.flatten(), size)
                terms.append((self.numbers[part.number], gather))
            else:
                bias = bias + self.spread(part, shape) * self.spread(factor, shape)
        (first, factor), source = parts[0], terms[0][0] if len(terms) == 1 else 0
        plain = isinstance(factor, float | int) and factor == 1 and isinstance(first, Value)
        earlier = self.layers[source - 1] if source and plain and first.shape == shape else None
        # A runtime may add a constant as a bias, which then meets every rounding of that sum.
        if isinstance(earlier, Affine) and not (earlier.bias.any() and bias.any()):
            merged = replace(earlier, roundings=earlier.roundings + roundings)
            return self.add(replace(merged, bias=earlier.bias + bias), len(bias))
        return self.add(Affine(terms, bias, roundings), len(bias))

    def linear(self, step: Step, x: Any, linear: Linear, bias: Any, roundings: int) -> None:
        if not isinstance(x, Value) or isinstance(bias, Value):
            raise step.refusal("its weights depend on the input")
        shape = step.results[0].shape
        layer = Affine([(self.numbers[x.number], linear)], self.spread(bias, shape), roundings)
        self.numbers[step.results[0].number] = self.add(layer, shape.numel())

    def constant(self, step: Step, name: str) -> Tensor:
        if isinstance(own := step.arguments[name], Value):
            raise step.refusal("it multiplies or divides by what depends on the input")
        return torch.as_tensor(own, dtype=self.like.dtype, device=self.like.device)

    def move(self, step: Step) -> None:
        """Run it on the entries' own numbers, to see where each of them goes."""
        values = [*dict.fromkeys(v for v in tree_leaves(step.arguments) if isinstance(v, Value))]
        sizes = torch.tensor([value.shape.numel() for value in values])
        starts = dict(zip(values, (sizes.cumsum(0) - sizes + 1).tolist(), strict=True))

        def moved(factor: int) -> list[Tensor]:
            def numbered(value: Value) -> Tensor:
                own = torch.arange(value.shape.numel(), device=self.like.device) + starts[value]
                return (factor * own).to(self._own_dtype).view(value.shape)

            arguments = tree_map_only(Value, numbered, step.arguments)
            first = arguments.pop(next(iter(step.function._schema.arguments)).name)
            found = tree_leaves(step.function(first, **arguments))
            return [own.flatten().to(self.like) for own in found if own.numel()]

        for result, rest, mixed in zip(step.results, moved(0), moved(1), strict=True):
            places, terms = (mixed - rest).detach().long(), list[tuple[int, Linear]]()
            for value, start in starts.items():
                index, size = places - start, value.shape.numel()
                weight = ((index >= 0) & (index < size)).to(rest)
                terms.append((self.numbers[value.number], Gather(weight, index % size, size)))
            same = len(terms) == 1 and torch.equal(index, torch.arange(size).to(index))
            number = terms[0][0] if same else self.add(Affine(terms, rest, 0), len(rest))
            self.numbers[result.number] = number


def _summed(builder: _Builder, step: Step, parts: list[tuple[Any, Any]]) -> None:
    parts.sort(key=lambda part: not isinstance(part[0], Value))
    builder.numbers[step.results[0].number] = builder.sum(parts, step.results[0].shape, 3)


def _add(builder: _Builder, step: Step, sign: int = 1, swapped: bool = False) -> None:
    one, other = (step.arguments[name] for name in ("self", "other")[:: -1 if swapped else 1])
    _summed(builder, step, [(one, 1), (other, sign * step.arguments["alpha"])])


def _multiply(builder: _Builder, step: Step) -> None:
    value, factor = ("self", "other")[:: 1 if isinstance(step.arguments["self"], Value) else -1]
    _summed(builder, step, [(step.arguments[value], builder.constant(step, factor))])


def _divide(builder: _Builder, step: Step) -> None:
    if step.arguments.get("rounding_mode"):
        raise step.refusal("it rounds a quotient")
    _summed(builder, step, [(step.arguments["self"], 1 / builder.constant(step, "other"))])


def _product(builder: _Builder, step: Step) -> None:
    own, weight = step.arguments, builder.constant(step, "mat2").T
    x, bias = (own["mat1"], own["self"]) if "mat1" in own else (own["self"], 0.0)
    if (own.get("alpha", 1), own.get("beta", 1)) != (1, 1):
        raise step.refusal("it scales a product of matrices")
    builder.linear(step, x, Linear(weight), bias, weight.shape[1] + 1)


def _convolve(builder: _Builder, step: Step) -> None:
    own, weight, shape = step.arguments, builder.constant(step, "weight"), step.results[0].shape
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    linear = Convolution(weight, own["input"].shape, shape, [own[name] for name in names])
    bias = 0.0 if own["bias"] is None else _by_channel(builder.constant(step, "bias"), shape)
    terms = weight.numel() // shape[1]
    builder.linear(step, own["input"], linear, bias, terms + 1)


def _normalise(builder: _Builder, step: Step) -> None:
    own, result = step.arguments, step.results[0]
    if own.get("training") or own["running_mean"] is None:
        raise step.refusal("it normalises by the statistics of its input")

    def channels(name: str, otherwise: float = 0.0) -> Any:
        missing = own[name] is None
        return otherwise if missing else _by_channel(builder.constant(step, name), result.shape)

    parts = [(own["input"], 1), (channels("running_mean"), -1)]
    builder.numbers[result.number] = builder.sum(parts, result.shape, NORM_ROUNDINGS)
    scale = channels("weight", 1.0) * (channels("running_var") + own["eps"]).rsqrt()
    _summed(builder, step, [(result, scale), (channels("bias"), 1)])


def _by_channel(values: Tensor, shape: torch.Size) -> Tensor:
    return values.view(-1, *[1] * (len(shape) - 2))


def _activate(activation: Activation, builder: _Builder, step: Step) -> None:
    if step.arguments.get("approximate", "none") != "none":
        raise step.refusal("its GELU is approximated")
    x = step.arguments["self"]
    source = builder.numbers[x.number] or builder.sum([(x, 1)], x.shape, 0)  # Not the input.
    layer = Activated(source, activation)
    builder.numbers[step.results[0].number] = builder.add(layer, x.shape.numel())


_MOVES = (
    "alias cat clone constant_pad_nd detach expand flip index index_select permute "
    "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d reshape_alias select "
    "slice split split_with_sizes squeeze stack t to_copy transpose unbind unsafe_view unsqueeze "
    "view"
)
RULES: dict[str, Callable[[_Builder, Step], None]] = {
    **dict.fromkeys(_MOVES.split(), _Builder.move),
    "add": _add,
    "sub": partial(_add, sign=-1),
    "rsub": partial(_add, sign=-1, swapped=True),
    "neg": lambda builder, step: _summed(builder, step, [(step.arguments["self"], -1)]),
    "mul": _multiply,
    "div": _divide,
    "mm": _product,
    "addmm": _product,
    "convolution": _convolve,
    "native_batch_norm": _normalise,
    "relu": partial(_activate, RELU),
    "gelu": partial(_activate, GELU),
    "tanh": partial(_activate, TANH),
    "sigmoid": partial(_activate, SIGMOID),
}
