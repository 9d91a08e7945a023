"""Small networks of every kind that a region can be proved through."""

import torch
from torch import nn

from pintune.control import ControlledODE


def stack(activation=nn.ReLU, inputs=2, outputs=3, width=12):
    hidden = nn.Linear(inputs, width), activation(), nn.Linear(width, width), activation()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.head = nn.Linear(3, 6), nn.Linear(3, 6), nn.Linear(11, 2)
        self.register_buffer("scale", torch.tensor([0.5, -2.0, 3.0]))

    def forward(self, x):
        x = (x - 0.25) / self.scale
        left, right = self.left(x).relu_(), torch.sigmoid(self.right(x.flip(1)))
        mixed = 1 - torch.add(left, right, alpha=0.3)
        mixed += left[:, :1]
        constant = torch.ones(len(x), 1, dtype=x.dtype)
        first, second = torch.tanh(x).chunk(2, 1)
        return self.head(torch.cat([-mixed * 2, constant, first, second, x[:, [0]]], 1))


def convolutional():
    norm = nn.BatchNorm2d(4)
    for values in norm.running_mean, norm.weight.data, norm.bias.data:
        values.normal_()
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=2, padding=1, groups=2),
        norm,
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 2, 2, padding=1, padding_mode="reflect"),
        nn.Tanh(),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(32, 3),
    )


NETWORKS = {
    "relu": (stack, (2,)),
    "tanh": (lambda: stack(nn.Tanh), (2,)),
    "sigmoid": (lambda: stack(nn.Sigmoid), (2,)),
    "gelu": (lambda: stack(nn.GELU), (2,)),
    "many inputs": (lambda: stack(inputs=20), (20,)),
    "rows": (lambda: nn.Sequential(stack(), nn.Flatten()), (3, 2)),
    "branches": (Branches, (3,)),
    "convolutional": (convolutional, (2, 5, 5)),
    "euler": (lambda: ControlledODE(2, 2, 4, steps=3), (2,)),
    "rk4": (lambda: ControlledODE(2, 1, 3, steps=2, field="matrix", integrator="rk4"), (2,)),
}


def inside(regions, count=4000, row=0):
    """Random inputs of a region, a third of whose entries lie on its faces."""
    low, high = regions.low[row], regions.high[row]
    shares = (1.5 * torch.rand(count, *low.shape) - 0.25).clamp(0, 1)
    return (low + (high - low) * shares).float()
