"""Lower bounds on linear functions of a network's outputs, over boxes of inputs.

A pass forwards encloses each value in a zonotope: a centre, plus some generators that are each
scaled by a number from −1 to 1. That gives the interval of each activation's input. A pass
backwards then replaces each activation by the line below or above it that the function needs.

Both passes let every sum be off by as much as float32 can round it, in any order of its terms.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pintune._regions.proofs.activations import Band
from pintune._regions.proofs.network import Activated, Affine, Network, sources

# Float32's unit of rounding. The thousandth more covers this module's own rounding, in float64.
UNIT = 1.001 * 2.0**-24
UNDERFLOW, OVERFLOW = 1e-30, 1e30
MOST_ENTRIES = 2**25  # Of one box's generators at one layer.
NEGLIGIBLE = 0.01  # An error below this share of its value's radius gets no generator.
SLOPE_STEP = 0.5  # The first, when the slopes of the lower lines are optimised.


class Zonotope(NamedTuple):
    centre: Tensor  # (boxes, size)
    generators: Tensor  # (boxes, count, size). All values number theirs alike, the inputs' first.
    rest: Tensor  # (boxes, size): the radius of the errors that have no generator.


class Bound(NamedTuple):
    values: Tensor  # (boxes, functions)
    gradients: Tensor  # (boxes, functions, inputs), of the linear functions that lie below.
    losses: list[Tensor]  # For each activation, what its lines give away: (boxes, functions, size)


@dataclass(frozen=True)
class _Relaxed:
    band: Band
    floors: tuple[Tensor, Tensor] | None
    shares: Tensor  # (boxes, free inputs, size): of each neuron's radius.


class Enclosure:
    """A network on boxes ``(boxes, inputs)``. All that it gives has gradients."""

    def __init__(self, network: Network, low: Tensor, high: Tensor) -> None:
        self._network, self._centre, self._radius = network, (low + high) / 2, (high - low) / 2
        self.free = (high > low).any(0).nonzero()[:, 0]
        self._sizes = {0: low.abs().maximum(high.abs())}  # Bounds on the sizes of the values.
        self._roundings = {0: UNIT * self._sizes[0] + UNDERFLOW}
        self._relaxed: dict[int, _Relaxed] = {}
        self._count, self._finite = len(self.free), torch.ones_like(low[:, 0], dtype=torch.bool)
        zonotopes: dict[int, Zonotope] = {}
        last = {source: k for k, layer in enumerate(network.layers, 1) for source in sources(layer)}
        for number, layer in enumerate(network.layers, 1):
            if isinstance(layer, Affine):
                zonotopes[number] = self._affine(number, layer, zonotopes)
            else:
                zonotopes[number] = self._activated(number, layer, zonotopes[layer.source])
            zonotopes = {k: own for k, own in zonotopes.items() if last.get(k, 0) > number}

    def _size(self, number: int, zonotopes: dict[int, Zonotope]) -> Tensor:
        if number not in self._sizes:
            centre, generators, rest = zonotopes[number]
            self._sizes[number] = centre.abs() + generators.abs().sum(1) + rest
        return self._sizes[number].detach()

    def _affine(self, number: int, layer: Affine, zonotopes: dict[int, Zonotope]) -> Zonotope:
        centre, size = layer.bias.expand(len(self._centre), -1), layer.bias.detach().abs()
        rest, parts = torch.zeros_like(centre), []
        for source, linear in layer.terms:
            if source:
                own, generators, radius = zonotopes[source]
                parts.append(linear(generators))
            else:
                own, radius = self._centre, self._roundings[0]
                columns = linear.columns(self.free, own.shape[1])
                parts.append(self._radius[:, self.free, None] * columns)
            centre = centre + linear(own)
            with torch.no_grad():
                both = linear.absolute()(torch.stack([radius, self._size(source, zonotopes)]))
            rest, size = rest + both[0], size + both[1]
        # Higham's γ. One more rounding is this module's room, where the model's sum has none.
        share = UNIT * max(1, layer.roundings)
        self._roundings[number] = size * (share / (1 - share)) + UNDERFLOW
        self._finite &= (size < OVERFLOW).all(-1) & (share < 0.5)
        *others, generators = sorted(parts, key=lambda part: part.shape[1])
        for part in others:
            generators = generators + _padded(part, generators.shape[1])
        return Zonotope(centre, generators, rest + self._roundings[number])

    def _activated(self, number: int, layer: Activated, before: Zonotope) -> Zonotope:
        centre, generators, rest = before
        lengths = generators.abs()
        radius = lengths.sum(1) + rest
        low, high = centre - radius, centre + radius
        band = layer.activation.band(low, high)
        shares = lengths[:, : len(self.free)].detach() / radius.detach()[:, None]
        self._relaxed[number] = _Relaxed(band, layer.activation.floors(low, high), shares)
        self._sizes[number] = band.size
        errors = (band.high - band.low) / 2 + band.slope.abs() * rest
        wanted = int((errors > NEGLIGIBLE * band.slope.abs() * radius).sum(1).max())
        room = max(0, MOST_ENTRIES // max(self._network.sizes) - self._count)
        largest, neurons = errors.topk(min(wanted, room), sorted=False)
        new = errors.new_zeros(*neurons.shape, errors.shape[1])
        new = new.scatter(2, neurons[..., None], largest[..., None])
        old = _padded(generators * band.slope[:, None], self._count)
        self._count += neurons.shape[1]
        middle = band.slope * centre + (band.low + band.high) / 2
        return Zonotope(middle, torch.cat([old, new], 1), errors.scatter(1, neurons, 0))

    def below(self, functions: Tensor, steps: int = 0) -> Bound:
        """``functions`` are ``(boxes, count, outputs + 1)``: weights, and then a constant.

        The slopes of the lower lines are optimised for so many ``steps``.
        """
        relaxed = self._relaxed.items()
        slopes = {k: own.band.slope.detach().round()[:, None] for k, own in relaxed if own.floors}
        best, highest = slopes, torch.full_like(functions[..., 0], -torch.inf)
        for step in range(steps + 1 if steps and slopes else 0):
            with torch.enable_grad():
                tried = {
                    k: own.expand(-1, functions.shape[1], -1).clone().requires_grad_()
                    for k, own in slopes.items()
                }
                values = self._backwards(functions, tried).values
                gradients = torch.autograd.grad(values.sum(), [*tried.values()])
            better, highest = (values > highest)[..., None], highest.maximum(values.detach())
            best = {k: own.where(better, best[k]) for k, own in slopes.items()}
            length = SLOPE_STEP * (1 - step / (steps + 1)) ** 2
            moves = zip(slopes.items(), gradients, strict=True)
            slopes = {k: (own + length * way.sign()).clamp(0, 1) for (k, own), way in moves}
        return self._backwards(functions, best)

    def _backwards(self, functions: Tensor, slopes: dict[int, Tensor]) -> Bound:
        layers, values, losses = self._network.layers, functions[..., -1], []
        weights = {len(layers): functions[..., :-1]}
        for number in range(len(layers), 0, -1):
            layer, own = layers[number - 1], weights.pop(number)
            if isinstance(layer, Affine):
                values = values + own @ layer.bias - _dot(own.abs(), self._roundings[number])
                parts = [(source, linear.transposed(own)) for source, linear in layer.terms]
            else:
                band, floors = self._relaxed[number].band, self._relaxed[number].floors
                up, down, slope = own.relu(), own.clamp(max=0), band.slope[:, None]
                values = values + _dot(up, band.low) + _dot(down, band.high)
                losses.append((own.abs() * (band.high - band.low)[:, None]).detach())
                if floors:
                    least, most = (end[:, None] for end in floors)
                    own = up * (least + (most - least) * slopes[number]) + down * slope
                parts = [(layer.source, own if floors else own * slope)]
            for source, part in parts:
                weights[source] = weights[source] + part if source in weights else part
        inputs = weights.get(0, functions.new_zeros(*values.shape, self._centre.shape[1]))
        spread = _dot(inputs.abs(), self._radius + self._roundings[0])
        values = values + _dot(inputs, self._centre) - spread
        sound = self._finite[:, None] & ~values.isnan()
        return Bound(values.where(sound, -torch.inf), inputs.detach(), losses[::-1])

    def blame(self, bound: Bound, function: Tensor) -> Tensor:
        """``(boxes, inputs)``: what each width costs the bound on one ``function`` of each box."""
        boxes, found = torch.arange(len(function)), torch.zeros_like(self._radius)
        for relaxed, losses in zip(self._relaxed.values(), bound.losses, strict=True):
            found[:, self.free] += _dot(relaxed.shares, losses[boxes, function])
        return found


def _dot(rows: Tensor, vector: Tensor) -> Tensor:
    return (rows @ vector[..., None])[..., 0]


def _padded(generators: Tensor, count: int) -> Tensor:
    missing = count - generators.shape[1]
    return pad(generators, (0, 0, 0, missing)) if missing else generators
