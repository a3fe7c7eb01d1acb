"""Each stage of a fit earns its place: these fail if it is switched off."""

from dataclasses import FrozenInstanceError

import numpy as np
import pytest
import zarr

import mcqr_dist
from mcqr_dist.api.fitting import opened
from mcqr_dist.data import stores
from mcqr_dist.execution import journal, runner
from mcqr_dist.model.problem import prepare
from mcqr_dist.options import fit_options
from mcqr_dist.progress import silent
from mcqr_dist.solvers import solve as solving
from mcqr_dist.solvers.solve import solve
from tests.oracles import exact_loss
from tests.support import draw


def passes(fit, stage):
    return sum(step["stage"] == stage for step in fit.history)


def test_samples_leave_few_passes_over_all_rows():
    fit = mcqr_dist.fit(draw(400_000, noise="pareto")[:2])
    assert passes(fit, "subsamples") > 0
    assert fit.passes <= 8


def test_the_first_prices_spare_newton_most_of_the_search():
    fit = mcqr_dist.fit(draw(1500, noise="pareto")[:2], keep_all_rows=True, tol=1)
    assert fit.passes <= 14


def test_narrowing_the_band_reaches_the_unsmoothed_optimum():
    x, y, _ = draw(400, noise="gaussian")
    u = np.random.default_rng(0).normal(size=(64, 2))
    fit, exact = (mcqr_dist.fit((x, y), reference=u, standardize=False, tol=tol) for tol in (0.02, 1e-6))
    assert (fit.stage, exact.stage) == ("prices", "blocks")
    assert exact_loss(x, y, exact.coef, u) <= exact_loss(x, y, fit.coef, u)
    assert np.abs(fit.coef - exact.coef).max() * np.sqrt(400) < 0.05  # the true standard error is about 1.2/√n


def test_blurring_crosses_the_gap_to_errors_that_are_kept():
    x, y, coef = draw(3000, d=4)
    y[::10] = -9999 + y[::10]
    fit = mcqr_dist.fit((x, y), keep_all_rows=True)
    assert fit.converged
    assert fit.passes < 80
    assert np.abs(fit.coef - coef).max() * np.sqrt(3000) < 8


def test_the_fit_is_about_as_accurate_as_least_squares_on_gaussian_noise():
    ours = linear = 0.0
    for seed in range(40):
        x, y, coef = draw(600, noise="gaussian", seed=seed)
        fit = mcqr_dist.fit((x, y))
        ours, linear = ours + np.sum((fit.coef - coef) ** 2), linear + np.sum((fit.least_squares[:, 1:] - coef) ** 2)
    assert ours < 1.1 * linear


def test_correlated_responses_are_whitened():
    x, y, _ = draw(20_000)  # spherical noise
    mixing = np.array([[1, 1], [1, 1.02]])
    turned = np.array(mcqr_dist.fit((x, y @ mixing.T)).transport["whitener"]) @ mixing
    assert np.linalg.cond(turned) < 1.05


@pytest.mark.parametrize("seed", range(4))
def test_rows_of_high_leverage_are_smoothed_so_that_a_rare_level_has_a_curvature(seed):
    rng = np.random.default_rng(seed)
    fit = mcqr_dist.fit((np.c_[rng.normal(size=30_000), np.arange(30_000) < 3], rng.normal(size=(30_000, 2))))
    assert fit.passes < 20
    assert fit.std_error[:, 1].max() < 10 / np.sqrt(3)


def test_two_rows_far_apart_give_their_level_an_error_of_about_their_distance():
    rng = np.random.default_rng(0)
    x, y = np.c_[rng.normal(size=300), np.arange(300) < 2], rng.normal(size=(300, 2))
    for angle in np.arange(8) * np.pi / 8:
        y[:2] = 6 * np.outer([1, -1], [np.cos(angle), np.sin(angle)])
        assert mcqr_dist.fit((x, y)).std_error[:, 1].max() < 60


def counting_reads(monkeypatch):
    reads, read = [], stores.Member.__getitem__
    monkeypatch.setattr(runner, "STREAMING_CACHE", 0)
    monkeypatch.setattr(
        stores.Member, "__getitem__", lambda own, rows: reads.append((own.name, rows.start)) or read(own, rows)
    )
    return lambda: reads.count(("X", 0))


def as_if_huge(monkeypatch):
    monkeypatch.setattr(solving, "_MANY_ROWS", 0)
    monkeypatch.setattr(solving, "_MANY_VALUES", 0)


@pytest.mark.parametrize("d", [1, 2, 5])
def test_the_intercept_and_the_errors_share_the_passes_over_a_huge_store(d, tmp_path, monkeypatch):
    x, y, coef = draw(3_000_000, d=d)  # nearly as many as sharing needs; with fewer, the errors' own noise passes 1%
    y += (y - x @ coef.T + 1) * np.tanh(x[:, :1]) / 2  # so that the slopes drag the intercept
    group = zarr.open_group(store := tmp_path / "data.zarr")
    for name, values in (("X", x), ("Y", y)):
        group.create_array(name, data=values, chunks=(100_000, values.shape[1]))
    reads = counting_reads(monkeypatch)
    plain, plain_reads = mcqr_dist.fit(store), reads()
    as_if_huge(monkeypatch)
    shared = mcqr_dist.fit(store)
    assert reads() - plain_reads <= plain_reads - 2
    assert np.abs((shared.estimates - plain.estimates) / plain.all_std_errors).max() < 0.05
    assert shared.all_std_errors == pytest.approx(plain.all_std_errors, rel=0.01)
    assert shared.r_squared == pytest.approx(plain.r_squared, abs=1e-4)
    assert (shared.converged, shared.n_set_aside) == (True, plain.n_set_aside)


@pytest.mark.parametrize("options", [{}, {"groups": np.arange(100_000) // 50}, {"serial": 5}])
def test_scores_that_were_taken_too_early_are_taken_again(options, monkeypatch):
    rng = np.random.default_rng(0)
    data = np.c_[rng.normal(size=100_000), np.arange(100_000) % 20_000 == 0], rng.standard_cauchy((100_000, 2))
    plain = mcqr_dist.fit(data, **options)
    as_if_huge(monkeypatch)
    assert mcqr_dist.fit(data, **options).all_std_errors == pytest.approx(plain.all_std_errors, rel=0.01)


@pytest.mark.parametrize("kind", ["gap", "two values", "codes", "weights"])
def test_shared_passes_give_the_same_fit_of_awkward_data(kind, monkeypatch, tmp_path):
    x, y, coef = draw(100_000, d=1)
    rng, options = np.random.default_rng(0), {}
    if kind == "gap":
        y = x @ coef.T + rng.choice([-1, 1], y.shape, p=[0.498, 0.502]) + rng.normal(size=y.shape) / 20
    elif kind == "two values":
        y = 1.0 * (y > 3)
    elif kind == "codes":
        y[::10], options = -9999, {"keep_all_rows": True}
    else:
        options = {"weights": rng.lognormal(size=len(y))}
    plain = mcqr_dist.fit((x, y), **options)
    as_if_huge(monkeypatch)
    monkeypatch.setattr(journal, "QUIET_SECONDS", 0)
    shared = mcqr_dist.fit((x, y), out=tmp_path / "fit.json", **options)
    assert shared.converged
    assert np.abs((shared.estimates - plain.estimates) / plain.all_std_errors).max() < 0.1
    assert shared.std_error == pytest.approx(plain.std_error, rel=0.02)


def test_a_problem_is_frozen_and_a_warm_start_needs_no_samples():
    with opened(draw(30_000)[:2], None, fit_options({}), silent) as dataset:
        problem = prepare(dataset, {})
        cold = solve(problem)
        warm = solve(problem, cold)
    with pytest.raises(FrozenInstanceError):
        problem.terms = []
    assert {step.stage for step in warm.history} == {"shared prices"}
    assert np.abs(warm.slopes - cold.slopes).max() * np.sqrt(30_000) < 0.05


@pytest.mark.parametrize(
    ("options", "status", "advice"),
    [({}, "converged", ""), ({"max_passes": 2}, "out of passes", "--max-passes")],
)
def test_a_fit_says_why_it_stopped(options, status, advice):
    fit = mcqr_dist.fit(draw(2000)[:2], **options)
    assert (fit.status, fit.converged) == (status, not advice)
    assert advice in " ".join(fit.notes)


def test_a_fit_reports_its_terms_and_smoothings():
    fit = mcqr_dist.fit(draw(2000, d=5)[:2])
    assert [(term["responses"], term["points"]) for term in fit.terms] == [
        (["y1", "y2"], 64),
        (["y3", "y4"], 64),
        (["y5"], 64),
    ]
    assert all(0 < term["smoothing"] < term["error_smoothing"] / 10 for term in fit.terms)


def test_a_full_disk_under_the_pass_cache_does_not_stop_a_fit(tmp_path, monkeypatch):
    tried = []

    def full(*arguments, **keywords):
        tried.append(arguments)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(journal, "QUIET_SECONDS", 0)
    monkeypatch.setattr(np, "savez", full)
    assert mcqr_dist.fit(draw(90_000)[:2], out=tmp_path / "fit.json").converged
    assert tried
    assert [path.name for path in tmp_path.iterdir()] == ["fit.json"]


def test_smoothing_leaves_no_bias_that_ten_million_rows_could_show():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (10**7, 1))
    y = rng.exponential(size=x.shape) * (1 + 0.9 * x)  # so that the slope depends on the loss
    fit, finer = (mcqr_dist.fit((x, y), tol=tol) for tol in (0.02, 0.004))
    assert fit.terms[0]["smoothing"] > 5 * finer.terms[0]["smoothing"]
    assert np.abs(fit.coef - finer.coef) < 0.03 * finer.std_error
