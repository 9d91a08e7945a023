import copy

import pytest
import torch
from torch import nn

import pintune as pt
from tests.protect.kit import fit, right, same, scene, state


def test_pins_are_repaired_even_if_step_is_never_called():
    model, keep, new = scene()
    trained = copy.deepcopy(model)
    fit(trained, torch.optim.Adam(trained.parameters(), 0.02), *new, 60)
    with pt.protect(model, keep) as guard:
        model.load_state_dict(trained.state_dict())
        assert not right(model, keep.x, keep.y).all()
    assert guard.result.history
    assert right(model, keep.x, keep.y).all()


def test_mending_the_tightest_pins_first_leaves_none_of_the_others_broken(monkeypatch):
    monkeypatch.setattr("pintune._protect.guarded.COSTLY_SWEEP", 0)
    model, keep, new = scene()
    before = state(model)
    with pt.protect(model, keep, rehearse=0) as guard:
        fit(model, torch.optim.Adam(model.parameters(), 0.02), *new, 60)
        assert (~right(model, keep.x, keep.y)).sum() > len(keep) / 8
    assert right(model, keep.x, keep.y).all()
    guard.result.patch.revert(model)
    assert same(state(model), before)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ZeroDivisionError])
def test_an_exception_rolls_back_and_keeps_the_trained_weights(kind):
    model, keep, new = scene(nn.BatchNorm1d(32))
    before, reached = state(model.eval()), {}
    guard = pt.protect(model, keep)

    def train():
        with guard:
            fit(model.train(), torch.optim.Adam(model.parameters(), 0.01), *new, 5, guard)
            reached.update(state(model))
            raise kind

    with pytest.raises(kind):
        train()
    assert same(state(model), before)
    assert not model.training
    assert (guard.result.status, guard.result.ok) == ("interrupted", False)
    assert same(guard.result.candidate, reached)


def test_more_pins_than_fit_in_memory_are_refused_before_any_training():
    model, keep, _ = scene()
    many = pt.Labels(keep.x.repeat(150, 1), keep.y.repeat(150))
    with pytest.raises(ValueError, match="9,000 pins are more"):
        pt.protect(model, many, memory=2**20).__enter__()
    with pt.protect(model, many, memory=2**21) as guard:
        pass
    assert guard.result.kept == 9000


def test_ctrl_c_during_the_last_check_rolls_back_too():
    model, keep, new = scene()
    before, armed = state(model), []

    def forward(model, x):
        if armed:
            raise KeyboardInterrupt
        return model(x)

    guard = pt.protect(model, keep, forward=forward)

    def train():
        with guard:
            fit(model, torch.optim.Adam(model.parameters(), 0.01), *new, 5, guard)
            armed.append(state(model))

    with pytest.raises(KeyboardInterrupt):
        train()
    assert same(state(model), before)
    assert same(guard.result.candidate, armed[0])


@pytest.mark.parametrize("calls_step", [True, False])
def test_divergence_is_an_error_and_the_model_is_as_it_was(calls_step):
    model, keep, new = scene()
    before = state(model)
    optimizer = torch.optim.SGD(model.parameters(), 1e30)
    with pytest.raises(pt.TuningError, match="diverged") as error, pt.protect(model, keep) as guard:
        fit(model, optimizer, *new, 5, guard if calls_step else None)
    assert error.value.result is guard.result
    assert same(state(model), before)
    assert guard.result.candidate.keys() == before.keys()


def test_after_a_nan_batch_the_candidate_is_the_step_before():
    model, keep, (x, y) = scene()
    before, optimizer = state(model), torch.optim.Adam(model.parameters(), 0.01)
    with pt.protect(model, keep, check=False) as guard:
        fit(model, optimizer, x, y, 5, guard)
        reached = state(model)
        fit(model, optimizer, x * torch.nan, y, 5, guard)
    assert guard.result.status == "stalled"
    assert same(state(model), before)
    assert same(guard.result.candidate, reached)


def test_pins_beyond_repair_are_named_by_their_own_rows():
    model = nn.Linear(1, 2)
    model.load_state_dict({"weight": torch.tensor([[-1.0], [1.0]]), "bias": torch.zeros(2)})
    before, keep = state(model), pt.Labels([[3.0], [-1.0], [1.0]], [0, 0, 1])
    guard = pt.protect(model, keep, params="bias")
    with pytest.raises(pt.TuningError, match="no repair"), guard:
        model.weight.data.neg_()
    assert sorted(guard.result.conflicts) == [(0, 1), (0, 2)]
    assert same(state(model), before)
    assert torch.equal(guard.result.candidate["weight"], -before["weight"])


def test_a_head_replaced_inside_the_block_is_refused_and_put_back():
    model, keep, _ = scene()
    before, head = state(model), model[2]
    with pytest.raises(ValueError, match=r"2\.weight"), pt.protect(model, keep) as guard:
        model[2] = nn.Linear(32, 7)
    assert model[2] is head
    assert same(state(model), before)
    assert guard.result.candidate["2.bias"].shape == (7,)


def test_bad_arguments_are_refused_before_training():
    model, keep, _ = scene()
    with pytest.raises(ValueError, match="set of pins"):
        pt.protect(model, keep.x)
    with pytest.raises(ValueError, match="rehearse"):
        pt.protect(model, keep, rehearse=0.5)
    with pytest.raises(ValueError, match="inside"):
        pt.protect(model, keep).step()
    twice = pt.Labels(keep.x[[0, 1, 0]], [0, 1, 2])
    with pytest.raises(pt.ConflictError, match="row 0 and keep row 2"):
        pt.protect(model, twice).__enter__()


@pytest.mark.parametrize("outputs", [False, True])
def test_resuming_equals_never_having_stopped(tmp_path, outputs):
    model, keep, new = scene(nn.BatchNorm1d(32))
    keep = pt.Outputs.record(model, keep.x[:5], 0.01) if outputs else keep
    before, optimizer = state(model), torch.optim.Adam(model.parameters(), 0.01)
    with pt.protect(model, keep, rehearse=16) as guard:
        fit(model, optimizer, *new, 7, guard)
        guard.save(tmp_path / "guard")
        twin, twin_optimizer = copy.deepcopy((model, optimizer))
        fit(model, optimizer, *new, 9, guard, start=7)
    with pt.protect(twin, keep, rehearse=16, resume=tmp_path / "guard") as resumed:
        fit(twin, twin_optimizer, *new, 9, resumed, start=7)
    assert same(state(twin), state(model))
    resumed.result.patch.revert(twin)
    assert same(state(twin), before)


def test_a_saved_guard_refuses_other_pins_and_other_models(tmp_path):
    model, keep, new = scene()
    with pt.protect(model, keep) as guard:
        fit(model, torch.optim.Adam(model[2].parameters(), 0.01), *new, 2, guard)
        guard.save(tmp_path / "guard")
    with pytest.raises(ValueError, match="other pins"):
        pt.protect(model, keep[1:], resume=tmp_path / "guard").__enter__()
    with pytest.raises(ValueError, match="another model"):
        pt.protect(scene()[0], keep, resume=tmp_path / "guard").__enter__()


def test_resuming_needs_the_weights_of_the_save(tmp_path):
    model, keep, (x, y) = scene()
    with pt.protect(model, keep) as guard:
        fit(model, torch.optim.SGD(model.parameters(), 0.1), x, y, 3, guard)
        guard.save(tmp_path / "guard")
    guard.result.patch.revert(model)
    with pytest.raises(ValueError, match="not those at the save"):
        pt.protect(model, keep, resume=tmp_path / "guard").__enter__()


def test_a_guard_with_nothing_to_guard_says_so():
    model, keep, _ = scene()
    wrong = pt.Labels(keep.x, keep.y + 1)
    with pytest.raises(ValueError, match="none of the pins"), pt.protect(model, wrong):
        pass
    with pt.protect(model, keep) as guard:
        pass
    assert "no weight of this model changed" in guard.result.message
