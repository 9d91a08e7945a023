from types import SimpleNamespace

import pytest
import torch

import pintune as pt
from tests.zoo import mlp


@pytest.fixture
def task():
    """A classifier, five answers to change, and two hundred to keep."""
    model = mlp(8, 48, 4)
    with torch.no_grad():
        model[2].weight.mul_(8)
    x, x_new = torch.randn(200, 8), torch.randn(5, 8)
    y, y_new = model(x).argmax(1), (model(x_new).argmax(1) + 1) % 4
    learn, keep = pt.Labels(x_new, y_new), pt.Labels(x, y)
    return SimpleNamespace(model=model, x=x, y=y, x_new=x_new, y_new=y_new, learn=learn, keep=keep)
