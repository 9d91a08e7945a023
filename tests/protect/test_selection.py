import pytest
import torch
from torch import nn

import pintune as pt
from tests.protect.kit import blobs, right, scene


def test_pins_are_distinct_right_samples_shared_equally_among_classes():
    model, _, _ = scene()
    x, y = blobs([0, 0, 0, 0, 1, 2, 5], 700)
    pins = pt.select_pins(model, x, y, 30)
    rows = (pins.x[:, None] == x).all(2).nonzero()[:, 1]
    assert len(rows.unique()) == 30
    assert torch.equal(y[rows], pins.y)
    assert right(model, pins.x, pins.y).all()
    assert pins.y.bincount().tolist() == [10, 10, 10]
    assert pins[:6].y.bincount().tolist() == [2, 2, 2]
    assert len(pt.select_pins(model, x, y, 10_000)) == right(model, x, y).sum()


def test_selected_pins_spare_more_unpinned_samples_than_random_ones():
    model, _, _ = scene()
    (x, y), unseen = blobs([0, 1, 2], 2000), pt.Labels(*blobs([0, 1, 2], 3000))
    selected, flips = pt.select_pins(model, x, y, 60), torch.zeros(2)
    for _ in range(4):
        fixes = pt.Labels(blobs([0], 4)[0], torch.ones(4))
        for i, keep in enumerate([selected, pt.Labels(x, y)[torch.randperm(2000)[:60]]]):
            result = pt.tune(model, fixes, keep, holdout=unseen, max_drop=100)
            result.patch.revert(model)
            flips[i] += result.holdout.negative_flips
    assert flips[0] < flips[1]


def test_numbers_need_atol_and_every_cluster_gets_a_pin():
    model = nn.Linear(2, 1)
    x = torch.randn(400, 2) / 20 + torch.tensor([[0, 0], [0, 5], [5, 0], [5, 5]]).repeat(100, 1)
    y = model(x).detach()
    with pytest.raises(ValueError, match="atol"):
        pt.select_pins(model, x, y, 4)
    with pytest.raises(ValueError, match="budget"):
        pt.select_pins(model, x, y, 0, atol=0.1)
    assert len(pt.select_pins(model, x, y, 4, atol=0.1).x.round().unique(dim=0)) == 4
