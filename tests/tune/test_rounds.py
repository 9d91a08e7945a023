"""A round reuses what the last one knew, and only while that is still true."""

import copy
import pickle

import pytest
import torch
from torch import nn

import pintune as pt
from tests.zoo import mlp


def counted(module):
    """A list that gets the size of every batch that ``module`` really runs."""
    sizes = []
    module.register_forward_hook(lambda _, args, output: sizes.append(len(output)))
    return sizes


def fix(model, width=100):
    x = torch.randn(2, width)
    return pt.Labels(x, model(x).topk(2).indices[:, 1])


@pytest.mark.parametrize("cached", [False, True])
def test_a_later_round_makes_one_sweep_fewer(cached):
    first = nn.Sequential(nn.Linear(100, 500), nn.Tanh(), nn.Linear(500, 500), nn.Tanh())
    model = nn.Sequential(first, mlp(500, 32, 4)) if cached else mlp(100, 48, 4)
    first.requires_grad_(False)
    pins = pt.tune(model, fix(model), pt.Labels.record(model, torch.randn(2000, 100))).pins
    learn, runs = fix(model), {}
    for name, keep in {"remembered": pins, "forgotten": pickle.loads(pickle.dumps(pins))}.items():
        sizes = counted(first[2] if cached else model[0])
        result = pt.tune(model, learn, keep)
        runs[name] = sum(sizes)
        assert pt.verify(model, result.pins).ok
        result.patch.revert(model)
    assert runs["forgotten"] - runs["remembered"] > 1800
    assert runs["remembered"] >= 2000


def test_other_weights_are_swept_anew(task):
    pins = pt.tune(task.model, task.learn, task.keep).pins
    other = copy.deepcopy(task.model)
    pt.tune(other, pt.Labels(task.x[9:10], (task.y[9:10] + 1) % 4))
    broken = pt.verify(other, pins).broken
    assert (1, 9) in broken
    assert pt.tune(other, fix(other, 8), pins).skipped == broken


def test_another_forward_is_swept_anew(task):
    pins = pt.tune(task.model, task.learn, task.keep).pins

    def forward(model, x):
        return model(x) + torch.tensor([4.0, 0, 0, 0])

    broken = pt.verify(task.model, pins, forward=forward).broken
    learn = pt.Labels(x := torch.randn(1, 8), forward(task.model, x).argmin(1))
    assert pt.tune(task.model, learn, pins, forward=forward).skipped == broken != []


def test_with_nothing_to_fix_every_pin_is_still_run(task):
    pins = pt.tune(task.model, task.learn, task.keep).pins
    sizes = counted(task.model)
    assert pt.tune(task.model, task.learn, pins).kept == 205
    assert sum(sizes) >= 210
