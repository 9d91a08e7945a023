"""What every kind of pin must do. To cover a new kind, add it to ``kinds.KINDS``."""

import pytest
import torch

import pintune as pt
from pintune._pins.base import KINDS as REGISTERED
from pintune._protect.training import TrainingConfig, train
from pintune._tune.options import Options
from tests.pins.kinds import COUNT, KINDS
from tests.tune.test_streaming import Listed
from tests.zoo import bits

NEW, OLD, ALL = range(2), range(2, COUNT), range(COUNT)


@pytest.fixture(params=KINDS)
def case(request):
    case = request.param()
    case.learn, case.keep = case.pins(NEW, case.wrong), case.pins(OLD, case.right)
    return case


def tuned(case):
    return all(case.holding(NEW, case.wrong) + case.holding(OLD, case.right))


def test_every_kind_of_the_package_is_covered():
    covered = {type((case := kind()).pins(NEW, case.right)._for(case.model)) for kind in KINDS}
    assert {k for k in REGISTERED.values() if k.__module__.startswith("pintune")} <= covered


def test_verify_agrees_with_each_pin_run_alone(case):
    mixed = [(case.right, case.wrong)[i % 3 == 0][i] for i in ALL]
    report = pt.verify(case.model, case.pins(ALL, mixed))
    assert (report.slack[0] > 0).tolist() == case.holding(ALL, mixed) == [i % 3 > 0 for i in ALL]


@pytest.mark.parametrize("metric", ["whitened", "euclidean"])
def test_tune_makes_each_pin_hold_alone(case, metric, any_perplexity):
    result = pt.tune(case.model, case.learn, case.keep, metric=metric)
    assert (result.learned, result.kept) == (len(NEW), len(OLD))
    assert tuned(case)


def test_pins_carry_to_the_next_round_and_patches_take_both_back(case):
    before = bits(case.model)
    first = pt.tune(case.model, case.learn[:1], [case.keep[:5], case.pins(OLD[5:], case.right)])
    second = pt.tune(case.model, case.learn[1:], first.pins)
    assert tuned(case)
    second.patch.revert(case.model)
    first.patch.revert(case.model)
    assert bits(case.model) == before


def test_wrong_kept_pins_are_skipped_and_held_out_flips_are_counted(case):
    keep = [case.keep[:-1], case.pins(OLD[-1:], case.wrong)]
    result = pt.tune(case.model, case.learn, keep, holdout=case.pins(NEW, case.right))
    assert result.skipped == [(1, 0)]
    assert result.holdout.negative == [(0, row) for row in NEW]


def test_protect_keeps_pins_that_the_same_training_breaks(case):
    def drift(step):
        draw = torch.Generator().manual_seed(0)
        ways = [torch.randn(p.shape, generator=draw) for p in case.model.parameters()]
        optimizer = torch.optim.SGD(case.model.parameters(), 0.01)
        for _ in range(10):
            for parameter, way in zip(case.model.parameters(), ways, strict=True):
                parameter.grad = way.clone()
            optimizer.step()
            step()

    with pt.protect(case.model, case.keep) as guard:
        drift(guard.step)
    assert all(case.holding(OLD, case.right))
    guard.result.patch.revert(case.model)
    drift(lambda: None)
    assert not all(case.holding(OLD, case.right))


def test_training_on_the_fixes_makes_them_hold(case):
    result = train(case.model, case.learn, case.keep, Options(), TrainingConfig(40, 0.01))
    assert result.patch.names
    assert tuned(case)


@pytest.mark.parametrize("rows", [slice(3, 9), [5, 0, -1], torch.arange(COUNT) % 2 == 0, 4, []])
def test_a_slice_is_those_pins(case, rows):
    pins = case.pins(ALL, case.right)
    expected = pt.verify(case.model, pins).slack[0][rows].reshape(-1)
    assert type(pins[rows]) is type(pins)
    torch.testing.assert_close(
        pt.verify(case.model, pins[rows]).slack[0], expected, atol=1e-4, rtol=0
    )


def test_saved_pins_load_as_the_same_promise(case, tmp_path):
    case.keep.recorded = True
    sets = [case.learn, case.keep[1:]]
    pt.save_pins(sets, tmp_path / "pins")
    loaded = pt.load_pins(tmp_path / "pins")
    assert list(map(repr, loaded)) == list(map(repr, sets))
    torch.testing.assert_close(*(pt.verify(case.model, s).slack for s in (loaded, sets)))
    pt.tune(case.model, loaded[0], [loaded[1], case.keep[:1]])
    assert tuned(case)


def test_two_answers_for_one_input_are_a_conflict(case):
    before = bits(case.model)
    with pytest.raises(pt.ConflictError, match="learn row 1 and keep row 0") as caught:
        pt.tune(case.model, case.learn, case.pins(range(1, COUNT), case.right))
    assert caught.value.result.reason is pt.Reason.TWO_ANSWERS
    assert caught.value.result.conflicts == [(0, 1), (1, 0)]
    assert bits(case.model) == before


@pytest.mark.parametrize("recorded", [False, True])
def test_a_fix_replaces_a_recorded_pin_or_any_on_request(case, recorded):
    keep = case.pins(ALL, case.right)
    keep.recorded = recorded
    result = pt.tune(case.model, case.learn, keep, replace=not recorded)
    assert result.replaced == [(0, row) for row in NEW]
    assert tuned(case)


def test_the_same_answer_twice_is_no_conflict(case):
    assert pt.tune(case.model, [case.learn, case.learn[:1]], [case.keep, case.keep]).ok


def test_streamed_pins_are_the_same_pins(case):
    if case.stream is None:
        pytest.skip("this kind is not read from a dataset")
    streamed = case.stream(Listed([(case.x[i], case.right[i]) for i in OLD]))
    slacks = (pt.verify(case.model, pins).slack for pins in (streamed, case.keep))
    torch.testing.assert_close(*slacks, atol=1e-4, rtol=0)
    pt.tune(case.model, case.learn, streamed)
    assert tuned(case)


def test_an_interruption_after_a_step_rolls_back(case):
    before, weights = bits(case.model), [p.clone() for p in case.model.parameters()]

    def interrupt(model, args):
        if not all(map(torch.equal, model.parameters(), weights)):
            raise KeyboardInterrupt

    with case.model.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        pt.tune(case.model, case.learn, case.keep)
    assert bits(case.model) == before


def test_a_request_without_a_solution_rolls_back_and_says_why(case):
    case.model.unused = torch.nn.Parameter(torch.zeros(3))
    before = bits(case.model)
    result = pt.tune(case.model, case.learn, case.keep, params="unused", check=False)
    assert (result.status, result.reason) == ("stalled", pt.Reason.ZERO_GRADIENT)
    assert bits(case.model) == before
