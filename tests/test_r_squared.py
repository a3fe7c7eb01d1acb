"""The robust R² against the ordinary one, its definition, and the comparisons that it is for."""

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

import mcqr_dist


def nested(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 3))
    return x, x @ [[2, 0.5], [1, 0.5], [0.5, 0.5]], rng


def by_definition(y, residuals, weights):
    def quantile(values, weights, level):
        return np.quantile(values, level, weights=weights, method="inverted_cdf")

    median = quantile(y, weights, 0.5)
    width = quantile(np.abs(y - median), weights * (y != median), 0.75)

    def variance(values):
        def loss(centre):
            return np.average(1 - np.exp(-(((values - centre) / width) ** 2) / 2), weights=weights)

        return (1 - minimize_scalar(loss, bounds=(-width, width)).fun) ** -2 - 1

    return 1 - variance(residuals) / variance(y - median)


def test_on_gaussian_data_it_is_the_ordinary_r_squared():
    x, signal, rng = nested(30_000)
    fit = mcqr_dist.fit((x, signal + rng.normal(size=signal.shape)))
    np.testing.assert_allclose(fit.r_squared, [5.25 / 6.25, 0.75 / 1.75], atol=0.01)


@pytest.mark.parametrize("n", [300, 50_000])
def test_it_follows_its_definition_with_weights_and_gross_errors_in_any_row_order(n):
    x, signal, rng = nested(n)
    y, weights = signal + rng.standard_t(2, signal.shape), rng.uniform(0.5, 2, n)
    x[: n // 50, 0], y[-n // 50 :] = -9999, 1e30
    for rows in (np.arange(n), y[:, 0].argsort()):
        fit = mcqr_dist.fit((x[rows], y[rows]), weights=weights[rows])
        expected = [by_definition(*pair, weights) for pair in zip(y.T, (y - fit.predict(x)).T, strict=True)]
        assert fit.n_set_aside >= n // 25
        np.testing.assert_allclose(fit.r_squared, expected, atol=1e-3)


@pytest.mark.parametrize("n", [500, 20_000])
def test_it_rises_with_the_fit_though_the_better_model_sets_more_rows_aside(n):
    x, signal, rng = nested(n)
    y = signal[:, 0] + rng.normal(size=n) * np.where(np.arange(n) % 10, 1e-4, 0.2)
    fits = [mcqr_dist.fit((x[:, :p], y)) for p in (1, 2, 3)]
    assert fits[1].n_set_aside == 0 and fits[2].n_set_aside > 0.08 * n
    assert fits[0].r_squared < fits[1].r_squared < 0.99 < fits[2].r_squared


def test_a_response_that_is_mostly_zero_has_one_too():
    x, signal, rng = nested(2000)
    y = (signal[:, 0] + rng.normal(size=2000) > 2.5).astype(float)
    useless, useful = (mcqr_dist.fit((covariates, y)).r_squared for covariates in (rng.normal(size=2000), x))
    assert 0 <= useless < 0.01 and useful > 0.15
