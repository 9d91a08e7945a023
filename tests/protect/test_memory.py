"""Too little memory means smaller batches, and the same gradients."""

import pytest
import torch
from torch import nn

import pintune as pt
from pintune._protect.training import TrainingConfig, train
from pintune._tune.options import Options
from tests.protect.kit import fit, right, same, scene, state


class Cramped(nn.Module):
    """A device with room for the graphs of ``most`` samples. It notes the largest that it ran."""

    def __init__(self, inner, most, backward=False):
        super().__init__()
        self.inner, self.most, self.backward, self.largest = inner, most, backward, 0

    def forward(self, x):
        def check(*_):
            if len(x) > self.most:
                raise torch.OutOfMemoryError("CUDA out of memory")
            self.largest = max(self.largest, len(x))

        outputs = self.inner(x)
        if outputs.requires_grad:
            outputs.register_hook(check) if self.backward else check()
        return outputs


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("kind", ["labels", "outputs", "projection alone"])
def test_the_guard_goes_on_with_smaller_batches(kind, backward):
    def trained(most):
        torch.manual_seed(0)
        model, keep, (x, y) = scene()
        model.double()
        keep = pt.Labels(keep.x.double(), keep.y)
        keep = pt.Outputs.record(model, keep.x[:12], atol=0.1) if kind == "outputs" else keep
        cramped, rehearse = Cramped(model, most, backward), 0 if "alone" in kind else None
        with pt.protect(cramped, keep, rehearse=rehearse) as guard:
            fit(model, torch.optim.SGD(model.parameters(), 0.1), x.double(), y, 12, guard)
        assert pt.verify(model, keep).ok
        return model[0].weight, cramped.largest

    (roomy, largest), (tight, _) = trained(1000), trained(3)
    assert largest > 3
    # For labels, each part of a batch has its own estimate of how much the logits have grown.
    assert torch.allclose(tight, roomy, atol=1e-3 if kind == "labels" else 1e-5)


def test_no_room_for_one_pin_is_the_devices_error_and_changes_nothing():
    model, keep, new = scene()
    before, cramped = state(model), Cramped(model, 1000)

    def run():
        with pt.protect(cramped, keep) as guard:
            cramped.most = 0
            fit(model, torch.optim.SGD(model.parameters(), 0.1), *new, 5, guard)

    with pytest.raises(torch.OutOfMemoryError):
        run()
    assert same(state(model), before)


def test_training_for_fix_goes_on_with_smaller_batches():
    def trained(most):
        torch.manual_seed(0)
        model, _, (x, y) = scene()
        learn = pt.Labels(x[:32].double(), y[:32])
        options, config = Options(), TrainingConfig(40, 0.03)
        result = train(Cramped(model.double(), most, True), learn, None, options, config)
        assert not result.history  # Training did it all.
        assert right(model, learn.x, learn.y).all()
        return model[0].weight

    assert torch.allclose(trained(9), trained(1000), atol=1e-6)


def test_training_for_fix_keeps_its_graphs_within_the_budget():
    wide = [layer for _ in range(12) for layer in (nn.Tanh(), nn.LayerNorm(256))]
    model = Cramped(nn.Sequential(nn.Linear(4, 256), *wide, nn.Linear(256, 2)), 1000)
    x = torch.randn(64, 4)
    learn = pt.Labels.record(model, x + 3)
    train(model, learn, None, Options(memory=2**20), TrainingConfig(1, 1e-6))
    assert 0 < model.largest * 24 * 256 * 4 <= 2**20
