"""Gross errors anywhere in a row, tied responses, and what the fit says about both."""

import numpy as np
import pandas as pd
import pytest

import mcqr_dist
from mcqr_dist import InputError
from tests.support import apart, draw, make_table

COEF = np.array([[1, -1, 0.7, 1.2], [0.8, 1, -1, 0]])


def gaussian(n, seed=0):
    rng = np.random.default_rng(seed)
    x = 5 + rng.normal(size=(n, 4))
    return x, x @ COEF.T + rng.normal(size=(n, 2))


def spoiled(n, fault):
    """X, Y and which rows were spoiled."""
    x, y = gaussian(n)
    bad = (
        np.arange(n) % {"code": n, "fill": 50, "unit": 100, "cluster": 4, "tight third": 3, "response": 10}[fault] == 1
    )
    if fault == "code":
        x[bad, 1] = -9999
    elif fault == "fill":  # netCDF's, in every covariate, which makes them look collinear
        x[bad] = 9.97e36
    elif fault == "unit":
        x[bad, 0] *= 1000
    elif fault == "response":
        y[bad, 1] = -9999
    else:
        x[bad] = 17 + (x[bad] - 5) * (0.01 if fault == "tight third" else 1)
    return x, y, bad


@pytest.mark.parametrize("fault", ["code", "fill", "unit", "cluster", "tight third", "response"])
@pytest.mark.parametrize("n", [120, 2000, 100_000])
def test_spoiled_rows_are_set_aside_and_leave_the_fit_of_the_clean_ones(n, fault):
    x, y, bad = spoiled(n, fault)
    fit, told = mcqr_dist.fit((x, y)), mcqr_dist.fit((x[~bad], y[~bad]), keep_all_rows=True)
    assert fit.converged
    assert (fit.n_set_aside, fit.n_rows) == (bad.sum(), n)
    assert apart(told, fit.coef) < 0.3
    np.testing.assert_allclose(fit.std_error, told.std_error, rtol=0.15)


@pytest.mark.parametrize("route", ["blocks", "refit", "multiplier", "estimator", "cluster", "compare"])
def test_every_route_screens(route, request):
    x, y, bad = spoiled(40_000 if route == "cluster" else 600, "unit")
    fit = {
        "blocks": lambda: mcqr_dist.fit((x, y), method="blocks", block_size=200),
        "refit": lambda: mcqr_dist.bootstrap((x, y), replicates=40),
        "multiplier": lambda: mcqr_dist.bootstrap((x, y), replicates=40, kind="multiplier"),
        "estimator": lambda: mcqr_dist.MCQRRegressor().fit(x, y).result_,
        "cluster": lambda: mcqr_dist.fit((x, y), client=request.getfixturevalue("client")),
        "compare": lambda: mcqr_dist.compare((x, y)).fit,
    }[route]()
    assert fit.n_set_aside == bad.sum()
    assert np.abs(fit.coef - COEF).max() * np.sqrt(len(x)) < 4
    np.testing.assert_allclose(fit.std_error * np.sqrt(len(x)), 1.05, rtol=0.4)


@pytest.mark.parametrize("options", [{"keep_all_rows": True}, {"standardize": False}])
def test_keeping_all_rows_is_the_papers_estimator_with_its_weakness(options):
    x, y, _ = spoiled(2000, "unit")
    fit = mcqr_dist.fit((x, y), **options)
    assert (fit.n_set_aside, fit.kept_weight, fit.screen) == (0, 1, None)
    assert np.abs(fit.coef[:, 0]).max() < 0.01
    assert "not screened" in fit.summary()


@pytest.mark.parametrize("noise", ["gaussian", "t2", "pareto"])
def test_skewed_covariates_and_heavy_tails_are_no_errors(noise):
    x, y, coef = draw(200_000, noise=noise)
    skewed = np.exp(x)
    fit = mcqr_dist.fit((skewed, y + (skewed - x) @ coef.T))
    assert 1 - fit.kept_weight < {"gaussian": 1e-5, "t2": 0.002, "pareto": 0.01}[noise]
    assert np.abs(fit.coef - coef).max() < 4 * fit.std_error.max()


def test_good_leverage_rows_keep_their_weight():
    x, y = gaussian(1000)
    far = 40 * np.random.default_rng(1).normal(size=(20, 4))
    x[:20], y[:20] = x[:20] + far, y[:20] + far @ COEF.T
    assert mcqr_dist.fit((x, y)).kept_weight > 0.9995


def test_a_level_is_never_set_aside_whole():
    x, y = gaussian(3000)
    pair, noisy = np.arange(3000) < 2, np.arange(3000) >= 2800
    y[0], y[noisy] = -9999, y[noisy] + 1000 * np.random.default_rng(1).normal(size=(200, 2))
    fit = mcqr_dist.fit((np.c_[x, pair, noisy], y))
    assert {row["row"] for row in fit.outliers((np.c_[x, pair, noisy], y)) if row["set_aside"]} <= {0}
    assert fit.std_error[:, -1].min() > 1000 / np.sqrt(200) / 2  # the few rows near the pilot would claim far less


def test_row_order_and_units_do_not_move_a_fit_whose_weights_fade():
    rng, n = np.random.default_rng(0), 300_000
    x = rng.lognormal(size=(n, 2))
    y = x.sum(axis=1, keepdims=True) + x[:, :1] * (rng.lognormal(0, 1.3, (n, 1)) - 1)
    order = np.argsort(x[:, 0])
    fit, other = mcqr_dist.fit((x, y)), mcqr_dist.fit((x[order] * [1e3, 1] + 7, y[order] * 0.01))
    assert fit.n_set_aside > 0.005 * n
    assert apart(fit, other.coef * [1e5, 100]) < 0.1


def test_errors_allow_for_weights_that_follow_the_fit():
    rng, fits = np.random.default_rng(0), []
    for _ in range(200):
        x = rng.lognormal(size=(1500, 1))
        fits.append(mcqr_dist.fit((x, x**1.5 * rng.normal(size=(1500, 1))), tol=0.1))
    spread = np.sqrt(np.mean([fit.coef**2 for fit in fits]))
    assert np.mean([fit.std_error for fit in fits]) == pytest.approx(spread, rel=0.12)


def test_rows_set_aside_are_counted_listed_first_and_marked(tmp_path):
    table = make_table(500)
    table.loc[7, "x"], table.loc[9, "y2"], table.loc[11, "x"] = -9999, 1e6, np.nan
    mcqr_dist.fit(table, "y1 + y2 ~ x + C(g)", out=tmp_path / "fit.json")
    fit = mcqr_dist.load(tmp_path / "fit.json")
    assert "Set aside as gross errors: 2 of" in fit.summary()
    worst = [(row["row"], row["set_aside"], row["covariate"] or row["response"]) for row in fit.outliers(table, 3)]
    assert worst[:2] == [(9, True, "y2"), (7, True, "x")]
    assert not worst[2][1]
    fit.write_predictions(table, tmp_path / "p.csv")
    assert pd.read_csv(tmp_path / "p.csv").query("set_aside")["row"].tolist() == [7, 9]


def test_regions_still_describe_all_rows():
    x, y, _ = spoiled(5000, "response")
    assert mcqr_dist.fit((x, y)).in_region((x, y), 0.8).mean() == pytest.approx(0.8, abs=0.02)


def test_replicates_of_a_fit_that_kept_its_errors_do_not_join_those_of_one_that_did_not():
    data = spoiled(300, "unit")[:2]
    parts = [mcqr_dist.bootstrap(data, replicates=4, first_replicate=4 * keep, keep_all_rows=keep) for keep in (0, 1)]
    with pytest.raises(InputError, match="rows set aside"):
        mcqr_dist.merge(*parts)


@pytest.mark.parametrize("options", [{}, {"method": "blocks"}])
@pytest.mark.parametrize("shares", [(0.34, 0.42), (0.02, 0.1), (0.5, 0.95)])
def test_a_two_valued_response_gets_its_shares(shares, options):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 4000)
    y = 3.0 + 2 * (rng.random(4000) < np.array(shares)[x])
    fit = mcqr_dist.fit((x[:, None], y), **options)
    means = [y[x == value].mean() for value in (0, 1)]
    np.testing.assert_allclose(fit.predict(np.array([[0], [1]]))[:, 0], means, atol=0.003)
    welch = np.sqrt(sum(y[x == value].var() / np.sum(x == value) for value in (0, 1)))
    assert fit.std_error[0, 0] == pytest.approx(welch, rel=0.03)


def test_a_shift_smaller_than_the_rounding_step_is_found():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 40_000)
    fit = mcqr_dist.fit((x[:, None], np.round(0.3 * x + rng.normal(0, 0.5, 40_000))))
    assert abs(fit.coef[0, 0] - 0.3) < 0.015


def test_a_point_mass_neither_pins_the_slope_nor_hides_it():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 1500)
    y = rng.lognormal(size=1500) * (rng.random(1500) < 0.62 + 0.12 * x)
    with pytest.warns(mcqr_dist.MCQRWarning, match="one value, 0.*not a censored"):
        fit = mcqr_dist.fit((x[:, None], y))
    assert 2.5 < fit.coef[0, 0] / fit.std_error[0, 0] < 6  # Wilcoxon's statistic is about 4


def test_only_a_coarse_response_is_matched_alone():
    x, y, _ = draw(3000, noise="pareto")
    likert = np.clip(np.round(3 + 0.3 * x[:, 0] + np.random.default_rng(0).normal(size=3000)), 1, 5)
    fit, pair = mcqr_dist.fit((x, np.c_[y[:, 0], likert, y[:, 1]])), mcqr_dist.fit((x, y))
    assert [term["responses"] for term in fit.terms] == [["y1", "y3"], ["y2"]]
    assert apart(pair, fit.coef[[0, 2]]) < 0.3
    assert abs(fit.coef[1, 0] - fit.least_squares[1, 1]) < fit.std_error[1, 0]


@pytest.mark.parametrize("seed", range(12))
def test_very_uneven_weights_converge_or_are_refused_for_too_few_rows(seed):
    x, y, _ = draw(2000, p=2, seed=seed)
    weights = np.exp(4 * np.random.default_rng(seed).normal(size=2000))
    if weights.sum() ** 2 / (weights @ weights) < 4:
        with pytest.raises(InputError, match="so uneven"):
            mcqr_dist.fit((x, y), weights=weights)
    else:
        fit = mcqr_dist.fit((x, y), weights=weights)
        assert fit.converged
        assert not (fit.std_error < 0.01).any()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("n", "p", "d"), [(12, 9, 2), (20, 12, 3), (30, 20, 4)])
def test_few_rows_for_many_covariates_converge(n, p, d, seed):
    fit = mcqr_dist.fit(draw(n, p, d, seed=seed)[:2])
    assert fit.converged
    assert not (fit.std_error < 0.01).any()
