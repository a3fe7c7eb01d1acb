import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mcqr_dist
from mcqr_dist import InputError
from tests.support import apart, draw, make_table, run

TABLE = make_table(600)


@pytest.fixture(scope="module")
def fit():
    return mcqr_dist.fit(TABLE, "y1 + y2 ~ x + log(size) + C(g)")


def test_gaussian_errors_are_just_above_those_of_least_squares():
    x, y, _ = draw(30_000, noise="gaussian")
    fit = mcqr_dist.fit((x + 2, y))
    linear = np.sqrt(np.diag(np.linalg.inv(np.cov(x.T))) / len(x))
    assert (np.abs(fit.std_error / linear - 1.015) < 0.05).all()
    # The spatial median of two Gaussian responses has efficiency π/4.
    intercept = np.sqrt((4 / np.pi + 1.03 * 4 * np.linalg.inv(np.cov(x.T)).sum()) / len(x))
    np.testing.assert_allclose(fit.intercept_std_error, intercept, rtol=0.05)


def test_intervals_cover_under_heteroskedastic_heavy_tailed_noise():
    rng, hits = np.random.default_rng(0), []
    for _ in range(120):
        x = rng.normal(size=(400, 3))
        fit = mcqr_dist.fit((x, np.exp(x[:, :1] / 2) * rng.standard_t(3, (400, 2))), tol=0.1)
        hits.append(np.abs(fit.estimates) < fit.all_std_errors * 1.966)
    assert 0.93 <= np.mean(hits) <= 0.98


@pytest.mark.parametrize("n", [200, 9000])
def test_nine_grouped_copies_have_the_errors_of_the_original_rows(n):
    x, y, _ = draw(n)
    original = mcqr_dist.fit((x, y))
    copies = mcqr_dist.fit((np.tile(x, (9, 1)), np.tile(y, (9, 1))), groups=np.tile(np.arange(n), 9))
    assert apart(original, copies.coef) < 0.1
    assert copies.errors["n_groups"] == n
    np.testing.assert_allclose(copies.all_std_errors, original.all_std_errors, rtol=0.02)


def test_dependent_rows_are_noticed_and_their_options_widen_the_errors():
    rng = np.random.default_rng(0)
    group = np.arange(80_000) // 20
    x = rng.normal(size=(4000, 2))[group]
    y = rng.normal(size=(4000, 2))[group] + rng.normal(size=(80_000, 2))
    with pytest.warns(mcqr_dist.MCQRWarning, match="--groups or --serial"):
        plain = mcqr_dist.fit((x, y))
    order = rng.permutation(80_000)  # each group now spans every partition
    grouped, serial = mcqr_dist.fit((x[order], y[order]), groups=group[order]), mcqr_dist.fit((x, y), serial=150)
    assert grouped.notes == serial.notes == mcqr_dist.fit((x[order], y[order])).notes == []
    np.testing.assert_allclose(grouped.std_error / plain.std_error, np.sqrt(1 + 19 / 2), rtol=0.06)
    np.testing.assert_allclose(serial.std_error / grouped.std_error, 1, rtol=0.12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": np.zeros(600)}, "one group"),
        ({"serial": 400}, "half"),
        ({"groups": "g", "serial": 3}, "one of them"),
    ],
)
def test_dependence_that_leaves_nothing_to_estimate_from_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        mcqr_dist.fit(draw(600)[:2], **options)


def test_a_test_of_many_slopes_on_few_rows_rarely_rejects_the_truth():
    rng, everything = np.random.default_rng(0), "x1, x2, x3, x4, x5"
    fits = (mcqr_dist.fit((rng.normal(size=(200, 5)), rng.normal(size=(200, 4)))) for _ in range(300))
    assert 0.02 < np.mean([fit.test(everything).p_value < 0.05 for fit in fits]) < 0.08


def test_a_single_restriction_is_the_t_test(fit):
    assert fit.test("y2[log(size)]").p_value == pytest.approx(fit.to_frame()["p_value"][7])
    assert fit.test(f"y1[x] = {fit.ci_upper[0, 0]:.12e}").p_value == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("hypothesis", "rows", "values"),
    [
        ("C(g)", [{3: 1}, {4: 1}, {8: 1}, {9: 1}], [0] * 4),
        ("y2[g]", [{8: 1}, {9: 1}], [0, 0]),
        ("y1[x] = -y2[x]", [{1: 1, 6: 1}], [0]),
        ("2 * y1[C(g)[T.north]] = y1[C(g)[T.west]]; y2[intercept] = 0.1", [{3: 2, 4: -1}, {5: 1}], [0, 0.1]),
        ("y1[x] = y1[log(size)] = 1, y1[x] / 2 = 0.5", [{1: 1}, {2: 1}], [1, 1]),
    ],
)
def test_hypotheses_give_the_wald_statistic(fit, hypothesis, rows, values):
    matrix = pd.DataFrame(rows, columns=range(10)).fillna(0).to_numpy(float)
    gap, q = matrix @ fit.estimates.ravel() - values, len(rows)
    wald = gap @ np.linalg.solve(matrix @ fit.covariance @ matrix.T, gap)
    result = fit.test(hypothesis)
    degrees = result.df_denominator + q - 1  # Hotelling's
    assert fit.all_degrees_of_freedom.min() - 1e-9 <= degrees <= 600 - 5
    statistic = wald * (degrees - q + 1) / (degrees * q) / (1 + 5 * (q - 1) * fit.errors["curvature_noise"])
    assert (result.df, result.statistic) == (q, pytest.approx(statistic))
    assert result.p_value == pytest.approx(stats.f.sf(statistic, q, degrees - q + 1))


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("y1[xx] = 0", r"Did you mean y1\[x\]"),
        ("y1[x] * y2[x] = 1", "linear"),
        ("y1[x] = 0, y1[x] = 1", "contradict"),
        ("1 = 1", "nothing|linear"),
        ("", "nothing|linear"),
    ],
)
def test_a_bad_hypothesis_is_explained(fit, hypothesis, message):
    with pytest.raises(InputError, match=message):
        fit.test(hypothesis)


def test_the_test_command_reads_a_saved_fit(fit, tmp_path):
    fit.save(tmp_path / "fit.json")
    assert json.loads(run("test", tmp_path / "fit.json", "C(g)", "--json").stdout) == fit.test("C(g)").to_dict()


def test_simultaneous_intervals_of_independent_estimates_are_sidaks(fit):
    joint = replace(fit, correlation=np.eye(10)).with_intervals(0.9, "simultaneous")
    expected = stats.t.ppf((1 + 0.9 ** (1 / 10)) / 2, fit.all_degrees_of_freedom[:, 1:])
    np.testing.assert_allclose((joint.ci_upper - fit.coef) / fit.std_error, expected, rtol=0.02)


def test_single_precision_products_leave_a_wide_model_as_it_is(monkeypatch):
    x, y, _ = draw(12_000, p=40)
    x[:, 0] = np.arange(len(x)) < 5  # a rare level, whose rows are huge once whitened
    fit = mcqr_dist.fit((x, y))
    for module in ("inference.scores", "transport.curvature"):
        monkeypatch.setattr(f"mcqr_dist.{module}.gram_precision", lambda *_: np.float64)
    double = mcqr_dist.fit((x, y))
    assert 0 < np.abs(fit.std_error / double.std_error - 1).max() < 1e-3
    assert np.abs((fit.coef - double.coef) / fit.std_error).max() < 0.02


@pytest.mark.parametrize("step", [0.25, 1.0])
def test_row_order_does_not_move_the_errors_of_rare_levels_in_large_rounded_data(step):
    rng, n = np.random.default_rng(0), 400_000
    x = np.column_stack([np.isin(np.arange(n), rng.choice(n, count, replace=False)) for count in (8, 40, 200, 1000)])
    y = step * np.round(rng.normal(size=(n, 2)) / step)
    forwards, backwards = (mcqr_dist.fit(data).std_error for data in ((x, y), (x[::-1], y[::-1])))
    np.testing.assert_allclose(backwards, forwards, rtol=0.01)
