import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import pintune as pt
from tests.protect.kit import accuracy, blobs, fit, right, same, scene, state

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1),
    "momentum": lambda p: torch.optim.SGD(p, 0.02, momentum=0.9, weight_decay=0.01),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.3),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.005),
}


def kept_and_learnt(model, keep):
    both = min(accuracy(model, [0, 1, 2]), accuracy(model, [3, 4, 5]))
    return right(model, keep.x, keep.y).all() and both > 0.85


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_new_classes_are_learnt_and_old_ones_kept(name):
    model, keep, new = scene()
    unguarded = copy.deepcopy(model)
    fit(unguarded, OPTIMIZERS[name](unguarded.parameters()), *new, 100)
    assert not right(unguarded, keep.x, keep.y).all()
    with pt.protect(model, keep) as guard:
        fit(model, OPTIMIZERS[name](model.parameters()), *new, 100, guard)
        assert right(model, keep.x, keep.y).float().mean() > 0.95
    assert guard.result.ok
    assert kept_and_learnt(model, keep)


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_scale_of_the_loss_does_not_matter(scale):
    model, keep, new = scene()
    optimizer = torch.optim.SGD(model.parameters(), 0.1 / scale)
    with pt.protect(model, keep) as guard:
        fit(model, optimizer, *new, 100, guard, lambda out, y: scale * cross_entropy(out, y))
    assert kept_and_learnt(model, keep)


def test_steps_taken_by_hand_are_guarded():
    model, keep, (x, y) = scene()
    with pt.protect(model, keep) as guard:
        for _ in range(100):
            grads = torch.autograd.grad(cross_entropy(model(x), y), list(model.parameters()))
            for parameter, grad in zip(model.parameters(), grads, strict=True):
                parameter.data -= 0.1 * grad
            guard.step()
    assert kept_and_learnt(model, keep)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.LBFGS])
def test_an_optimizer_may_take_a_closure(kind):
    model, keep, (x, y) = scene()
    options = {"max_iter": 1, "lr": 0.1} if kind is torch.optim.LBFGS else {"lr": 0.01}
    optimizer = kind(model.parameters(), **options)

    def closure():
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        return loss

    with pt.protect(model, keep) as guard:
        for _ in range(80):
            optimizer.step(closure)
            guard.step()
    assert right(model, keep.x, keep.y).all()
    assert accuracy(model, [3, 4, 5]) > 0.8


@pytest.mark.parametrize("fused", [False, True])
def test_mixed_precision_with_a_scaler_that_skips_steps(fused):
    model, keep, (x, y) = scene()
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    with pt.protect(model, keep) as guard:
        for _ in range(100):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = cross_entropy(model(x[:100]), y[:100])
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            guard.step()
    assert scaler.get_scale() < 2.0**24
    assert kept_and_learnt(model, keep)


def test_bfloat16_weights_stay_so_and_keep_their_pins():
    model, keep, (x, y) = scene()
    model.bfloat16()
    keep = pt.Labels.record(model, keep.x.bfloat16())
    with pt.protect(model, keep) as guard:
        fit(model, torch.optim.Adam(model.parameters(), 0.01), x.bfloat16(), y, 80, guard)
    assert model[0].weight.dtype == torch.bfloat16
    assert right(model, keep.x, keep.y).all()
    assert right(model, x.bfloat16(), y).float().mean() > 0.85


def test_batchnorm_statistics_move_and_the_patch_covers_them():
    model, keep, new = scene(nn.BatchNorm1d(32), nn.Dropout(0.1))
    before = state(model)
    with pt.protect(model, keep) as guard:
        fit(model, torch.optim.Adam(model.parameters(), 0.01), *new, 100, guard)
    after = state(model)
    assert model.training
    assert after["1.num_batches_tracked"] == before["1.num_batches_tracked"] + 100
    assert kept_and_learnt(model, keep)
    guard.result.patch.revert(model)
    assert same(state(model), before)
    guard.result.patch.apply(model)
    assert same(state(model), after)


def test_exact_outputs_hold_at_every_step_while_adam_learns_beside_them():
    model = nn.Sequential(
        nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )
    old, new = torch.linspace(-2, 0, 10)[:, None], torch.linspace(0.5, 2, 40)[:, None]
    fit(model, torch.optim.Adam(model.parameters(), 0.01), old, (2 * old).sin(), 100, loss=mse_loss)
    keep = pt.Outputs.record(model, old, atol=1e-3)
    optimizer, drift = torch.optim.AdamW(model.parameters(), 0.005), []
    with pt.protect(model, keep) as guard:
        for step in range(150):
            fit(model, optimizer, new, (2 * new).sin(), 1, guard, mse_loss, step)
            drift.append((model(old) - keep.y).abs().max().item())
    assert max(drift) < 5e-3
    assert (model(old) - keep.y).abs().max() <= 1e-3
    assert mse_loss(model(new), (2 * new).sin()) < 0.02


def test_projection_alone_holds_pins_against_weight_decay():
    model, keep, _ = scene()
    keep = pt.Labels(keep.x, keep.y, margin=1.0)
    held = pt.verify(model, keep).slack[0] > 0
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.5)
    with pt.protect(model, keep, rehearse=0) as guard:
        fit(model, optimizer, keep.x, keep.y, 40, guard, lambda out, y: 0 * out.sum())
        top = model(keep.x[held]).topk(2)
    assert torch.equal(top.indices[:, 0], keep.y[held])
    assert 1.0 < (top.values[:, 0] - top.values[:, 1]).min() < 2.0


def test_only_what_the_optimizer_trains_changes():
    model, keep, new = scene()
    before = state(model)
    with pt.protect(model, keep) as guard:
        fit(model, torch.optim.Adam(model[2].parameters(), 0.03), *new, 60, guard)
    assert set(guard.result.patch.names) == {"2.weight", "2.bias"}
    assert torch.equal(model[0].weight, before["0.weight"])
    assert right(model, keep.x, keep.y).all()


def test_sparse_gradients_and_two_optimizers():
    model = nn.Sequential(nn.EmbeddingBag(30, 16, sparse=True), nn.Linear(16, 3))
    keep = pt.Labels.record(model, torch.randint(30, (15, 4)))
    x, y = torch.randint(30, (10, 4)), torch.randint(3, (10,))
    optimizers = [
        torch.optim.SparseAdam(model[0].parameters(), 0.05),
        torch.optim.Adam(model[1].parameters(), 0.02),
    ]
    with pt.protect(model, keep) as guard:
        for _ in range(60):
            model.zero_grad()
            cross_entropy(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
            guard.step()
    assert right(model, keep.x, keep.y).all()
    assert right(model, x, y).sum() >= 8


def test_the_guard_leaves_the_random_stream_and_later_training_alone():
    model, keep, new = scene(nn.Dropout(0.2))
    twin = copy.deepcopy(model)
    torch.manual_seed(5)
    fit(twin, torch.optim.SGD(twin.parameters(), 0.1), *new, 10)
    expected = torch.get_rng_state()
    torch.manual_seed(5)
    with pt.protect(model, keep) as guard:
        fit(model, torch.optim.SGD(model.parameters(), 0.1), *new, 10, guard)
    assert torch.equal(torch.get_rng_state(), expected)
    twin = copy.deepcopy(model)
    for each in (model, twin):
        fit(each.eval(), torch.optim.SGD(each.parameters(), 0.1), *new, 10)
    assert same(state(model), state(twin))


def test_wrong_pins_are_left_out_and_the_holdout_is_scored():
    model, keep, new = scene()
    wrong, holdout = pt.Labels(*blobs([5], 2)), pt.Labels(*blobs([0, 1, 2, 3], 200))
    before = right(model, holdout.x, holdout.y)
    with pt.protect(model, [keep, wrong], holdout=holdout) as guard:
        fit(model, torch.optim.Adam(model.parameters(), 0.01), *new, 40, guard)
    after, result = right(model, holdout.x, holdout.y), guard.result
    assert result.skipped == [(1, 0), (1, 1)]
    assert [len(pins) for pins in result.pins] == [60]
    assert result.holdout.negative_flips == (before & ~after).sum()
    assert result.holdout.positive_flips == (after & ~before).sum() > 0


def test_lbfgs_is_left_alone_while_no_pin_needs_the_guard():
    def trained(guarded):
        torch.manual_seed(0)
        model, keep, (x, y) = scene()
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=1)

        def closure():
            optimizer.zero_grad()
            (loss := cross_entropy(model(x), y)).backward()
            return loss

        loose = pt.Outputs.record(model, keep.x, atol=1e6)
        with pt.protect(model, loose, rehearse=0) if guarded else nullcontext() as guard:
            for _ in range(10):
                optimizer.step(closure)
                guard and guard.step()
        return model[0].weight

    assert torch.equal(trained(True), trained(False))


def test_a_buffer_that_changes_shape_is_refused_at_the_first_step():
    model, keep, (x, y) = scene()
    model.register_buffer("ranges", torch.empty(0))

    def train():
        with pt.protect(model, keep) as guard:
            model.ranges.resize_(4).zero_()
            fit(model, torch.optim.SGD(model.parameters(), 0.1), x, y, 1, guard)
            pytest.fail("training went on")

    with pytest.raises(ValueError, match="buffer ranges changed its shape"):
        train()
    assert model.ranges.shape == (0,)


def test_classes_that_were_pushed_far_down_are_still_learnt():
    model, keep, (x, y) = scene()
    with torch.no_grad():
        model[-1].bias[3:] -= 15
    with pt.protect(model, keep) as guard:
        fit(model, torch.optim.Adam(model.parameters(), 0.02), x, y, 150, guard)
    assert accuracy(model, [3, 4, 5]) > 0.85
    assert accuracy(model, [0, 1, 2]) > 0.85
