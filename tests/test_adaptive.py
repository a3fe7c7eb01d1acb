"""The learnt reference: its kernels against direct sums, and its fits against known variances and the default fit."""

import numpy as np
import pytest
from scipy.optimize import minimize

import mcqr_dist
from mcqr_dist.solvers import adaptation
from mcqr_dist.transport.binning import binned, nodes
from mcqr_dist.transport.norms import match_round, simplex
from mcqr_dist.transport.profiles import KNOTS, MIDDLE, PLACES
from mcqr_dist.transport.score_matching import Score, best_score, score_moments, softened_norm
from tests.support import apart, draw, write_store

pytestmark = pytest.mark.filterwarnings("error::mcqr_dist.MCQRWarning")


def adaptive(data, **options):
    return mcqr_dist.fit(data, reference="adaptive", **options)


def variance_against_gaussian(fit):
    return np.mean(fit.std_error**2) / np.mean(np.square(fit.adaptive["gaussian_std_error"]))


def test_the_moments_are_those_of_the_score():
    rng = np.random.default_rng(0)
    residuals, weights = rng.standard_t(3, (3, 500)), rng.random(500)
    directions = np.array([[1, 0, 0], [0.6, 0, -0.8]])
    profiles = np.cumsum(rng.random((3, KNOTS)), axis=1)
    profiles[0] -= profiles[0, MIDDLE]
    score, table = Score(directions, profiles, 1.0, 0.0), profiles.ravel()
    moments = score_moments(residuals, weights, directions)
    steps = 1e-7 * np.eye(3)[:, :, None]
    divergence = sum((score(residuals + step) - score(residuals - step))[a] for a, step in enumerate(steps)) / 2e-7
    assert 2 * table @ moments.products @ table == pytest.approx(np.sum(score(residuals) ** 2 @ weights))
    assert table @ moments.means == pytest.approx(score(residuals) @ weights)
    assert table @ moments.divergence == pytest.approx(divergence @ weights, rel=1e-5)


def test_logistic_noise_gets_its_own_score():
    residuals, n = np.random.default_rng(1).logistic(scale=0.6, size=(1, 200_000)), 200_000
    score = best_score(score_moments(residuals, np.ones(n), np.eye(1)), np.eye(1), n, 0.0)
    assert np.sqrt(np.mean((score(residuals) - np.tanh(residuals / 1.2) / 0.6) ** 2)) < 0.04
    assert score.information == pytest.approx(1 / (3 * 0.6**2), rel=0.02)
    assert score.asymmetry == 0


def information(rows, turn=0.0):
    directions = np.array([[1, 0], [0, 1], [1, turn], [-turn, 1]])
    return best_score(score_moments(*rows, directions), directions, 50_000, 0.0).information


def test_binned_rows_of_smooth_noise_teach_what_the_rows_do():
    rows = np.random.default_rng(0).logistic(size=(2, 50_000)) / 1.6, np.ones(50_000)
    assert information(nodes(binned(*rows), 2)) == pytest.approx(information(rows), rel=0.01)


def test_the_least_turn_of_an_axis_does_not_change_what_a_sharp_edge_teaches():
    grid = nodes(binned(np.random.default_rng(0).exponential(size=(2, 50_000)) - 0.7, np.ones(50_000)), 2)
    assert [information(grid, turn) for turn in (1e-6, -1e-6)] == pytest.approx([information(grid)] * 2, rel=1e-4)


def test_a_round_matching_has_the_derivatives_of_its_value():
    rng = np.random.default_rng(2)
    y, z, weights = rng.standard_t(2, (3, 80)), rng.normal(size=(2, 80)), np.full(80, 1 / 80)
    profile = softened_norm(0.3) + np.sign(PLACES) * np.maximum(np.abs(PLACES) - 1, 0)

    def evaluate(point):
        matching = match_round(y - point[:6].reshape(3, 2) @ z, weights, profile, point[6:])
        sums = matching.tally
        return np.r_[sums.value + point[6:].mean(), -(sums.weighted @ z.T).ravel(), 1 / 4 - sums.mass], matching

    point = rng.normal(size=10) / 3
    here, matching = evaluate(point)
    found = np.array([evaluate(point + step)[0] - evaluate(point - step)[0] for step in 1e-6 * np.eye(10)]) / 2e-6
    assert found[:, 0] == pytest.approx(here[1:], abs=1e-6)
    assert found[:, 1:] == pytest.approx(matching.curvature(weights, z).hessian, abs=1e-6)
    assert matching.coupling.shares.reshape(80, 4) @ simplex(3) == pytest.approx(matching.tally.matched.T)


def test_heavy_tails_reach_the_cramer_rao_bound():
    x, y, coef = draw(20_000)
    fit = adaptive((x, y))
    bound = 1.5 * np.diag(np.linalg.inv(np.cov(x.T))) / len(x)
    assert 0.93 < np.mean(fit.std_error**2 / bound) < 1.12
    assert variance_against_gaussian(fit) < 0.8
    assert apart(fit, coef) < 3.5
    points = np.array(fit.adaptive["references"][0]["points"])
    assert points[:64] == pytest.approx(-points[64:])


def test_skewed_noise_errs_less_than_under_the_gaussian_reference_and_the_intervals_know_it():
    errors, covered = [], []
    for seed in range(12):
        x, y, coef = draw(1000, p=5, noise="pareto", seed=seed)
        fit = adaptive((x, y), tol=0.1)
        errors.append([np.sum((found - coef) ** 2) for found in (fit.coef, fit.adaptive["gaussian_coef"])])
        covered.append((fit.ci_lower < coef) & (coef < fit.ci_upper))
    learnt, gaussian = np.mean(errors, axis=0)
    assert learnt < gaussian / 2
    assert np.mean(covered) > 0.9


def test_a_scale_that_many_responses_share_gets_a_round_reference():
    x, y, _ = draw(3000, d=6)
    fit, design = adaptive((x, y)), np.c_[np.ones(3000), x]

    def spatial_loss(flat):
        residuals = y - design @ flat.reshape(4, 6)
        lengths = np.linalg.norm(residuals, axis=1, keepdims=True)
        return lengths.sum(), -(design.T @ (residuals / lengths)).ravel()

    # Under this noise the spatial median is within 1% of the best convex fit.
    spatial = minimize(spatial_loss, fit.least_squares.T.ravel(), jac=True).x.reshape(4, 6)[1:].T
    assert [term["responses"] for term in fit.terms] == [fit.responses]
    assert apart(fit, spatial) < 0.5 < apart(adaptive((x, y), coupling="pairs"), spatial)


@pytest.mark.parametrize("d", [2, 3])
def test_symmetric_noise_that_spreads_with_x_biases_nothing(d):
    x, y, coef = draw(30_000, d=d, noise="gaussian")
    fit = adaptive((x, x @ coef.T + (y - x @ coef.T) * np.exp(x[:, :1] / 2)))
    assert apart(fit, coef) < 3.5
    assert fit.adaptive["references"][0]["asymmetry"] == 0


def test_skewed_noise_that_spreads_with_x_is_said_to_change_the_slopes():
    rng = np.random.default_rng(3)
    x = rng.random((3000, 2))
    y = rng.exponential(size=3000) * (1 + 2 * x[:, 1])
    with pytest.warns(mcqr_dist.MCQRWarning, match=r"different slopes .* on x2 is .* edge"):
        fit = adaptive((x, y))
    assert abs(fit.coef[0, 1]) < 0.3 < 0.8 < fit.adaptive["gaussian_coef"][0][1]  # the edge is flat
    default = mcqr_dist.fit((x, y))
    assert np.array(fit.adaptive["gaussian_coef"]) == pytest.approx(default.coef)
    assert np.array(fit.adaptive["gaussian_std_error"]) == pytest.approx(default.std_error, rel=0.01)


@pytest.mark.parametrize(("noise", "d"), [("pareto", 2), ("t2", 3)])
def test_order_units_and_workers_move_no_slope(tmp_path, client, noise, d):
    x, y, _ = draw(70_000, d=d, noise=noise)
    fit, order, units = adaptive((x, y)), np.argsort(y[:, 0]), 1e3 ** np.arange(d)
    store = write_store(tmp_path / "d.zarr", x[order], y[order] * units, 20_000)
    assert apart(fit, adaptive(store, client=client).coef / units[:, None]) < 0.1


def test_a_weight_counts_as_copies_in_one_group():
    x, y, _ = draw(1500, noise="pareto")
    counts = np.random.default_rng(4).integers(1, 4, 1500)
    rows = np.repeat(np.arange(1500), counts)
    weighted, copied = adaptive((x, y), weights=counts), adaptive((x[rows], y[rows]), groups=rows)
    assert apart(weighted, copied.coef) < 0.5
    assert copied.std_error == pytest.approx(weighted.std_error, rel=0.15)


@pytest.mark.parametrize("d", [1, 3])
def test_a_coarse_response_keeps_its_term_and_gross_errors_are_set_aside(d):
    x, y, coef = draw(3000, d=d)
    y = np.c_[x[:, 0] + np.random.default_rng(5).normal(size=3000) > 0, y]
    x[:5, 1] = -9999
    fit, default = adaptive((x, y)), mcqr_dist.fit((x, y))
    assert [reference["asymmetry"] for reference in fit.adaptive["references"]] == [0, None]
    assert np.max(np.abs(fit.coef[0] - default.coef[0]) / fit.std_error[0]) < 0.1
    assert np.max(np.abs(fit.coef[1:] - coef) / fit.std_error[1:]) < 3.5
    with pytest.warns(mcqr_dist.MCQRWarning, match="too coarse to learn"):
        assert np.array_equal(adaptive((x, y[:, 0])).coef, mcqr_dist.fit((x, y[:, 0])).coef)


def test_exact_blocks_use_the_learnt_reference():
    x, y, coef = draw(3000, noise="pareto")
    fit = adaptive((x, y), method="blocks", tol=0.1)
    assert (fit.stage, fit.converged) == ("blocks", True)
    assert variance_against_gaussian(fit) < 0.5
    assert apart(fit, coef) < 3.5


@pytest.mark.parametrize(("noise", "d"), [("pareto", 2), ("t2", 3)])
def test_refits_learn_the_reference_again_and_scatter_as_the_sandwich_says(monkeypatch, noise, d):
    learnt = []
    monkeypatch.setattr(adaptation, "best_score", lambda *given: learnt.append(best_score(*given)) or learnt[-1])
    x, y, _ = draw(1500, d=d, noise=noise)
    boot = mcqr_dist.bootstrap((x, y), reference="adaptive", replicates=30, kind="refit")
    assert len({score.information for score in learnt}) > 30
    assert boot.bootstrap["failed"] == []
    assert np.mean(boot.std_error / adaptive((x, y)).std_error) == pytest.approx(1, abs=0.2)


def test_the_estimator_takes_the_option():
    x, y, _ = draw(500, noise="banana")
    assert mcqr_dist.MCQRRegressor(reference="adaptive").fit(x, y).coef_ == pytest.approx(adaptive((x, y)).coef)


def test_the_fit_is_saved_whole_and_its_regions_hold_their_share(tmp_path):
    x, y, _ = draw(8000, d=3)
    adaptive((x[:4000], y[:4000]), out=tmp_path / "fit.json")
    fit = mcqr_dist.load(tmp_path / "fit.json")
    lengths, scores = np.transpose(fit.adaptive["references"][0]["profile"])
    assert np.all(np.diff(lengths) > 0) & np.all(np.diff(scores) >= 0)
    for level in (0.5, 0.9):
        assert np.mean(fit.in_region((x[4000:], y[4000:]), level)) == pytest.approx(level, abs=0.03)


def test_what_cannot_be_learnt_is_refused():
    with pytest.raises(mcqr_dist.InputError, match="drop --no-standardize"):
        adaptive(draw(50)[:2], standardize=False)
    with pytest.raises(mcqr_dist.InputError, match="limit with an adaptive reference is 2,048"):
        adaptive(draw(100, p=50, d=50)[:2])
