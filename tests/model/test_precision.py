import torch

from pintune._model.precision import rounded


def test_updates_under_half_a_unit_survive_rounding_on_average():
    weights = torch.ones(100_000, dtype=torch.bfloat16)
    (result,) = rounded([weights.float() + 1e-3], [weights])
    assert torch.equal((weights.float() + 1e-3).bfloat16(), weights)
    assert abs(result.double().mean() - 1.001) < 5e-5


def test_values_that_fit_are_not_moved():
    weights = torch.randn(1000).half()
    assert torch.equal(rounded([weights.float()], [weights])[0], weights)
