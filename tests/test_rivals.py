import json

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linprog, minimize

import mcqr_dist
from tests.support import apart, draw, run, write_store


def composite_quantile_lp(x, y):
    """Equation 2 of the paper, at 19 levels."""
    levels, (n, p) = np.arange(1, 20) / 20, x.shape
    design = sparse.hstack([np.tile(x, (19, 1)), sparse.kron(sparse.eye(19), np.ones((n, 1)))])
    dual = linprog(
        -np.tile(y, 19), A_eq=design.T, b_eq=np.zeros(p + 19), bounds=np.repeat(np.c_[levels - 1, levels], n, axis=0)
    )
    return -dual.eqlin.marginals[:p]


@pytest.mark.parametrize("noise", ["t2", "pareto", "gaussian-mix"])
def test_the_rivals_match_independent_solvers(noise):
    x, y, _ = draw(201, noise=noise)
    design, tilt = np.c_[np.ones(201), x + 3], 0.6 * np.array([0.6, -0.8])
    found = mcqr_dist.compare((x + 3, y), spatial_level=0.6, direction=[3, -4], tol=0.001)

    def spatial_loss(flat):
        residuals = y - design @ flat.reshape(4, 2)
        lengths = np.linalg.norm(residuals, axis=1, keepdims=True)
        return np.sum(lengths) + np.sum(residuals @ tilt), -(design.T @ (residuals / lengths + tilt)).ravel()

    linear = np.linalg.lstsq(design, y)[0]
    expected = {
        "least_squares": linear[1:].T,
        "spatial_quantile": minimize(spatial_loss, linear.ravel(), jac=True, tol=1e-12).x.reshape(4, 2)[1:].T,
        "coordinatewise_cqr": [composite_quantile_lp(x, column) for column in y.T],
    }
    assert found.converged
    for name, coef in expected.items():
        assert np.max(np.abs(found.coef[name] - coef) / found.fit.std_error) < 0.01, name


@pytest.mark.parametrize("direction", ["3,4", [1, [2]], [1], [0, 0], [1, np.nan]])
def test_a_direction_must_be_a_number_for_each_response(direction):
    with pytest.raises(mcqr_dist.InputError, match="needs 2 numbers"):
        mcqr_dist.compare(draw(100)[:2], spatial_level=0.5, direction=direction)


def test_least_squares_gets_the_usual_errors_for_groups():
    x, y, _ = draw(3000, noise="gaussian")
    groups = np.arange(3000) // 10
    x, y = x + x[groups * 10] + 3, 1e3 * (y + y[groups * 10])
    design = np.c_[np.ones(3000), x]
    moves = np.linalg.pinv(design)[1:] * (y - design @ np.linalg.lstsq(design, y)[0]).T[:, None]
    expected = np.linalg.norm(moves.reshape(2, 3, 300, 10).sum(axis=-1), axis=-1)
    found = mcqr_dist.compare((x, y), groups=groups).std_errors["least_squares"]
    assert found == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(("d", "spatial", "data_sets"), [(1, np.pi / 2, 16), (2, 4 / np.pi, 1)])
def test_each_method_has_its_known_variance_on_gaussian_noise(d, spatial, data_sets):
    """A median's variance rests on a density, which one data set gives only to a tenth."""
    variances = []
    for seed in range(data_sets):
        x, y, _ = draw(20_000, d=d, noise="gaussian", seed=seed)
        found, linear = mcqr_dist.compare((x, y), reference="adaptive"), np.diag(np.linalg.inv(np.cov(x.T))) / len(x)
        variances.append([np.mean(error**2 / linear) for error in found.std_errors.values()])
    assert [*found.std_errors] == ["mcqr", "coordinatewise_cqr", "spatial_quantile", "least_squares", "adaptive"]
    assert np.mean(variances, axis=0) == pytest.approx([1.02, 1.05, spatial, 1, 1.02], rel=0.08)
    assert found.fit.adaptive is None
    assert np.array_equal(found.coef["adaptive"], mcqr_dist.fit((x, y), reference="adaptive").coef)
    assert max(map(len, found.summary().splitlines())) <= 80


@pytest.mark.parametrize("angle", [0, 0.6])
def test_the_spatial_medians_errors_match_its_spread_when_the_noise_is_narrow_one_way(angle):
    axes = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    slopes, errors = [], []
    for seed in range(100):
        x, y = np.split(np.random.default_rng(seed).standard_normal((300, 5)), [3], axis=1)
        found = mcqr_dist.compare((x, y * [30, 1] @ axes.T))
        slopes.append(found.coef["spatial_quantile"])
        errors.append(found.std_errors["spatial_quantile"])
    ratios = np.sqrt(np.mean(np.square(errors), axis=(0, 2)) / np.mean(np.square(slopes), axis=(0, 2)))
    assert ratios == pytest.approx([1, 1], abs=0.15)  # three times the simulation's own error


def test_a_code_too_large_to_square_leaves_every_method_an_error():
    x, y, _ = draw(1000)
    y[:3] = 1e200
    found = mcqr_dist.compare((x, y))
    assert all(np.isfinite(errors).all() for errors in found.std_errors.values())
    expected = 1e200 * np.linalg.norm(np.linalg.pinv(np.c_[np.ones(1000), x])[1:, :3], axis=1)
    assert found.std_errors["least_squares"][0] == pytest.approx(expected, rel=0.03)


def test_compare_runs_on_partitions(tmp_path, client):
    x, y, coef = draw(70_000, noise="gaussian")
    store = write_store(tmp_path / "d.zarr", x, y, 10_000)
    printed = json.loads(run("compare", store, "--json").stdout)
    assert printed == mcqr_dist.compare(store, client=client).to_dict()
    assert all(
        np.max(np.abs(np.subtract(found, coef)) / printed["std_error"]) < 4 for found in printed["coef"].values()
    )


@pytest.mark.parametrize(
    ("d", "coupling", "widths"), [(4, "auto", [4]), (5, "auto", [2, 2, 1]), (4, "pairs", [2, 2]), (6, "joint", [6])]
)
def test_many_responses_are_matched_in_pairs(d, coupling, widths):
    x, y, coef = draw(3000, d=d, noise="gaussian")
    boot = mcqr_dist.bootstrap((x, y), coupling=coupling, replicates=40)
    assert [len(term["points"][0]) for term in boot.transport["terms"]] == widths
    assert boot.converged
    assert apart(boot, coef) < 4
    assert np.mean(boot.std_error / mcqr_dist.fit((x, y), coupling=coupling).std_error) == pytest.approx(1, abs=0.12)


def test_pairs_stay_efficient_where_one_matching_does_not():
    x, y, _ = draw(20_000, d=16, noise="gaussian")
    linear = np.diag(np.linalg.inv(np.cov(x.T))) / len(x)
    pairs, joint = (
        np.mean(linear / mcqr_dist.fit((x, y), coupling=c, tol=0.2).std_error ** 2) for c in ("auto", "joint")
    )
    assert pairs > 0.9
    assert joint < 0.6
