import pickle

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_wine, make_friedman1
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import pintune as pt
from pintune.sklearn import PinnedClassifier, PinnedRegressor

QUICK = {"hidden_layer_sizes": (32,), "steps": 100, "learning_rate": 0.03, "random_state": 0}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [PinnedClassifier, PinnedRegressor])
def test_scikit_learns_own_checks_pass(kind):
    results = check_estimator(kind(**QUICK | {"steps": 40}), on_fail=None)
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


def test_classes_arrive_one_at_a_time_in_any_order_and_no_row_is_lost():
    x, y = load_digits(return_X_y=True)
    names = np.array(["zero", "one", "two", "three", "four", "five"] + ["more"] * 4)[y]
    model, good = PinnedClassifier(**QUICK), np.zeros(len(x), bool)
    for name in ["two", "zero", "five", "three"]:
        rows = (names == name) & (np.arange(len(x)) % 2 == 0)
        model = pickle.loads(pickle.dumps(model.partial_fit(x[rows], names[rows])))
        right = model.predict(x) == names
        assert right[good].all()
        good |= right & rows
    assert model.n_pins_ == good.sum()
    assert list(model.classes_) == ["five", "three", "two", "zero"]
    assert right[np.isin(names, model.classes_) & ~good].mean() > 0.9


def test_noise_and_conflicting_duplicates_lose_to_the_pins():
    draw = np.random.default_rng(0)
    x = draw.normal(size=(200, 4))
    y = (x[:, 0] + draw.normal(size=200) > 0).astype(int)
    model = PinnedClassifier(**QUICK).partial_fit(
        x[[*range(100), 0]], [*y[:100], 1 - y[0]], [0, 1, 2]
    )
    good = model.predict(x[:100]) == y[:100]
    model.partial_fit(x, np.r_[1 - y[:100], y[100:]])
    assert (model.predict(x[:100]) == y[:100])[good].all()
    assert model.predict_proba(x).shape == (200, 3)


def test_the_regressor_keeps_rows_within_atol_and_learns_a_new_region():
    x, y = make_friedman1(400, 5, noise=0.3, random_state=0)
    old = x[:, 3] < 0.5
    y[~old] += 20 * (x[~old, 3] - 0.5)
    model = PinnedRegressor(atol=1.0, **QUICK).fit(x[old], y[old])
    good, score = old & (abs(model.predict(x) - y) <= 1), model.score(x[~old], y[~old])
    model.partial_fit(x[~old], y[~old])
    assert good.sum() > 100
    assert abs(model.predict(x) - y)[good].max() <= 1
    assert model.score(x[~old], y[~old]) > max(0.9, score)


def test_max_pins_bounds_what_is_stored():
    x, y = load_digits(return_X_y=True)
    model = PinnedClassifier(max_pins=100, **QUICK).fit(x[y < 5], y[y < 5])
    model.partial_fit(x[y >= 5], y[y >= 5])
    assert model.n_pins_ == 100
    assert len(pickle.dumps(model)) < x.nbytes / 4
    assert model.score(x, y) > 0.85


def test_a_round_that_fails_changes_nothing():
    x, y = load_wine(return_X_y=True)
    model = PinnedClassifier(**QUICK).fit(x[y < 2], y[y < 2])
    before = model.predict_proba(x)
    with pytest.raises(pt.TuningError, match="unchanged"):
        model.set_params(learning_rate=1e300).partial_fit(x[y == 2], y[y == 2])
    with pytest.raises(ValueError, match="max_pins"):
        model.set_params(max_pins=0).partial_fit(x, y)
    assert list(model.classes_) == [0, 1]
    assert np.array_equal(model.predict_proba(x), before)


def test_data_frames_go_through_a_pipeline_and_a_grid_search():
    frame, y = load_wine(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(StandardScaler(), PinnedClassifier(**QUICK))
    grid = {"pinnedclassifier__learning_rate": [1e-7, 0.03]}
    search = GridSearchCV(pipeline.set_output(transform="pandas"), grid, cv=2).fit(frame, y)
    assert search.best_params_ == {"pinnedclassifier__learning_rate": 0.03}
    assert search.best_score_ > 0.9
    assert list(search.best_estimator_[-1].feature_names_in_) == list(frame.columns)
