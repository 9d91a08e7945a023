import torch
from torch import nn
from torch.nn.functional import cross_entropy

import pintune as pt

CENTRES = 1.2 * torch.randn(6, 12, generator=torch.Generator().manual_seed(1))


def blobs(classes, count):
    y = torch.tensor(classes)[torch.randint(len(classes), (count,))]
    return CENTRES[y] + torch.randn(count, 12), y


def fit(model, optimizer, x, y, steps, guard=None, loss=cross_entropy, start=0):
    for step in range(start, start + steps):
        rows = torch.randint(len(x), (32,), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
        if guard:
            guard.step()


def scene(*middle):
    """A model that knows classes 0 to 2, pins on those, and samples of classes 3 to 5."""
    model = nn.Sequential(nn.Linear(12, 32), *middle, nn.ReLU(), nn.Linear(32, 6))
    x, y = blobs([0, 1, 2], 300)
    fit(model, torch.optim.Adam(model.parameters(), 0.02), x, y, 40)
    model.zero_grad()
    good = right(model, x, y)
    return model, pt.Labels(x[good][:60], y[good][:60]), blobs([3, 4, 5], 300)


@torch.no_grad()
def right(model, x, y):
    mode = model.training
    good = model.eval()(x).argmax(1) == y
    model.train(mode)
    return good


def accuracy(model, classes):
    return right(model, *blobs(classes, 1000)).float().mean()


def state(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[k], other[k]) for k in one)
