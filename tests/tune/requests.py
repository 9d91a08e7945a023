"""Random networks, each with a request that a disturbed copy of it is known to meet."""

import copy
import random

import torch
from torch import nn

import pintune as pt

ACTIVATIONS = nn.ReLU, nn.Tanh, nn.GELU, nn.Sigmoid, nn.SiLU


class Experts(nn.Module):
    """Each row goes to the expert that the router likes best, which may leave some without any."""

    def __init__(self, width, count, weighted):
        super().__init__()
        self.router, self.weighted = nn.Linear(width, count), weighted
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, x):
        weight, chosen = self.router(x).softmax(1).max(1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            out[chosen == number] += expert(x[chosen == number])
        return out * weight[:, None] if self.weighted else out


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 1, batch_first=True)

    def forward(self, x):
        tokens = x.unflatten(1, (-1, 4))
        return x + self.attention(tokens, tokens, tokens)[0].flatten(1)


def network(draw, features, classes):
    width, depth = draw.choice([(8, 8), (8, 3), (16, 2), (16, 4), (32, 1), (32, 3)])
    activation, gain = draw.choice(ACTIVATIONS), draw.choice([1, 2, 2, 3, 8])
    blocks = [
        lambda: nn.Linear(width, width),
        lambda: Experts(width, draw.choice([2, 4, 8]), draw.random() < 0.5),
        lambda: Residual(nn.LayerNorm(width), nn.Linear(width, width)),
        Attention,
    ]
    kinds = [blocks[0], draw.choice(blocks)]
    layers = [nn.Linear(features, width), activation()]
    for _ in range(depth):
        layers += [draw.choice(kinds)(), activation()]
    model = nn.Sequential(*layers, nn.Linear(width, classes))
    bounded = activation in (nn.Tanh, nn.Sigmoid)  # A high gain saturates these.
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data *= gain if bounded else min(gain, 2)
    return model.eval()


@torch.no_grad()
def request(seed):
    """A model, fixes and pins. The copy gives every answer, with a lead that no rounding undoes."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        features, classes = draw.choice([4, 10, 30]), draw.choice([2, 3, 10])
        dtype = draw.choice([torch.float32] * 3 + [torch.float64, torch.bfloat16, torch.float16])
        model = network(draw, features, classes).to(dtype)
        other, size = copy.deepcopy(model), draw.choice([0.1, 0.3, 1.0])
        for parameter in other.parameters():
            parameter += size * parameter.abs().mean() * torch.randn_like(parameter)
        x = torch.randn(600, features).to(dtype)
        old, new = (own(x).float().topk(2) for own in (model, other))
        clear = torch.stack([-own.values.diff()[:, 0] for own in (old, new)]).amin(0) > 0.1
        y, same = new.indices[:, 0], old.indices[:, 0] == new.indices[:, 0]
        fixes = (clear & ~same).nonzero()[: draw.randint(1, 10), 0]
        kept = (clear & same).nonzero()[: draw.choice([10, 50, 200]), 0]
        if len(fixes) and len(kept) >= 10:
            return model, pt.Labels(x[fixes], y[fixes]), pt.Labels(x[kept], y[kept])
