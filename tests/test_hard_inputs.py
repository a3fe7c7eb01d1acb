"""Inputs on which ranks have no scale, or no order, unless standardising gives them one."""

import numpy as np
import pytest

import mcqr_dist
from tests.support import apart, draw

COEF = np.array([[1, -2, 0.5], [0.3, 0, 1]])

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(params=[150, 60_000])
def parts(request):
    """Continuous covariates, dummy covariates and Gaussian noise."""
    rng = np.random.default_rng(request.param)
    dummies = rng.integers(0, 4, (request.param, 1)) == np.arange(1, 4)
    return rng.normal(size=(request.param, 3)), dummies.astype(float), rng.normal(size=(request.param, 2))


def converged(x, y, **options):
    fit = mcqr_dist.fit((x, y), **options)
    assert fit.converged
    given = [reason is None for reason in fit.errors["withheld"][1:]]
    assert (fit.ci_upper > fit.ci_lower)[:, given].all()
    assert all(given) or len(x) == len(given) + 2  # with one row to spare, a single row may decide
    return fit


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("scale", [2, 7])
def test_integer_responses_do_not_pin_slopes_to_the_grid(parts, d, scale):
    _, x, noise = parts
    assert apart(converged(x, np.round(x @ COEF.T * 1.3 + scale * noise)[:, :d]), 1.3 * COEF[:d]) < 4


@pytest.mark.parametrize("categorical", [False, True])
def test_likert_slopes_are_close_to_least_squares(parts, categorical):
    x, noise = parts[categorical], parts[2]
    y = np.clip(np.round(3 + 0.1 * x @ COEF.T + 0.9 * noise), 1, 5)
    linear = np.linalg.lstsq(np.c_[x, np.ones(len(x))], y)[0][:-1].T
    fit = converged(x, y)
    np.testing.assert_allclose(fit.least_squares[:, 1:], linear, atol=1e-10)
    assert (np.abs(fit.coef - linear) < 0.06 * np.abs(linear) + fit.std_error).all()


@pytest.mark.parametrize("extra", [-2, -1, 0, 1, 2])
def test_outliers_that_just_about_fill_a_whole_number_of_cells_take_few_passes(extra):
    x, y, coef = draw(14_000, d=4, seed=extra + 2)
    y[: 14_000 // 16 + extra] += 99_999  # a row or two must then cross the gap, which hardly changes the loss
    fit = converged(x, y, keep_all_rows=True)
    assert apart(fit, coef) < 4
    assert fit.passes < 150


@pytest.mark.parametrize("d", [1, 2, 4])
@pytest.mark.parametrize("n", [1000, 30_000])
def test_45_percent_contamination_costs_little(n, d):
    x, y, coef = draw(n, 3, d, "gaussian-mix", contamination=0.45)
    fit = converged(x, y)
    assert apart(fit, coef) < 4
    assert fit.std_error.max() * np.sqrt(n) < 3.5


def test_an_exact_fit_is_exact(parts):
    x = parts[0]
    fit = converged(x, x @ COEF.T + 3)
    np.testing.assert_allclose(fit.coef, COEF, atol=1e-9)
    np.testing.assert_allclose(fit.intercept, 3, atol=1e-9)


def test_an_exact_fit_to_most_rows_is_found(parts):
    x, _, noise = parts
    np.testing.assert_allclose(converged(x, x @ COEF.T + 10 * noise * (noise[:, :1] > 0.8)).coef, COEF, atol=1e-6)


def test_a_constant_response_does_not_disturb_another(parts):
    x, _, noise = parts
    with pytest.warns(mcqr_dist.MCQRWarning, match="100% of y2 is one value"):
        fit = converged(x, np.c_[x @ COEF[0] + noise[:, 0], np.full(len(x), 7.0)])
    assert apart(fit, [COEF[0], np.zeros(3)]) < 4
    assert fit.std_error[0].max() * np.sqrt(len(x)) < 1.4
    assert fit.intercept[1] == pytest.approx(7)


def test_a_response_linear_in_another_has_the_same_slopes(parts):
    x, _, noise = parts
    first = x @ COEF[0] + noise[:, 0]
    fit = converged(x, np.c_[first, 2 * first + 1])
    assert apart(fit, [COEF[0], 2 * COEF[0]]) < 4
    np.testing.assert_allclose(fit.coef[1], 2 * fit.coef[0], atol=1e-6)


def test_a_mostly_zero_response_is_reported_and_spares_the_other(parts):
    x, _, noise = parts
    y = x @ COEF.T + noise
    y[np.arange(len(y)) % 10 > 0, 0] = 0
    with pytest.warns(mcqr_dist.MCQRWarning, match="of y1 is one value"):
        fit = converged(x, y)
    assert apart(fit, [COEF[0] / 10, COEF[1]]) < 4  # with so large a point mass, the slopes are those of the mean
    assert fit.std_error[1].max() * np.sqrt(len(x)) < 1.4


def test_a_missing_value_code_is_set_aside_but_a_far_group_that_the_model_explains_is_not(parts):
    x, _, noise = parts
    y, chosen = np.round(x @ COEF.T + 3 * noise), np.arange(len(x)) % 12 == 0
    assert converged(np.c_[x, chosen], y + 9999 * chosen[:, None]).n_set_aside == 0
    y[chosen, 1] = -9999
    with pytest.warns(mcqr_dist.MCQRWarning, match="set aside"):
        assert converged(x, y).n_set_aside == chosen.sum()


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("size", [1e12, 1e300])
def test_an_absurd_response_counts_as_any_far_one_does(parts, size, keep):
    x, _, noise = parts
    y = x @ COEF.T + noise
    y[3, 0], y[5] = 5e3, -5e3
    expected = converged(x, y, keep_all_rows=keep)
    y[3, 0], y[5] = size, -size
    assert apart(expected, converged(x, y, keep_all_rows=keep).coef) < 0.2


@pytest.mark.parametrize("keep", [False, True])
def test_many_sentinel_values_converge(parts, keep):
    x, _, noise = parts
    sentinel = np.random.default_rng(0).random(noise.shape) < 0.05
    assert apart(converged(x, np.where(sentinel, 999_999, 0) + x @ COEF.T + noise, keep_all_rows=keep), COEF) < 4


def test_a_level_with_three_rows_is_estimated(parts):
    x, _, noise = parts
    x[:, 2] = np.isin(np.arange(len(x)), [1, 70, len(x) - 2])
    fit = converged(x, x @ (COEF * [1, 1, 50]).T + noise)
    assert np.abs(fit.coef[:, 2] - 50 * COEF[:, 2]).max() < 3
    assert 0.1 < fit.std_error[:, 2].min() <= fit.std_error[:, 2].max() < 3


def test_timestamps_and_extreme_units_lose_nothing(parts):
    x, _, noise = parts
    y, units = x @ COEF.T + noise, np.array([1e-150, 1e150])
    other = converged(x * [1e6, 1, 1] + [1.7e12, 0, 0], y * units)
    assert apart(converged(x, y), other.coef * [1e6, 1, 1] / units[:, None]) < 0.1


@pytest.mark.parametrize(("n", "p", "d"), [(12, 10, 2), (15, 10, 4), (30, 20, 1), (3, 1, 1)])
def test_barely_more_rows_than_covariates(n, p, d):
    x, y, coef = draw(n, p, d, "gaussian")
    with pytest.warns(mcqr_dist.MCQRWarning, match="fewer than four rows"):
        fit = converged(x, y)
    assert np.linalg.norm(fit.coef - coef) < 2 * np.linalg.norm(fit.least_squares[:, 1:] - coef)


def test_symmetric_heteroskedastic_noise_leaves_no_bias_at_a_million_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1_000_000, 3))
    y = x @ COEF.T + np.exp(0.7 * x[:, :1]) * rng.standard_t(4, (len(x), 2))
    assert apart(converged(x, y), COEF) < 3.5


@pytest.mark.parametrize(("n", "method"), [(200, "auto"), (30_000, "auto"), (400, "blocks")])
def test_standardising_loses_nothing_when_half_the_rows_are_outliers(n, method):
    x, y, coef = draw(n, p=10, d=4, noise="gaussian-mix", contamination=0.5)
    fit, plain = (mcqr_dist.fit((x, y), method=method, standardize=switch, tol=0.1) for switch in (True, False))
    assert fit.converged
    assert np.sum((fit.coef - coef) ** 2) < 1.5 * np.sum((plain.coef - coef) ** 2)
