"""The classifier's bounds and rules against the paper's linear programs."""

import json

import numpy as np
import pytest
from sklearn.datasets import load_wine, make_circles
from sklearn.linear_model import LogisticRegression
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

from mcqr_dist import InputError, MCQRWarning, MinimaxRiskClassifier
from tests.test_minimax_oracles import block, draw_classes, full_lp, largest_bayes_error, problem, rule_bounds


def exactly(value):
    return pytest.approx(value, abs=1e-7, rel=0)


@pytest.mark.parametrize("width", [0.25, 0])
@pytest.mark.parametrize("classes", [2, 3, 5])
@pytest.mark.parametrize("features", ["thresholds", "linear", "gaussian"])
def test_bounds_match_the_full_and_the_primal_lps(features, classes, width):
    x, y = draw_classes(250, classes=classes, seed=classes)
    fit = MinimaxRiskClassifier(features=features, max_features=80, width=width).fit(x, y)
    f, rows, a, b = problem(fit, x, y, width)
    assert fit.converged_
    assert fit.upper_bound_ == exactly(full_lp(f, a, b))
    assert fit.upper_bound_ == exactly(largest_bayes_error(f, a, b))
    assert (fit.lower_bound_, fit.upper_bound_) == exactly(rule_bounds(f, a, b, fit.predict_proba(x[rows])))
    argmax = np.eye(classes)[fit.predict(x[rows])]
    assert (fit.argmax_lower_bound_, fit.argmax_upper_bound_) == exactly(rule_bounds(f, a, b, argmax))


def test_default_features_on_real_data_match_the_full_lp():
    x, y = load_wine(return_X_y=True)
    fit = MinimaxRiskClassifier().fit(x, y)
    f, _, a, b = problem(fit, x, y)
    assert 300 < len(a) <= 400
    assert fit.upper_bound_ == exactly(full_lp(f, a, b))


def test_many_classes_need_no_list_of_their_subsets():
    x, y = draw_classes(300, p=2, classes=30)
    fit = MinimaxRiskClassifier(max_features=150).fit(x, y)
    f, _, a, b = problem(fit, x, y)
    assert fit.upper_bound_ == exactly(largest_bayes_error(f, a, b))


def test_probabilities_follow_the_papers_formula_on_new_rows():
    x, y = draw_classes(200, classes=3)
    fit, new = MinimaxRiskClassifier(features="linear").fit(x, y), 3 * draw_classes(500, seed=1)[0]
    point = json.loads(fit.to_json())["point"]
    terms = np.maximum(block(fit, new) @ np.transpose(point["mu"]) + point["nu"] + 1, 0)
    expected = [row / row.sum() if row.any() else np.full(3, 1 / 3) for row in terms]
    np.testing.assert_allclose(fit.predict_proba(new), expected, atol=1e-7)


def test_the_randomised_rule_draws_from_the_probabilities():
    x, y = draw_classes(200, classes=3)
    fit = MinimaxRiskClassifier(features="linear").fit(x, np.array(["a", "b", "c"])[y])
    same = np.tile(x[fit.predict_proba(x).min(axis=1).argmax()], (40_000, 1))
    drawn = fit.predict_randomized(same, seed=1)
    np.testing.assert_allclose([np.mean(drawn == c) for c in "abc"], fit.predict_proba(same[:1])[0], atol=0.01)
    assert (drawn == fit.predict_randomized(same, seed=1)).all()
    assert (drawn != fit.predict_randomized(same, seed=2)).any()


def test_a_users_rule_gets_the_primal_bounds_even_if_it_varies_within_a_pattern():
    x, y = draw_classes(200, classes=3)
    fit, other = MinimaxRiskClassifier(max_features=30).fit(x, y), LogisticRegression().fit(x, y)
    f, (_, _, a, b) = block(fit, x), problem(fit, x, y)
    assert fit.error_bounds(x, other.predict_proba) == exactly(rule_bounds(f, a, b, other.predict_proba(x)))
    assert fit.error_bounds(x, other.predict(x)) == exactly(rule_bounds(f, a, b, np.eye(3)[other.predict(x)]))
    for rows, rule, message in [
        (x[:3], y[:3], "Give the training rows"),
        (x, y + 1, "none of the classes"),
        (x, y[:5], "has shape"),
        (x, np.ones((200, 3)), "add up to 1"),
    ]:
        with pytest.raises(InputError, match=message):
            fit.error_bounds(rows, rule)


@pytest.mark.parametrize("features", ["thresholds", "linear"])
def test_hoeffdings_width_is_that_of_theorem_3(features):
    x, y = draw_classes(400)
    fit = MinimaxRiskClassifier(features=features, max_features=40, confidence=0.9).fit(x, y)
    f = block(fit, x)
    spans = np.maximum(f.max(axis=0), 0) - np.minimum(f.min(axis=0), 0)
    width = np.tile(spans, 2) * np.sqrt((np.log(2 * len(spans)) + np.log(2 / 0.1)) / 2)
    f, _, a, b = problem(fit, x, y, width)
    np.testing.assert_allclose(np.ravel(json.loads(fit.to_json())["intervals"]["high"]), b)
    assert fit.upper_bound_ == exactly(full_lp(f, a, b))
    assert "confidence 0.9" in fit.summary()


def test_gaussian_features_find_a_curved_boundary_and_their_bounds_hold_on_new_rows():
    (x, y), (new, truth) = (make_circles(n, noise=0.2, factor=0.4, random_state=n) for n in (600, 20_000))
    fit = MinimaxRiskClassifier(features="gaussian").fit(x, y)
    best = np.mean((np.hypot(*new.T) < 0.72) == truth)
    assert fit.score(new, truth) > best - 0.02
    assert fit.lower_bound_ <= 1 - fit.predict_proba(new)[range(len(new)), truth].mean() <= fit.upper_bound_
    turned = MinimaxRiskClassifier(features="gaussian").fit(x[::-1], y[::-1])
    assert turned.upper_bound_ == exactly(fit.upper_bound_)
    assert np.isfinite(fit.predict_proba([[1e300, -1e300]])).all()


def test_at_a_stated_confidence_the_intervals_hold_the_gaussian_features_expectations():
    x, y = draw_classes(102_000)
    fit = MinimaxRiskClassifier(features="gaussian", max_features=20, confidence=0.9).fit(x[:2000], y[:2000])
    saved, f = json.loads(fit.to_json()), block(fit, x[2000:])
    means = np.array([f[y[2000:] == label].sum(axis=0) for label in (0, 1)]) / len(f)
    assert (saved["intervals"]["low"] < means).all() and (means < saved["intervals"]["high"]).all()
    assert len(saved["features"]["landmarks"]) == 45


def test_bounds_still_hold_when_the_passes_run_out():
    x, y = draw_classes(500, classes=3)
    with pytest.warns(MCQRWarning, match="stopped early"):
        fit = MinimaxRiskClassifier(max_passes=3, max_features=60).fit(x, y)
    f, rows, a, b = problem(fit, x, y)
    lower, upper = rule_bounds(f, a, b, fit.predict_proba(x[rows]))
    assert not fit.converged_
    assert fit.lower_bound_ <= lower + 1e-7
    assert upper <= fit.upper_bound_ + 1e-7


@pytest.mark.parametrize("features", ["thresholds", "linear", "gaussian"])
def test_units_change_nothing(features):
    x, y = draw_classes(300)
    x = (x * 100).round()
    plain, moved = (
        MinimaxRiskClassifier(features=features, max_features=60).fit(values, y)
        for values in (x, x * [1, 1e-200, 1e200] + [1.7e12, 0, 0])
    )
    assert moved.upper_bound_ == pytest.approx(plain.upper_bound_, abs=1e-6)


@pytest.mark.parametrize("features", ["thresholds", "linear", "gaussian"])
def test_constant_covariates_give_the_commonest_class(features):
    fit = MinimaxRiskClassifier(features=features, width=0).fit(np.ones((10, 2)), [0] * 3 + [1] * 7)
    assert (fit.lower_bound_, fit.upper_bound_) == exactly((0.3, 0.3))
    assert fit.predict([[1, 1]]) == [1]


def test_the_few_useful_covariates_among_many_get_the_thresholds():
    x = np.random.default_rng(0).normal(size=(300, 60))
    fit = MinimaxRiskClassifier(max_features=10).fit(x, x[:, 50] > 0)
    assert block(fit, x).shape[1] == 5
    assert fit.score(x, x[:, 50] > 0) == 1


@pytest.mark.parametrize("features", ["thresholds", "linear", "gaussian"])
def test_scikit_learns_checks_pass(features):
    results = check_estimator(MinimaxRiskClassifier(features=features), on_skip=None)
    check_dataframe_column_names_consistency("MinimaxRiskClassifier", MinimaxRiskClassifier(features=features))
    assert sum(result["status"] == "passed" for result in results) > 40
