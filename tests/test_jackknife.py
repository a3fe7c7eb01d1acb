"""The small-sample correction against dense formulas, and the ways of grouping rows."""

import numpy as np
import pandas as pd
import pytest
import zarr

import mcqr_dist
from benchmarks.designs import panel, rare_level, two_way, unequal_groups
from mcqr_dist import InputError, MCQRWarning
from mcqr_dist.api.fitting import opened
from mcqr_dist.inference import dependence, sandwich
from mcqr_dist.model.problem import prepare
from mcqr_dist.options import fit_options
from mcqr_dist.progress import silent
from tests.support import draw, write_store

pytestmark = pytest.mark.filterwarnings("ignore::mcqr_dist.MCQRWarning")


def least_squares_errors(x, y, **options):
    """Ours, for a fit whose jackknife is exactly linear."""
    design, options = np.c_[np.ones(len(x)), x], fit_options(options | {"keep_all_rows": True})
    residuals = y - design @ np.linalg.lstsq(design, y)[0]
    with opened((x, y), None, options, silent) as dataset:
        problem = prepare(dataset, options)
        white = problem.pilot.whitener @ residuals.T
        return sandwich.m_estimate_errors(problem, lambda rows: white[:, rows.index], np.eye(design.shape[1] * 2))


def dense_jackknife(x, y, groups):
    """Hansen's errors (d, 1 + p) and degrees of freedom (1 + p,), from a least-squares fit without each group."""
    design = np.c_[np.ones(len(x)), x]
    whole = np.linalg.pinv(design)
    moves = np.array([np.linalg.pinv(design * (groups != g)[:, None]) - whole for g in np.unique(groups)])
    covariances = np.einsum("gji,hji->jgh", moves, moves)
    means = np.trace(covariances, axis1=1, axis2=2)
    variances = np.sum((moves @ y) ** 2, axis=0).T * np.sum(whole**2, axis=1) / means
    return np.sqrt(variances), means**2 / np.sum(covariances**2, axis=(1, 2))


@pytest.mark.parametrize("grouped", [True, False])
def test_errors_and_degrees_of_freedom_are_hansens(grouped):
    rng = np.random.default_rng(0)
    x, y, options = unequal_groups(rng, 5, 2) if grouped else rare_level(rng, 3, n=30)
    errors, degrees = dense_jackknife(x, y, options.get("groups", np.arange(len(x))))
    # Apart from rounding, only a unit under 2% leverage would be treated otherwise, and it hardly counts.
    np.testing.assert_allclose(least_squares_errors(x, y, **options), errors, rtol=2e-3)
    fit = mcqr_dist.fit((x, y), keep_all_rows=True, **options)
    np.testing.assert_allclose(fit.all_degrees_of_freedom, [degrees] * 2, rtol=2e-3)


@pytest.mark.parametrize(("length", "tolerance"), [(12, 0.002), (150, 0.01)])
def test_serial_errors_across_partitions_are_newey_and_wests(length, tolerance):
    x, y, _ = draw(80_000, p=2, noise="gaussian")
    y = np.apply_along_axis(np.convolve, 0, y, np.ones(5), "same")
    design = np.c_[np.ones(len(x)), x]
    scores = (y - design @ np.linalg.lstsq(design, y)[0]).T[:, None] * np.linalg.pinv(design)
    smoothed = np.apply_along_axis(np.convolve, 2, scores, np.bartlett(2 * length + 1), "same")
    expected = np.sqrt(np.sum(scores * smoothed, axis=2))
    np.testing.assert_allclose(least_squares_errors(x, y, serial=length), expected, rtol=tolerance)


def test_two_way_errors_add_both_ways_and_subtract_their_cells():
    x, y, options = two_way(np.random.default_rng(0), 60, 40)
    x, (firm, year) = x[:, :1], options["groups"]
    first, second, cells = (least_squares_errors(x, y, groups=groups) ** 2 for groups in (firm, year, None))
    np.testing.assert_allclose(least_squares_errors(x, y, **options) ** 2, first + second - cells, rtol=0.01)


def test_crossing_groups_with_their_own_parts_gives_the_larger_error():
    x, y, options = unequal_groups(np.random.default_rng(0), 20, 10)
    ways = (2 * options["groups"] + np.arange(len(x)) % 2, options["groups"])
    parts, wholes, both = (mcqr_dist.fit((x, y), groups=groups).all_std_errors for groups in (*ways, ways))
    np.testing.assert_allclose(both, np.maximum(parts, wholes), rtol=1e-6)


def test_dealing_groups_and_sorting_them_change_nothing(monkeypatch):
    x, y, _ = draw(60_000)
    groups = np.random.default_rng(0).zipf(1.3, len(x)) % 5000  # a few of real leverage, and thousands of none
    whole = least_squares_errors(x, y, groups=groups)
    monkeypatch.setattr(dependence, "_HELD_CELLS", 2**14)
    np.testing.assert_allclose(least_squares_errors(x, y, groups=groups), whole, rtol=1e-9)
    order = np.argsort(groups)
    np.testing.assert_allclose(least_squares_errors(x[order], y[order], groups=groups[order]), whole, rtol=1e-9)


def test_many_scattered_groups_get_the_same_errors_when_dealt_here_or_on_workers(monkeypatch):
    x, y, _ = draw(200_000, p=12)
    groups = np.random.default_rng(0).permutation(len(x)) // 2
    groups[::3] = -1  # one group is too large to deal whole
    fit = mcqr_dist.fit((x, y), groups=groups)
    assert fit.errors["n_groups"] == len(np.unique(groups))
    assert np.array_equal(mcqr_dist.fit((x, y), groups=groups, workers=2).std_error, fit.std_error)
    monkeypatch.setattr(dependence, "_HELD_CELLS", 2**30)
    np.testing.assert_allclose(mcqr_dist.fit((x, y), groups=groups).std_error, fit.std_error, rtol=1e-9)


@pytest.mark.parametrize(
    ("design", "unit"),
    [
        ((unequal_groups, 10, 1), "group"),
        ((rare_level, 1, "rows"), "row"),
        ((rare_level, 1, "groups"), "group"),
        ((rare_level, 1, "serial"), "run of rows"),
    ],
)
def test_what_a_single_unit_decides_has_no_error_and_the_rest_do(design, unit, tmp_path):
    x, y, options = design[0](np.random.default_rng(0), *design[1:])
    with pytest.warns(MCQRWarning, match=f"given for x1: a single {unit} decides it"):
        mcqr_dist.fit((x, y), out=tmp_path / "fit.json", **options)
    fit = mcqr_dist.load(tmp_path / "fit.json")
    assert fit.errors["withheld"] == [None, f"a single {unit} decides it", None]
    boots = [
        mcqr_dist.bootstrap((x, y), replicates=n, kind=kind, **options)
        for kind, n in (("refit", 6), ("multiplier", 199))
    ]
    for result in (fit, fit.with_intervals(kind="simultaneous"), *boots):
        for values in (result.std_error, result.ci_lower, result.ci_upper):
            assert np.isnan(values).tolist() == [[True, False]] * 2
        assert 0 < result.test("x2").p_value < 1
        with pytest.raises(InputError, match=rf"y1\[x1\] cannot be tested, because a single {unit} decides it"):
            result.test("x1, x2")


def test_a_panel_has_errors_for_all_but_its_unit_dummies():
    x, y, options = panel(np.random.default_rng(0), 4, units=12)
    assert np.isfinite(mcqr_dist.fit((x, y), **options).std_error[0]).tolist() == [True] * 5 + [False] * 11


def test_two_way_groups_are_the_same_from_every_kind_of_data(tmp_path):
    x, y, options = two_way(np.random.default_rng(0), 20, 10)
    (firm, year), formula = options["groups"], "y1 + y2 ~ x1 + x2"
    table = pd.DataFrame(np.c_[x, y], columns=["x1", "x2", "y1", "y2"]).assign(
        **{"firm": firm, "year": year, "a+b": firm}
    )
    table.to_csv(tmp_path / "t.csv", index=False)
    mcqr_dist.convert(table, tmp_path / "converted.zarr", formula=formula, groups="firm+year")
    store = zarr.open_group(write_store(tmp_path / "arrays.zarr", x, y))
    for name in ("firm", "year"):
        store.create_array(name, data=table[name].to_numpy())
    expected = mcqr_dist.fit((x, y), **options)
    for fit in (
        mcqr_dist.fit(tmp_path / "t.csv", formula, groups="firm + year"),
        mcqr_dist.fit(table, formula, groups="a+b+year"),
        mcqr_dist.fit(tmp_path / "converted.zarr"),
        mcqr_dist.fit(tmp_path / "arrays.zarr", groups="firm+year"),
    ):
        np.testing.assert_allclose(fit.std_error, expected.std_error, rtol=1e-6)
        assert "20 by 10 two-way groups" in fit.summary()
    assert zarr.open_group(tmp_path / "converted.zarr").attrs["mcqr_dist"]["format_version"] == 2
    assert mcqr_dist.fit(table, formula, groups="a+b").errors["dependence"] == "20 independent groups (a+b)"
    for groups, message in (
        ("firm,year", r"one row.*--groups A\+B"),
        ("firm+year+x1", "at most two"),
        ("firm+yr", "'yr'"),
    ):
        with pytest.raises(InputError, match=message):
            mcqr_dist.fit(table, formula, groups=groups)
