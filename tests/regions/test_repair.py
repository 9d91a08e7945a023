import copy

import pytest
import torch
from torch import nn

import pintune as pt
from pintune.control import ControlledODE
from tests.regions.networks import inside, stack


@pytest.fixture(scope="module")
def trained():
    """Class 0 on the left, and on the right 1 below and 2 above."""
    torch.manual_seed(0)
    model, x = stack(width=24), 4 * torch.rand(1500, 2) - 2
    y = (x[:, 0] > 0) * (1 + (x[:, 1] > 0))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(80):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    return model, x


@pytest.fixture
def model(trained):
    return copy.deepcopy(trained[0])


def corner():
    return pt.Regions([[-0.3, 1.2]], [[0.4, 2.0]], 2)


def unchanged(model, trained):
    return all(map(torch.equal, model.parameters(), trained[0].parameters()))


def test_a_region_is_learnt_and_holds_through_a_later_fix(model, trained):
    x, far = trained[1], pt.Regions([[-2.0, -2]], [[-1.0, 2]], 0)
    result = pt.tune(model, corner(), far)
    assert [own.status for own in result.proofs.values()] == ["proved"] * 2
    assert (model(inside(corner())).argmax(1) == 2).all()
    outside = (x[:, 0] < -0.3) | (x[:, 1] < 1.2)
    logits, before = trained[0](inside(corner())), trained[0](x[outside])
    raised = before + (logits.amax(1) - logits[:, 2]).max() * torch.eye(3)[2]  # A bias would do.
    ours, plain = ((own.argmax(1) != before.argmax(1)).sum() for own in (model(x[outside]), raised))
    assert ours < plain / 2
    near = pt.Labels(torch.tensor([[-0.45, 1.6]]), [1])
    later = pt.tune(model, near, result.pins)
    assert (later.kept, later.skipped) == (2, [])
    assert pt.verify(model, [near, corner(), far])
    assert (model(inside(corner())).argmax(1) == 2).all()
    later.patch.revert(model), result.patch.revert(model)
    assert unchanged(model, trained)


def test_recorded_pins_in_a_region_give_way_and_stated_ones_clash(model, trained):
    x = trained[1][:300]
    recorded = pt.Labels.record(model, x)
    with pytest.raises(pt.ConflictError, match="replace=True"):
        pt.tune(model, corner(), pt.Labels(x, recorded.y))
    result = pt.tune(model, corner(), recorded)
    within = (x[:, 0] >= -0.3) & (x[:, 0] <= 0.4) & (x[:, 1] >= 1.2)
    expected = (within & (recorded.y != 2)).nonzero()[:, 0].tolist()
    assert [row for _, row in result.replaced] == expected != []
    assert torch.equal(model(x[~within]).argmax(1), recorded.y[~within])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"y": 0}, {"y": 1}),
        ({"y": 0}, {"allowed": [[1, 2]]}),
        ({"within": (0, 1)}, {"within": (2, 3)}),
    ],
)
def test_regions_that_overlap_with_other_answers_clash(model, one, other):
    regions = pt.Regions([[0.0, 0]], [[1.0, 1]], **one), pt.Regions([[1.0, 0]], [[2.0, 1]], **other)
    with pytest.raises(pt.ConflictError, match=r"learn\[0\] row 0 and learn\[1\] row 0"):
        pt.tune(model, regions)


def test_a_kept_region_that_fails_is_skipped_and_one_that_holds_costs_no_change(model, trained):
    result = pt.tune(model, pt.Regions([[-2.0, -2]], [[-1.0, 2]], 0), corner())
    assert result.skipped == [(0, 0)]
    assert unchanged(model, trained)


@pytest.mark.parametrize("role", ["learn", "keep"])
def test_an_unknown_region_rolls_the_call_back(role):
    model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1), nn.Linear(1, 1))
    model[0].weight.data.fill_(1), model[0].bias.data.zero_()
    model[2].weight.data = torch.tensor([[9.0, -9]])  # The output is constant, as no one box shows.
    level = float(model(torch.zeros(1, 1)).detach())
    region = pt.Regions([[-1.0]], [[1.0]], within=(level - 0.01, level + 0.01), max_boxes=1)
    before = copy.deepcopy(model)
    with pytest.raises(pt.TuningError, match="regions") as caught:
        pt.tune(model, **{"learn": None, role: region}, params="3.bias")
    assert not caught.value.result.skipped
    assert all(map(torch.equal, model.parameters(), before.parameters()))


def test_a_box_of_starts_is_steered_into_a_target_while_other_ends_stay():
    model = ControlledODE(2, 2, state_dim=2, steps=3, width=8)
    kept = pt.Outputs.record(model, torch.tensor([[1.0, 1.0]]), atol=0.01)
    middle = model(torch.tensor([[-1.0, -1]])).detach()[0] + 0.2
    landing = pt.Regions.around([[-1.0, -1]], None, 0.1, within=(middle - 0.15, middle + 0.15))
    assert not pt.verify(model, landing)
    pt.tune(model, landing, kept)
    assert (model(inside(landing)) - middle).abs().max() <= 0.15
    assert (model(kept.x) - kept.y).abs().max() <= 0.01


def test_training_under_protect_ends_with_the_region_proved(model, trained):
    region, x = pt.Regions([[0.3, 0.3]], [[2.0, 2]], 2), torch.tensor([[0.4, 0.4]])
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    with pt.protect(model, region):
        for _ in range(15):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x), torch.tensor([0])).backward()
            optimiser.step()
    assert not unchanged(model, trained)
    assert (model(inside(region)).argmax(1) == 2).all()
    assert model(x).argmax() == 2


def test_steps_that_overshoot_a_narrow_band_are_shortened():
    model = nn.Linear(2, 2)
    model.weight.data, model.bias.data = torch.tensor([[1.2, -0.4], [-0.1, 1.5]]), torch.zeros(2)
    region = pt.Regions([[2.0, 0]], [[3.0, 1]], within=([1.9, -0.1], [3.1, 1.1]))
    pt.tune(model, region)
    assert (model(inside(region)) - torch.tensor([2.5, 0.5])).abs().max() <= 0.6


def test_a_confidence_is_for_the_single_inputs(model):
    point = pt.Labels(torch.tensor([[1.0, -0.2]]), [2])
    with pytest.warns(UserWarning, match="not for regions"):
        result = pt.tune(model, [corner(), point], confidence=0.8)
    assert [own.confidence.tolist() for own in result.pins] == [[0], [0.8]]
    assert model(point.x).softmax(1)[0, 2] >= 0.8
