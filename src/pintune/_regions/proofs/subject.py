"""The model that a proof is about, as a function of flat inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pintune._regions.proofs.bounds import MOST_ENTRIES, Enclosure
from pintune._regions.proofs.network import Network
from pintune._regions.proofs.translation import network_of

BATCH_ENTRIES = 2**20  # Of the generators of all boxes in a batch. More fall out of the cache.
WORK = 5e10  # Of the default budget for one region, in products of two numbers.
FEWEST_BOXES, MOST_BOXES = 100, 1_000_000


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    run: Callable[[Tensor], Tensor]  # On a batch,
    example: Tensor  # such as this one of one sample.
    serve: Callable[[Tensor], Tensor]  # On one sample, as it is served.

    def __call__(self, x: Tensor) -> Tensor:
        return self.run(self.batch(x)).reshape(len(x), -1)

    def batch(self, x: Tensor) -> Tensor:
        """A copy, since a model may change its input."""
        return x.reshape(len(x), *self.example.shape[1:]).to(self.example, copy=True)

    def network(self, dtype: torch.dtype = torch.float64) -> Network:
        return network_of(self.model, self.run, self.example.clone(), dtype)

    def require_faithful(self, network: Network, points: Tensor) -> None:
        """The ``network`` must give what the model does on some ``points``, each run alone."""
        points = points.to(self.example.device)
        outputs = torch.cat([self.serve(self.batch(x[None])).reshape(1, -1) for x in points]).to(
            points
        )
        draw = torch.Generator().manual_seed(0)
        weights = torch.randn(len(points), 4, outputs.shape[1], generator=draw).to(points)
        functions = torch.cat([weights, -weights @ outputs[..., None]], 2)
        enclosure = Enclosure(network, points, points)
        if (enclosure.below(torch.cat([functions, -functions], 1)).values > 0).any():
            raise ValueError(
                "a region can't be proved for this model: its outputs are not those of its layers "
                "in float32. Look for random numbers, state that is kept between calls, or TF32"
            )


def require_room(network: Network, free: int) -> None:
    if max(1, free) * (widest := max(network.sizes)) > MOST_ENTRIES:
        raise ValueError(
            f"a region with {free:,} inputs that vary is too large for a layer of {widest:,} "
            f"values; their product may be at most {MOST_ENTRIES:,}"
        )


def batch_size(network: Network, free: int) -> int:
    widest = max(network.sizes[1:])
    return max(1, BATCH_ENTRIES // (widest * (free + min(widest, 1024))))


def usual_budget(network: Network, free: int) -> int:
    """The most boxes, so that giving up takes about as long for every network."""
    products = (free + min(max(network.sizes[1:]), 1024) / 4) * network.products
    return int(min(MOST_BOXES, max(FEWEST_BOXES, WORK / max(1, products))))
