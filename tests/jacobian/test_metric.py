import pytest
import torch

import pintune as pt
from pintune._jacobian.moments import Diagonal, Full, LowRank, Moments


@pytest.mark.parametrize(("count", "kind"), [(200, Full), (5, LowRank)])
@pytest.mark.parametrize("strip", [512, 6])
def test_the_factor_inverts_the_covariance_plus_a_ridge(count, kind, strip, monkeypatch):
    monkeypatch.setattr("pintune._jacobian.moments.STRIP", strip)
    a = torch.randn(count, 20, dtype=torch.float64) * torch.linspace(0.1, 3, 20)
    moments = Moments(20, room=2**20)
    for part in a.split(3):
        moments.add(part)
    factor = moments.factor(lambda diagonal: 0.3)
    identity = torch.eye(20, dtype=torch.float64)
    w = factor.times(identity)
    ridge = torch.linalg.inv(w @ w.T) - a.T @ a / count
    assert isinstance(factor, kind)
    torch.testing.assert_close(ridge, 0.3 * identity)
    torch.testing.assert_close(factor.times(identity, transpose=True), w.T)


@pytest.mark.parametrize("count", [200, 5])
def test_the_mean_squared_lengths_are_those_before_and_after_whitening(count):
    a = torch.randn(count, 20, dtype=torch.float64) * torch.linspace(0.1, 3, 20)
    moments = Moments(20, room=2**20)
    moments.add(a)
    factor = moments.factor(lambda diagonal: 0.3)
    expected = [float(v.square().sum(1).mean()) for v in (a, factor.times(a))]
    assert moments.lengths == pytest.approx(expected)


def test_rare_tokens_are_cheapest_to_change():
    moments = Moments(3, room=2**20)
    moments.add(torch.tensor([0] * 90 + [1] * 10)[:, None])
    factor = moments.factor(lambda diagonal: 0.3)
    assert isinstance(factor, Diagonal)
    assert factor.scales[0] < factor.scales[1] < factor.scales[2]


def test_a_layer_too_wide_for_its_covariance_keeps_what_fits():
    moments = Moments(1000, room=80_000)
    moments.add(torch.randn(600, 1000))
    factor = moments.factor(lambda diagonal: 0.3)
    assert factor.left.nbytes + factor.right.nbytes <= 80_000


@pytest.mark.parametrize("source", ["keep", "reference"])
def test_whitening_spares_the_directions_that_old_data_uses(source):
    scales = torch.tensor([5.0] * 4 + [0.1] * 16)
    old, unseen, new = (
        torch.randn(500, 20) * scales,
        torch.randn(500, 20) * scales,
        torch.ones(1, 20),
    )
    moved = {}
    for metric in ("euclidean", "whitened"):
        torch.manual_seed(1)
        model = torch.nn.Linear(20, 1, bias=False)
        before = model(unseen).detach()
        given = pt.Outputs.record(model, old, atol=100.0) if source == "keep" else old
        pt.tune(model, pt.Outputs(new, model(new) + 1), metric=metric, **{source: given})
        moved[metric] = (model(unseen) - before).norm()
    assert moved["whitened"] < moved["euclidean"] / 10


def test_moments_keep_nothing_of_the_vectors_that_they_have_no_room_for():
    moments = Moments(100, room=20 * 400)
    for _ in range(5):
        moments.add(torch.randn(50, 100))
    assert sum(part.untyped_storage().nbytes() for part in moments._inputs) <= 20 * 400


def test_a_moment_that_underflows_has_no_factor():
    moments = Moments(4, room=2**20)
    moments.add(torch.full((400, 4), 3e-22))
    assert moments.factor(lambda diagonal: float(diagonal.mean()) / 10) is None
