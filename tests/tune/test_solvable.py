"""Requests that have a solution get one. PINTUNE_REQUESTS=1000 runs the whole test."""

import os
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pintune as pt
from tests.tune.requests import Experts, request
from tests.zoo import mlp

REQUESTS = int(os.environ.get("PINTUNE_REQUESTS", 25))
FIRST = int(os.environ.get("PINTUNE_FIRST_REQUEST", 0))  # The first 2,000 shaped the solver.


def holds(model, *sets):
    with torch.no_grad():
        return all(
            model(x[None]).argmax() == y for s in sets for x, y in zip(s.x, s.y, strict=True)
        )


def flipped(model, x, fixes=2):
    top = model.eval()(x).topk(2).indices
    return pt.Labels(x[:fixes], top[:fixes, 1]), pt.Labels(x[fixes:], top[fixes:, 0])


@pytest.mark.filterwarnings("ignore")
def test_hardly_any_is_given_up_and_none_is_called_a_conflict():
    endings = Counter()
    for seed in range(FIRST, FIRST + REQUESTS):
        model, learn, keep = request(seed)
        result = pt.tune(model, learn, keep, check=False)
        endings[str(result.status), "descent" in result.message] += 1
        assert result.status != "conflict", seed
        assert result.status != "solved" or holds(model, learn, *result.pins), seed
    print("by status, and whether it took descent:", dict(endings))
    assert endings["solved", False] + endings["solved", True] > 0.995 * REQUESTS


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [859, 978], ids=["gradients underflow", "aims were relaxed"])
def test_a_saturated_network_is_no_conflict(seed):
    assert pt.tune(*request(seed), check=False).status in ("solved", "stalled")


@pytest.mark.filterwarnings("ignore")
def test_a_saturated_network_is_solved_from_a_second_start(monkeypatch):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Hardtanh())
    model[0].weight.data = torch.tensor([[1.5, -1.5], [-1.5, 1.5]])  # No gradient until halved.
    learn, keep = pt.Labels(torch.eye(2)[:1], [1]), pt.Labels(torch.eye(2)[1:], [1])
    with monkeypatch.context() as patched:
        patched.setattr("pintune._solver.rescue.SHRINK", 1)
        assert pt.tune(model, learn, keep, check=False).status == "stalled"
    assert "may change much else" in pt.tune(model, learn, keep).remark
    assert holds(model, learn, keep)


@pytest.mark.filterwarnings("ignore")
def test_a_pin_that_its_batch_moves_by_a_logit_holds_alone():
    model, learn, keep = request(1774)
    assert holds(model, *pt.tune(model, learn, keep).pins)


def test_descent_takes_over_where_steps_stop_helping_and_says_so(monkeypatch):
    monkeypatch.setattr("pintune._solver.step.MOST_DAMPING", 0)
    model = mlp(6, 32, 3)
    learn, keep = flipped(model, torch.randn(30, 6))
    assert "only gradient descent" in pt.tune(model, learn, keep).summary()
    assert holds(model, learn, keep)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("seed", range(3))
def test_an_expert_may_get_no_rows(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 16), Experts(16, 4, True), nn.Tanh(), nn.Linear(16, 3))
    model[1].router.bias.data[0] = -100
    learn, keep = flipped(model, torch.randn(20, 6))
    pt.tune(model, learn, keep)
    assert holds(model, learn, keep)


@pytest.mark.parametrize("params", ["*", "1.*"])
def test_a_reentrant_checkpoint_is_tuned_and_works_as_before(params):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)

    model = nn.Sequential(nn.Linear(6, 6), Checkpointed(mlp(6, 32, 3)))
    learn, keep = flipped(model, torch.randn(30, 6))
    pt.tune(model, learn, keep, params=params)
    assert "Checkpoint" in model(keep.x).grad_fn.name()
    assert pt.verify(model, [learn, keep]).ok


def test_an_offloaded_model_is_refused_by_name(tmp_path):
    import accelerate

    model = mlp(6, 32, 3)
    learn, keep = flipped(model, torch.randn(30, 6))
    accelerate.disk_offload(model, tmp_path, execution_device="cpu")
    for call in (pt.tune, pt.verify):
        with pytest.raises(ValueError, match="offloaded"):
            call(model, [learn, keep])


def test_labels_are_not_recorded_from_logits_for_each_token():
    with pytest.raises(ValueError, match="TokenLabels"):
        pt.Labels.record(nn.Embedding(9, 3), torch.randint(9, (4, 5)))


def test_after_a_conflict_the_candidate_is_the_compromise_that_was_reached():
    model, x = nn.Linear(1, 1, bias=False), torch.tensor([[1.0], [-1.0]])
    learn = pt.Outputs(x, torch.tensor([[5.0], [-3.0]]))
    result = pt.tune(model, learn, check=False)
    assert result.status == "conflict"
    assert float(result.candidate["weight"]) == pytest.approx(4, abs=0.1)


def test_turning_one_of_several_labels_on_leaves_the_other_logits_alone():
    model, x = nn.Linear(20, 2, bias=False), torch.randn(2000, 20)
    keep = pt.Labels.record(model, x * (torch.arange(20) < 19), multi_label=True)
    new, before = torch.eye(20)[19:], model.weight.detach().clone()
    wanted = (model(new) > 0) ^ torch.tensor([True, False])
    pt.tune(model, pt.Labels(new, wanted.long()), keep, reach=0, headroom=0.001)
    first, second = (model.weight - before)[:, 19].abs()
    assert second < first / 10
