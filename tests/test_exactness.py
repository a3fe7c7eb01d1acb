import numpy as np
import pytest

import mcqr_dist
from tests.oracles import exact_loss, moment_in_standard_errors, paper_lp
from tests.support import apart, draw


@pytest.mark.parametrize("d", [1, 2, 3, 4])
@pytest.mark.parametrize(("n", "m"), [(60, 25), (40, 70), (50, 50)])
def test_fit_matches_the_papers_lp(d, n, m, tmp_path):
    x, y, _ = draw(n, 3, d, seed=n + d)
    x, u = x + [10, -3, 1000], np.random.default_rng(m).normal(0.2, 3, (m, d))
    np.save(tmp_path / "U.npy", u)
    fit = mcqr_dist.fit((x, y), reference=tmp_path / "U.npy", standardize=False, tol=1e-5)
    optimum = paper_lp(x, y, u)
    assert fit.converged
    assert fit.stage == "blocks"
    assert fit.loss == pytest.approx(optimum, rel=1e-7)
    assert exact_loss(x, y, fit.coef, u) == pytest.approx(optimum, rel=1e-7)


@pytest.mark.parametrize("responses", ["continuous", "integer"])
def test_shared_prices_reach_the_papers_lp_too(responses):
    x, y, _ = draw(1500, 2, 2, seed=4)
    y, u = y.round() if responses == "integer" else y, np.random.default_rng(0).normal(size=(20, 2))
    fit = mcqr_dist.fit((x, y), reference=u, standardize=False, tol=1e-5)
    assert (fit.stage, fit.converged) == ("prices", True)
    assert fit.loss == pytest.approx(paper_lp(x, y, u), rel=1e-7)


def test_one_transport_over_all_rows_confirms_a_large_fit():
    x, y, _ = draw(50_000, 7, 2, "pareto", seed=5)
    fit = mcqr_dist.fit((x, y), reference_size=64, keep_all_rows=True)
    whitener, points = np.array(fit.transport["whitener"]), np.array(fit.transport["terms"][0]["points"])
    assert fit.stage == "prices"
    assert moment_in_standard_errors(x, (y - x @ fit.coef.T) @ whitener.T, points).max() < 0.1


@pytest.mark.parametrize("n", [150, 4000])
def test_the_certificate_bounds_the_true_loss(n):
    x, y, _ = draw(n, seed=6)
    u = np.random.default_rng(1).normal(size=(40, 2))
    fit = mcqr_dist.fit((x, y), reference=u, standardize=False)
    loss = exact_loss(x, y, fit.coef, u)
    assert fit.certificate["moment_residual"] <= 0.02
    assert loss - 1e-9 <= fit.loss <= loss + fit.certificate["duality_gap"] + 1e-6


def test_blocks_agree_with_the_full_sample_fit():
    x, y, _ = draw(12_000, seed=7)
    full, blocks = mcqr_dist.fit((x, y)), mcqr_dist.fit((x, y), method="blocks")
    assert (blocks.stage, blocks.converged) == ("blocks", True)
    assert 0 < apart(full, blocks.coef) < 0.6
    assert blocks.loss < full.loss  # a block's best coupling is one of the whole sample's couplings


def test_the_intercept_is_the_spatial_median_of_the_standardised_residuals():
    x, y, _ = draw(20_000, noise="pareto", seed=8)
    fit = mcqr_dist.fit((x + 4, y), keep_all_rows=True)
    white = (y - fit.intercept - (x + 4) @ fit.coef.T) @ np.transpose(fit.transport["whitener"])
    signs = white / np.linalg.norm(white, axis=1, keepdims=True)
    assert np.abs(signs.mean(axis=0)).max() * np.sqrt(len(x)) < 0.05


@pytest.mark.parametrize("reference", ["gaussian", "iid-gaussian", "cube", "spherical"])
def test_every_reference_finds_the_slopes(reference):
    x, y, coef = draw(5000, seed=9)
    assert apart(mcqr_dist.fit((x, y), reference=reference, reference_size=100), coef) < 4


@pytest.mark.parametrize(("n", "method"), [(200, "auto"), (30_000, "auto"), (3000, "blocks")])
def test_a_fit_that_is_cut_short_says_so(n, method):
    with pytest.warns(mcqr_dist.MCQRWarning, match="did not converge"):
        fit = mcqr_dist.fit(draw(n)[:2], max_passes=2, method=method, tol=0.001)
    assert not fit.converged
    assert "NOT CONVERGED" in fit.summary()
