"""MNIST and the MLP that the benchmarks train on it."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def load(data):
    """Training images and labels, then test images and labels. Images are flat, in [0, 1]."""
    with np.load(data / "images" / "mnist.npz") as file:
        x, y, x_test, y_test = (
            torch.tensor(file[key]) for key in ("x_train", "y_train", "x_test", "y_test")
        )
    return x.flatten(1) / 255, y.long(), x_test.flatten(1) / 255, y_test.long()


def mlp(width=256):
    hidden = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, 10))


def trained(x, y, seed, width=256):
    torch.manual_seed(seed)
    model = mlp(width).to(x.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for _ in range(4):
        for batch in torch.randperm(len(x)).split(128):
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
    optimizer.zero_grad()
    return model


def rotated(x, degrees=35):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    images = x.view(-1, 1, 28, 28)
    turn = torch.tensor([[cos, -sin, 0], [sin, cos, 0]]).expand(len(x), 2, 3)
    grid = F.affine_grid(turn.to(x), images.shape, align_corners=False)
    return F.grid_sample(images, grid, align_corners=False).flatten(1)


def misread(model, x, y, count):
    """Rotated digits that the model gets wrong, and their labels."""
    pool = torch.randperm(len(x))[: max(2000, 20 * count)]
    x, y = rotated(x[pool]), y[pool]
    wrong = ~right(model, x, y)
    return x[wrong][:count], y[wrong][:count]


def right(model, x, y):
    with torch.no_grad():
        return torch.cat([model(part).argmax(1) for part in x.split(2048)]) == y
