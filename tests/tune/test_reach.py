"""The objective on a trained model: a fix carries over, and harms little."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
from scipy import stats

import pintune as pt
from pintune._cli.demo import digits
from pintune._solver.harm import LeastHarm
from pintune._solver.outcome import Stuck
from pintune._tune.holdout import Estimate, Holdout
from tests.protect.kit import fit, right
from tests.zoo import bits, mlp


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    (x, y), model = digits._digits(), mlp(64, 96, 96, 10)
    fit(model, torch.optim.Adam(model.parameters(), 3e-3), x[:1000], y[:1000], 600)
    model.zero_grad()
    shifted = digits._shifted(x)
    return SimpleNamespace(
        model=model,
        learn=pt.Labels(shifted, y)[:1000][~right(model, shifted[:1000], y[:1000])][:30],
        keep=pt.Labels(x, y)[:1000],
        held=pt.Labels(x, y)[1000:],
        similar=(shifted[1000:], y[1000:]),
    )


def tuned(trained, **options):
    model = copy.deepcopy(trained.model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = pt.tune(model, trained.learn, trained.keep, holdout=trained.held, **options)
    return model, result


def test_the_dial_goes_from_least_change_to_learning_the_pattern_without_a_cliff(trained):
    runs = [tuned(trained, reach=reach) for reach in (0, 0.1, 0.5, 1)]
    carried = [right(model, *trained.similar).double().mean() for model, _ in runs]
    sureness = [result.confidence["learn"].after.median() for _, result in runs]
    assert carried[0] + 0.05 < carried[2] < carried[3] + 0.01
    assert sureness == sorted(sureness)
    assert sureness[2] > 0.9
    assert all(result.holdout.after > result.holdout.before - 0.015 for _, result in runs)


@pytest.mark.parametrize("headroom", [3, 10, 1000])
def test_no_headroom_wrecks_the_model(trained, headroom):
    held = tuned(trained, headroom=headroom)[1].holdout
    assert held.after > held.before - 0.015


def test_the_default_leaves_held_out_rows_surer_than_the_least_change_does(trained):
    assert len(tuned(trained)[1].holdout.unsure) < len(tuned(trained, reach=0)[1].holdout.unsure)


def test_fixes_carry_over_to_variations_like_those_that_were_seen(trained):
    def noisy(x):
        return x + 0.3 * torch.randn_like(x)

    state = torch.get_rng_state()
    (plain, _), (model, result) = tuned(trained), tuned(trained, vary=noisy)
    assert torch.equal(torch.get_rng_state(), state)
    x, y = noisy(trained.learn.x.repeat(30, 1)), trained.learn.y.repeat(30)
    real = right(model, x, y).double().mean()
    assert real > right(plain, x, y).double().mean()
    assert result.variations.size == 4 * 30 // 2
    assert result.variations.interval[0] - 0.02 < real < result.variations.interval[1] + 0.02
    assert sum(map(len, result.pins)) == 30 + result.kept


@pytest.mark.parametrize("distance", [0, 1e-3])
def test_a_variation_that_clashes_with_a_pin_yields(task, distance):
    rivals = torch.stack([task.x[task.y != y][i] for i, y in enumerate(task.y_new)])
    result = pt.tune(task.model, task.learn, task.keep, vary=lambda x: [rivals + distance])
    assert torch.equal(task.model(task.x).argmax(1), task.y)
    assert torch.equal(task.model(task.x_new).argmax(1), task.y_new)
    assert result.variations is None  # It gives the same each time, so nothing is unseen.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reach": 1.5}, "from 0 to 1"),
        ({"vary": 3}, "must be a function"),
        ({"vary": lambda x: x[:2]}, "2 rows for 5"),
        ({"vary": lambda x: x / 0}, "vary: x has NaN"),
        ({"max_flips": 3}, "pass holdout="),
        ({"max_flips": 0.5}, "such as 1%"),
        ({"max_flips": "101%"}, "such as 1%"),
        ({"max_drop": -1}, "in points"),
    ],
)
def test_bad_options_name_the_cause_and_change_nothing(task, options, message):
    before = bits(task.model)
    with pytest.raises(ValueError, match=message):
        pt.tune(task.model, task.learn, task.keep, **options)
    assert bits(task.model) == before


def test_where_the_objective_leads_astray_the_least_change_is_tried(task, monkeypatch):
    def dead_end(self, solver):
        for parameter in solver.parameters:
            parameter.data.zero_()
        raise Stuck(pt.Reason.NO_PROGRESS, torch.arange(1), "steps stopped helping.")

    monkeypatch.setattr(LeastHarm, "minimise", dead_end)
    result = pt.tune(task.model, task.learn, task.keep)
    assert "only the least change" in result.message
    assert torch.equal(task.model(task.x_new).argmax(1), task.y_new)


@pytest.fixture
def harmful(task):
    """A held-out set that can only get worse, and how many of it do."""
    held = pt.Labels.record(task.model, torch.randn(1000, 8))
    twin = copy.deepcopy(task.model)
    estimate = pt.tune(twin, task.learn, task.keep).estimate
    return held, int((twin(held.x).argmax(1) != held.y).sum()), estimate


@pytest.mark.filterwarnings("ignore:the pins hold")
@pytest.mark.parametrize(
    "budget",
    [
        lambda n: {"max_flips": n},
        lambda n: {"max_flips": f"{n / 10}%"},
        lambda n: {"max_drop": n / 10},
    ],
    ids=["count", "share", "points"],
)
def test_a_budget_is_an_exact_gate(task, harmful, budget):
    (held, flips, _), before = harmful, bits(task.model)
    with pytest.raises(pt.TuningError, match="the budget is") as caught:
        pt.tune(task.model, task.learn, task.keep, holdout=held, **budget(flips - 1))
    assert caught.value.result.status == caught.value.result.reason == "over_budget"
    assert caught.value.result.holdout.negative_flips == flips
    assert bits(task.model) == before
    assert pt.tune(task.model, task.learn, task.keep, holdout=held, **budget(flips)).ok


def test_a_significant_drop_is_refused_or_with_a_budget_the_first_line(task, harmful):
    before = bits(task.model)
    with pytest.raises(pt.TuningError, match="pass max_drop="):
        pt.tune(task.model, task.learn, task.keep, holdout=harmful[0])
    assert bits(task.model) == before
    with pytest.warns(UserWarning, match="got worse on the held-out set"):
        result = pt.tune(task.model, task.learn, task.keep, holdout=harmful[0], max_drop=100)
    assert result.summary().startswith("WARNING: the pins hold, but")


@pytest.mark.filterwarnings("error")
def test_a_warning_that_is_taken_for_an_error_changes_nothing(task, harmful):
    before = bits(task.model)
    with pytest.raises(UserWarning):
        pt.tune(task.model, task.learn, task.keep, holdout=harmful[0], max_drop=100)
    assert bits(task.model) == before


def test_the_estimate_covers_the_real_share_of_flips(harmful):
    _, flips, estimate = harmful
    assert estimate.interval[0] < flips / 1000 < estimate.interval[1]


@pytest.mark.parametrize(
    ("worse", "better"), [(0, 0), (4, 0), (5, 0), (15, 6), (30, 20), (900, 830)]
)
def test_intervals_and_the_sign_test_are_scipys(worse, better):
    held = Holdout(2000, 0, 0, [None] * worse, [None] * better)
    wilson = stats.binomtest(worse, 2000).proportion_ci(method="wilson")
    assert held.flip_interval == Estimate(2000, worse).interval == pytest.approx(wilson, abs=1e-5)
    assert held.dropped == (stats.binom.cdf(better, worse + better, 0.5) < 0.05)
    changes = [-1] * worse + [1] * better + [0] * (2000 - worse - better)
    middle, spread = (better - worse) / 2000, 1.96 * stats.sem(changes)
    assert held.change_interval == pytest.approx((middle - spread, middle + spread), abs=0.0015)
