"""The guard doesn't hold back what is new."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

import pintune as pt
from pintune._protect import anchors
from tests.protect.kit import accuracy, fit, right, scene


def pulled(logits, old, y, pinned, passes):
    """Rehearsal's gradient at the logits. For fresh pins, in units of the logistic loss's."""
    logits, margins = logits.clone().requires_grad_(), pt.Labels(y, y).margins
    anchor = anchors.MarginAnchor(margins(old, y).flatten(1).float(), pinned)
    residuals = anchor.residuals(margins(logits, y), torch.arange(len(y)), passes)
    return torch.autograd.grad(residuals.square().sum() / 2, logits)[0] / anchors.STRIDE


def test_fresh_pins_are_replayed_with_their_usual_loss():
    logits, old = torch.randn(2, 9, 5, dtype=torch.float64)
    logits[:, 4] = old[:, 4] = -torch.inf
    y, own = torch.arange(9) % 3, logits.clone().requires_grad_()
    cross_entropy(own, y, reduction="sum").backward()
    assert torch.allclose(pulled(logits, old, y, torch.arange(3), 0), own.grad)


def test_fresh_multi_label_pins_are_too():
    logits, old = torch.randn(2, 9, 5, dtype=torch.float64)
    y, own = (old > 0).long(), logits.clone().requires_grad_()
    binary_cross_entropy_with_logits(own, y.double(), reduction="sum").backward()
    assert torch.allclose(pulled(logits, old, y, None, 0), own.grad)


def test_worn_pins_restore_the_old_pattern_but_ignore_where_new_classes_were():
    y, old = torch.tensor([0, 0]), torch.tensor([[30.0, 4, -4, -5]] * 2).double()
    logits = torch.tensor([[30.0, -4, 4, -30], [30.0, -4, 4, -90]]).double()
    assert pulled(logits, old, y, torch.arange(3), 0).abs().max() < 1e-6
    pull = pulled(logits, old, y, torch.arange(3), 1000)
    assert (pull[:, 1] < -0.1).all()
    assert (pull[:, 2] > 0.1).all()
    assert pull[:, 3].abs().max() < 1e-6


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_a_short_run_learns_new_classes_as_well_as_replay(kind):
    model, keep, new = scene()
    peer, rate = copy.deepcopy(model), 0.1 if kind is torch.optim.SGD else 0.01

    def replayed(logits, y):
        return cross_entropy(logits, y) + cross_entropy(peer(keep.x), keep.y)

    fit(peer, kind(peer.parameters(), rate), *new, 30, loss=replayed)
    with pt.protect(model, keep) as guard:
        fit(model, kind(model.parameters(), rate), *new, 30, guard)
    torch.manual_seed(1)
    ours = accuracy(model, range(6))
    torch.manual_seed(1)
    assert ours > accuracy(peer, range(6)) - 0.015


def test_the_last_repair_spares_what_training_taught():
    def changed(**options):
        torch.manual_seed(0)
        model, keep, (x, y) = scene()
        x = x.lerp(keep.x.repeat(5, 1), 0.7)
        with pt.protect(model, keep, **options) as guard:
            fit(model, torch.optim.Adam(model.parameters(), 0.02), x, y, 30, guard)
            assert not right(model, keep.x, keep.y).all()
            taught = model(x).argmax(1)
        assert right(model, keep.x, keep.y).all()
        return int((model(x).argmax(1) != taught).sum())

    assert changed() < changed(forward=lambda model, batch: model(batch)) / 2


def test_pins_win_where_training_contradicts_them():
    model, keep, _ = scene()
    x, y = keep.x[:8].repeat(4, 1), torch.full((32,), 5)
    with pt.protect(model, keep) as guard:
        fit(model, torch.optim.Adam(model.parameters(), 0.02), x + 1e-6, y, 30, guard)
    assert right(model, keep.x, keep.y).all()


def test_neither_the_model_nor_its_copies_keep_a_hook_of_pintune():
    model, keep, new = scene()
    with pt.protect(model, keep) as guard:
        fit(model, torch.optim.SGD(model.parameters(), 0.1), *new, 2, guard)
        stored, expected = pickle.dumps(model), model(keep.x)
        assert torch.equal(copy.deepcopy(model)(keep.x), expected)
        torch.vmap(model)(keep.x[:, None])
    assert not model._forward_pre_hooks
    assert b"pintune._protect" not in stored
    assert torch.equal(pickle.loads(stored)(keep.x), expected)


def test_training_may_call_the_model_on_other_shapes():
    model, keep, (x, y) = scene()
    model = nn.Sequential(nn.Flatten(), model)
    with pt.protect(model, keep) as guard:
        fit(model, torch.optim.Adam(model.parameters(), 0.1), x.view(-1, 3, 4), y, 5, guard)
    assert right(model, keep.x, keep.y).all()


def test_the_hook_does_not_break_a_compiled_graph():
    model, keep, new = scene()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with pt.protect(model, keep) as guard:
        fit(compiled, torch.optim.SGD(model.parameters(), 0.1), *new, 10, guard)
    assert right(model, keep.x, keep.y).all()
