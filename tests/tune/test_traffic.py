"""``tune`` with a log: the bound, the budget, the guides and the review."""

import copy
import random

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression
from torch import nn

import pintune as pt
from pintune._tune import changes
from pintune._tune.changes import Change, Traffic
from pintune._tune.traffic import teacher
from pintune._tune.traffic.division import Division
from pintune._tune.traffic.log import furthest
from tests.language import tiny


@pytest.fixture
def task():
    """A model that misses one of the truth's terms, its mistakes, and pins."""
    x, model = torch.randn(2000, 6), nn.Sequential(nn.Linear(6, 48), nn.GELU(), nn.Linear(48, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        nn.functional.cross_entropy(model(x), (x[:, 0] > 0).long()).backward()
        optimizer.step()
        optimizer.zero_grad()
    right = said(model, x) == truth(x)
    return model, *(pt.Labels(own, truth(own)) for own in (x[~right][:8], x[right][:60]))


def truth(x):
    return (x[:, 0] + 0.5 * x[:, 1] > 0).long()


def said(model, x):
    return model(x).argmax(1)


def same_bits(a, b):
    return all(map(torch.equal, a.parameters(), b.parameters()))


@pytest.mark.parametrize(("count", "size"), [(0, 1), (0, 299), (7, 750), (4000, 20_000), (9, 10)])
def test_the_bound_is_clopper_and_pearsons(count, size):
    expected = stats.beta.ppf(0.95, count + 1, size - count)
    assert changes.upper_bound(count, size) == pytest.approx(expected, abs=1e-9)
    assert changes.upper_bound(size, size) == 1


@pytest.mark.parametrize("budget", [0.5, 0.01, 0.0003])
def test_the_rows_needed_are_the_fewest_that_can_meet_a_budget(budget):
    rows = changes.rows_needed(budget)
    assert changes.upper_bound(0, rows) <= budget < changes.upper_bound(0, rows - 1)


def test_a_bound_is_never_shown_lower_than_it_is():
    assert [*map(changes.percent, (0.01001, 0.02, 0.0000301))] == ["1.1%", "2.0%", "0.0031%"]


@pytest.mark.parametrize("budget", [0, 1, 5, -0.1, "0%", "101%", "many", True, float("nan")])
def test_a_budget_that_is_no_share_is_refused(task, budget):
    with pytest.raises(ValueError, match="a share above zero"):
        pt.tune(*task, traffic=torch.randn(500, 6), max_changed=budget)


def test_the_changed_rows_are_those_of_the_two_models(task):
    old, log = copy.deepcopy(task[0]), torch.randn(900, 6)
    traffic = pt.tune(*task, traffic=log).traffic
    before, after = said(old, log), said(task[0], log)
    rows = (before != after).nonzero()[:, 0]
    expected = torch.stack([rows, before[rows], after[rows]], 1).tolist()
    assert traffic.to_pandas().to_numpy().tolist() == expected
    assert (traffic.rows, traffic.changed, traffic.unseen) == (900, len(rows), 450)
    assert sum(count for *_, count in traffic.moves) == len(rows) > 0
    fresh = torch.randn(50_000, 6)
    assert (said(old, fresh) != said(task[0], fresh)).double().mean() < traffic.bound < 0.25


def test_a_budget_takes_the_furthest_reach_that_meets_it(task):
    (model, learn, keep), log, found = task, torch.randn(3000, 6), []
    for budget in (0.05, "60%"):
        result = pt.tune(
            tuned := copy.deepcopy(model), learn, keep, traffic=log, max_changed=budget
        )
        assert result.traffic.changed == (said(model, log) != said(tuned, log)).sum()
        assert pt.verify(tuned, result.pins)
        result.patch.revert(tuned)
        assert same_bits(tuned, model)
        found.append(result.traffic)
    assert found[0].reach < found[1].reach == 1
    assert found[0].changed < found[1].changed
    assert found[0].bound == 0.05
    assert pt.tune(*task, traffic=log, max_changed=0.6, reach=0.3).traffic.reach == 0.3


def test_past_the_budget_the_model_is_as_it_was(task):
    old, log = copy.deepcopy(task[0]), torch.randn(4000, 6)
    with pytest.raises(pt.TuningError, match=r"even at a reach of 0.*budget is 0\.1%") as caught:
        pt.tune(*task, traffic=log, max_changed="0.1%")
    result = caught.value.result
    assert (result.status, result.patch, [*map(len, result.pins)]) == ("over_budget", None, [60])
    assert result.traffic.bound > 0.001
    assert not pt.tune(*task, traffic=log, max_changed="0.1%", check=False).ok
    with pytest.raises(ValueError, match="at least 299 rows, and there are 298"):
        pt.tune(*task, traffic=log[:298], max_changed=0.01)
    assert same_bits(task[0], old)


def test_an_interrupt_while_measuring_takes_the_change_back(task, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    old = copy.deepcopy(task[0])
    monkeypatch.setattr("pintune._tune.traffic.log.Log.measure", interrupt)
    with pytest.raises(KeyboardInterrupt):
        pt.tune(*task, traffic=torch.randn(200, 6))
    assert same_bits(task[0], old)


def test_the_bound_stays_valid_under_the_search():
    """Independent counts, with true shares around the budget, are the hardest case."""
    draw, shares, misses = np.random.default_rng(0), (0.02, 0.025, 0.03, 0.042, 0.06), 0
    bounds = [changes.upper_bound(count, 500) for count in range(70)]

    class Nothing:
        runtimes, model, patch, options = (), None, property(lambda s: s), property(lambda s: s)
        apply = revert = lambda *_: None

        def attempt(self, reach):
            self.share = reach
            return self

        def measure(self):
            return Traffic(500, count := draw.binomial(500, self.share), bounds[count], 500)

    for _ in range(4000):
        _, traffic = furthest(log := Nothing(), log.attempt, shares, 0.04)
        misses += not traffic.excess(0.04) and traffic.reach > traffic.bound
    assert misses / 4000 <= 0.05


def test_a_guide_has_no_copy_among_the_unseen_rows_and_repeats_keep_their_weight():
    keys = [*range(1, 701), *range(1, 101), *[0] * 400]
    random.Random(0).shuffle(keys)
    division = Division.of(keys, None, guides=1000)
    unseen = [keys[row] for row in division.unseen]
    assert division.guides
    assert not {keys[row] for row in division.guides} & {*unseen}
    assert unseen.count(0) / len(unseen) == pytest.approx(1 / 3, abs=0.05)


def test_rows_that_were_picked_for_changing_cannot_make_the_bound_look_good():
    reviewed = Division.of(range(1000), None, taught={*range(100)}, pinned={500})
    traffic = reviewed.counted([Change(200, 0, 1)])
    assert (traffic.rows, traffic.changed) == (899, 1)
    assert traffic.bound == pytest.approx(stats.beta.ppf(0.95, 102, 898))
    assert Division.of(range(1000), None, seen={*range(400)}).counted([]).unseen == 600


def test_guides_leave_the_budget_the_rows_that_it_needs():
    assert len(Division.of(range(400), 0.01, guides=1000).unseen) == 299


def test_at_a_reach_of_zero_a_log_keeps_most_answers_from_changing(task):
    (model, learn, keep), fresh, counts = task, torch.randn(20_000, 6), []
    for log in (None, torch.randn(2000, 6)):
        pt.tune(tuned := copy.deepcopy(model), learn, keep, confidence=0.9, reach=0, traffic=log)
        counts.append(int((said(tuned, fresh) != said(model, fresh)).sum()))
    assert counts[1] < counts[0] / 2


def test_by_default_a_log_does_not_freeze_its_mistakes(task):
    (model, learn, keep), fresh = task, torch.randn(20_000, 6)
    wrong = said(model, fresh) != truth(fresh)
    pt.tune(model, learn, keep, traffic=torch.randn(2000, 6))
    assert (said(model, fresh) != truth(fresh)).sum() < 0.7 * wrong.sum()


def test_the_teacher_is_logistic_regression(monkeypatch):
    for name, value in {"WIDTHS": (5,), "SHARED": 0, "MOST_WRONG": 1, "SETTLED": 1e-12}.items():
        monkeypatch.setattr(teacher, name, value)
    x = torch.randn(140, 4).double()
    x = x - x[100:].mean(0)
    x, y = x / x.square().sum(1).mean().sqrt(), (x[:100, 0] + torch.randn(100) > 0).long()
    found = teacher.second_opinion(x, torch.zeros(140, 2), y)
    peer = LogisticRegression(C=5, fit_intercept=False, tol=1e-10).fit(x[:100].numpy(), y.numpy())
    assert found.diff()[:, 0].numpy() == pytest.approx(peer.decision_function(x[100:]), abs=1e-4)


def test_reviewed_rows_hold_without_a_promise_of_confidence(task):
    (model, learn, keep), log = task, torch.randn(600, 6)
    first = pt.tune(copy.deepcopy(model), learn, keep, traffic=log)
    x = log[first.traffic.to_pandas()["row"].tolist()]
    result = pt.tune(
        model, learn, keep, reviewed=pt.Labels(x, truth(x)), confidence=0.99, traffic=log
    )
    assert torch.equal(said(model, x), truth(x))
    assert result.pins[0].confidence.min() == 0.99
    assert result.pins[1].confidence.min() == 0
    assert result.traffic.rows == 600 - len(x)


def test_a_baseline_is_compared_too_and_left_alone(task):
    (model, learn, keep), log = task, torch.randn(600, 6)
    first, copied = copy.deepcopy(model), copy.deepcopy(model)
    pins = pt.tune(model, learn[:4], keep).pins
    traffic = pt.tune(model, learn[4:], pins, traffic=log, baseline=first).traffic
    assert traffic.since_first.changed == (said(first, log) != said(model, log)).sum()
    assert same_bits(first, copied)


def test_a_served_runtime_is_compared_with_the_old_model_in_that_runtime(task):
    def skewed(model):
        return lambda x: model(x) + torch.tensor([0, 0.7])

    old, log = copy.deepcopy(task[0]), torch.randn(800, 6)
    result = pt.tune(*task, traffic=log, serve=skewed, max_changed=0.12)
    (served,) = result.traffic.served.values()
    assert served.changed == (said(skewed(old), log) != said(skewed(task[0]), log)).sum()
    assert served.bound <= 0.12
    (runtime,) = result.served.values()
    assert torch.equal(runtime(log), skewed(task[0])(log))


def test_only_a_sample_of_a_long_log_is_read(task):
    class Long(torch.utils.data.Dataset):
        reads = 0

        def __len__(self):
            return 10_000_000

        def __getitem__(self, row):
            Long.reads += 1
            return torch.randn(6, generator=torch.Generator().manual_seed(int(row)))

    assert pt.tune(*task, traffic=Long()).traffic.rows == 3000
    assert Long.reads < 3100


@pytest.mark.parametrize("recorded", [False, True])
def test_an_output_changes_when_it_leaves_the_tolerance(recorded):
    model, x = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(201, 3)
    before = model(x).detach()
    log = pt.Outputs.record(model, x[1:], 0.2) if recorded else x[1:]
    traffic = pt.tune(model, pt.Outputs(x[:1], before[:1] + 1, atol=0.2), traffic=log).traffic
    assert 0 < traffic.changed == ((model(x) - before)[1:].abs() > 0.2).sum() < 200


def test_a_language_models_answers_are_compared_as_greedy_text(any_perplexity):
    model, tokenizer, prompts = tiny.model("gpt2"), tiny.tokenizer("gpt2"), tiny.PROMPTS[1:]
    before = [tiny.says(model, tokenizer, prompt, 8) for prompt in prompts]
    learn = pt.Completions(tokenizer, tiny.PROMPTS[:1], [" capital"])
    traffic = pt.tune(model, learn, traffic=prompts).traffic
    after = [tiny.says(model, tokenizer, prompt, 8) for prompt in prompts]
    expected = [(i, a, b) for i, (a, b) in enumerate(zip(before, after, strict=True)) if a != b]
    assert [(own.row, own.before, own.after) for own in traffic.changes] == expected != []


def test_without_a_log_the_summary_says_so_at_once(task):
    assert "unmeasured" in pt.tune(*task).summary().splitlines()[1]
    with pytest.raises(ValueError, match="pass traffic="):
        pt.tune(*task, max_changed=0.1)


def test_a_reach_of_zero_leaves_what_earlier_rounds_carried_over(task):
    (model, learn, keep), log = task, torch.randn(2000, 6)
    first = copy.deepcopy(model)
    earlier = pt.tune(model, learn, keep, reach=1, traffic=log)
    x = log[said(model, log) != truth(log)][:1]
    later = pt.tune(
        model, pt.Labels(x, truth(x)), earlier.pins, reach=0, traffic=log, baseline=first
    )
    assert later.traffic.changed < earlier.traffic.changed / 4
