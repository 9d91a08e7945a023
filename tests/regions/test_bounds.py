"""Soundness: no real output of a network lies below its bound."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import pintune as pt
from pintune._regions.proofs import activations, bounds
from pintune._regions.proofs.bounds import Enclosure
from pintune._regions.proofs.partition import Partition
from pintune._regions.proofs.translation import network_of
from tests.regions.networks import NETWORKS, stack

SMOOTH = {"tanh": activations.TANH, "sigmoid": activations.SIGMOID, "gelu": activations.GELU}


def gaps(name, seed, radius, gain, steps=0):
    """How far the least real value of some functions lies above their bounds."""
    torch.manual_seed(seed)
    build, shape = NETWORKS[name]
    model = build().eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter *= gain
    centre = torch.randn(3, *shape)
    low, high = (centre + sign * radius * torch.rand(centre.shape) for sign in (-1, 1))
    shares = (1.5 * torch.rand(300, *centre.shape) - 0.25).clamp(0, 1)
    x = (low + (high - low) * shares).clamp(low, high)
    outputs = model(x.flatten(0, 1)).double().view(300, 3, -1)
    functions = torch.randn(3, 4, outputs.shape[2] + 1).double()
    real = torch.einsum("nbo,bfo->nbf", outputs, functions[..., :-1]).amin(0) + functions[..., -1]
    network = network_of(model, model, low[:1].clone(), torch.float64)
    enclosure = Enclosure(network, low.flatten(1).double(), high.flatten(1).double())
    return real - enclosure.below(functions, steps).values


@pytest.mark.parametrize("name", NETWORKS)
@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sampled_from([0, 1e-6, 0.01, 0.3, 5]), st.sampled_from([1, 3, 30]))
def test_no_output_lies_below_the_bound(name, seed, radius, gain):
    assert (gaps(name, seed, radius, gain, steps=seed % 3) >= 0).all()


@pytest.mark.parametrize("name", NETWORKS)
def test_a_small_box_is_bounded_closely(name):
    assert gaps(name, 0, 1e-5, 1).max() < 1e-3


def test_the_bound_is_sound_when_errors_get_no_generators(monkeypatch):
    usual = gaps("euler", 1, 2, 3)
    monkeypatch.setattr(bounds, "MOST_ENTRIES", 1)
    assert (wider := gaps("euler", 1, 2, 3)).min() >= 0
    assert wider.sum() > usual.sum()


def test_better_slopes_never_loosen_a_bound():
    plain, optimised = (gaps("many inputs", 0, 0.3, 1, steps) for steps in (0, 10))
    assert (optimised <= plain + 1e-12).all()
    assert optimised.sum() < plain.sum()


@pytest.mark.parametrize("activation", SMOOTH.values(), ids=SMOOTH)
def test_the_stated_curvature_and_tails_are_those_of_the_function(activation):
    x = torch.linspace(-40, 40, 40_001).double().requires_grad_()
    (slope,) = torch.autograd.grad(activation.function(x).sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].abs().max() <= activation.curvature
    for side in x[x >= activation.bend].detach(), x[x <= -activation.bend].detach():
        y = activation.function(side)
        chord = y[0] + (y[-1] - y[0]) * (side - side[0]) / (side[-1] - side[0])
        assert (y - chord).abs().max() < activations.TAIL_ERROR / 2
    rounded = activation.function(x.detach().float())
    exact = activation.function(x.detach().float().double())
    assert ((rounded - exact).abs() / exact.abs().clamp(min=1)).max() < activations.KERNEL_ERROR / 2


def test_what_holds_only_without_rounding_is_not_proved():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    for layer, bias in zip(model, (1e8, -1e8), strict=True):
        layer.weight.data.fill_(1), layer.bias.data.fill_(bias)
    region = pt.Regions([[1.0]], [[2.0]], within=(0.5, 2.5))
    proof = pt.verify(model, region).proofs[0, 0]
    assert (proof.status, float(proof.outputs)) == ("counterexample", 0)


def test_the_gradient_of_a_bound_matches_finite_differences():
    model, low = stack().double(), torch.tensor([[-0.5, 0.0]]).double()
    functions = torch.tensor([[[1.0, -1, 0, 0]]]).double()

    def bound():
        network = network_of(model, model, low.clone(), torch.float64)
        return Enclosure(network, low, low + 1).below(functions).values.sum()

    way = torch.randn_like(weight := model[0].weight)
    (gradient,), before = torch.autograd.grad(bound(), weight), float(bound().detach())
    weight.data += 1e-7 * way
    slope = (float(bound().detach()) - before) / 1e-7
    assert slope == pytest.approx(float((gradient * way).sum()), rel=1e-3)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(0, 60))
def test_any_stored_partition_covers_its_region_once(seed, cut):
    torch.manual_seed(seed)
    low, high = torch.zeros(2, 3).double(), torch.ones(2, 3).double()
    grown = Partition(low, high)
    for _ in range(6):
        boxes = torch.randperm(len(grown))[:3]
        grown.split(boxes, torch.randint(3, boxes.shape))
    texts = [grown.stored(0), grown.stored(1)]
    same = Partition.restored(low, high, texts, 100)
    assert [same.stored(0), same.stored(1)] == texts
    assert sorted(same.low.tolist()) == sorted(grown.low.tolist())
    damaged = Partition.restored(low, high, [texts[0][:cut], "é" + texts[1]], 100)
    x = torch.rand(200, 1, 3).double()
    for partition in same, damaged:
        within = ((x >= partition.low) & (x < partition.high)).all(2)
        assert all((within[:, partition.region == r].sum(1) == 1).all() for r in (0, 1))
