import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array

from mcqr_dist import SolverError
from mcqr_dist.transport import exact, shared, sums
from mcqr_dist.transport.curvature import curvature
from mcqr_dist.transport.references import make_reference
from tests.oracles import simplex_projection


def dense(coupling, m):
    return csr_array((coupling.shares, coupling.targets, coupling.starts), (len(coupling.starts) - 1, m)).toarray()


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.integers(0, 10**6),
    st.integers(1, 6),
    st.integers(2, 300),
    st.integers(-7, 1),
    st.integers(-3, 5),
    st.booleans(),
    st.sampled_from([1, 30, 300, 3000]),
)
def test_shares_are_the_projection_of_the_scores(seed, k, m, band_power, size_power, tied, n):
    rng = np.random.default_rng(seed)
    points, prices = rng.normal(size=(m, k)), rng.normal(size=m) * 10.0 ** min(size_power, 2)
    residuals = rng.standard_cauchy((k, n)) * 10.0**size_power
    if tied:
        points, prices, residuals = points.round(), prices.round(), residuals.round()
    bands = 10.0**band_power * (1 + np.linalg.norm(residuals, axis=0))
    scores = residuals.T @ points.T - prices
    expected = simplex_projection((scores - scores.max(axis=1, keepdims=True)) / bands[:, None])
    np.testing.assert_allclose(dense(shared.assign(residuals, bands, points, prices), m), expected, atol=1e-6)


@pytest.mark.parametrize("k", [1, 2, 3])
@pytest.mark.parametrize("band", [1e-9, 1e-2, 1.0])
def test_shortlists_miss_no_point_when_all_are_in_use_and_some_rows_are_odd(k, band):
    rng = np.random.default_rng(k)
    points, residuals = rng.normal(size=(100, k)), rng.standard_t(3, (k, 20_000))
    prices, bands = np.sum(points**2, axis=1) / 2, band * rng.lognormal(size=20_000)
    usable = rng.random(20_000) > 0.05
    scores = residuals.T[usable] @ points.T - prices
    expected = simplex_projection((scores - scores.max(axis=1, keepdims=True)) / bands[usable, None])
    residuals[0, ~usable] = rng.choice([np.nan, np.inf, -np.inf], np.sum(~usable))
    np.testing.assert_allclose(dense(shared.assign(residuals, bands, points, prices), 100)[usable], expected, atol=1e-6)


@pytest.mark.parametrize(("k", "p"), [(1, 4), (2, 3), (3, 7), (2, 21)])
def test_gradient_and_hessian_match_finite_differences(k, p):
    rng = np.random.default_rng(0)
    m, n = 9, 400
    points, z, pilot = rng.normal(size=(m, k)), rng.normal(size=(p, n)), rng.normal(size=(k, n))
    weights, bands = rng.random(n), rng.uniform(0.2, 1, n)

    def look(point):
        residuals, prices = pilot - point[: k * p].reshape(k, p) @ z, point[k * p :]
        coupling = shared.assign(residuals, bands, points, prices)
        tally = sums.tally(coupling, residuals, bands, weights, points, prices)
        return tally.value, -np.r_[(tally.weighted @ z.T).ravel(), tally.mass], coupling

    start = rng.normal(size=k * p + m) / 5
    _, gradient, coupling = look(start)
    moves = [(look(start + step), look(start - step)) for step in 1e-7 * np.eye(len(start))]
    np.testing.assert_allclose([(up[0] - down[0]) / 2e-7 for up, down in moves], gradient, atol=1e-4)
    hessian = curvature(coupling, bands, weights, z, points).hessian
    np.testing.assert_allclose([(up[1] - down[1]) / 2e-7 for up, down in moves], hessian, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-14, 1.0, 1e14])
@pytest.mark.parametrize("warm", [False, True])
def test_a_block_finds_the_optimal_assignment_at_any_scale_even_when_all_costs_are_negative(scale, warm):
    rng = np.random.default_rng(1)
    residuals, points = rng.uniform(1, 2, (2, 80)), rng.uniform(1, 2, (80, 2))
    _, best = linear_sum_assignment(residuals.T @ points.T, maximize=True)
    matching = exact.match_block(scale * residuals, np.ones(80, int), points, scale * rng.random(80) if warm else None)
    np.testing.assert_allclose(matching.matched.T, points[best], atol=1e-9)
    scores = residuals.T @ points.T - matching.prices / scale
    np.testing.assert_allclose(scores.max(axis=1), scores[np.arange(80), best], atol=1e-9)


def test_a_block_that_emd_does_not_solve_is_an_error(monkeypatch):
    rng = np.random.default_rng(2)
    residuals, points = rng.normal(size=(2, 300)), rng.normal(size=(64, 2))
    with pytest.raises(SolverError, match="not finite"):
        exact.match_block(residuals * np.nan, np.ones(300), points)
    monkeypatch.setattr(exact, "MAX_PIVOTS", 10)
    with pytest.raises(SolverError, match="did not solve"):
        exact.match_block(residuals, np.ones(300), points)


@pytest.mark.parametrize("kind", ["gaussian", "cube", "spherical"])
@pytest.mark.parametrize(("size", "dim"), [(64, 1), (128, 2), (65, 3), (256, 4), (256, 16)])
def test_references_are_mirrored_white_and_distinct(kind, size, dim):
    points = make_reference(kind, size, dim, 0)
    assert len({*map(tuple, points.round(9))}) == size
    assert {*map(tuple, points.round(9))} == {*map(tuple, -points.round(9))}
    np.testing.assert_allclose(points.T @ points / size, np.eye(dim), atol=1e-12)
