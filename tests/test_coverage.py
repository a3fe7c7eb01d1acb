"""Errors and intervals against the true spread of estimates over many data sets."""

import numpy as np
import pytest

import mcqr_dist
from benchmarks.designs import panel, unequal_groups
from mcqr_dist.inference import bread
from tests.support import draw

pytestmark = pytest.mark.filterwarnings("ignore::mcqr_dist.MCQRWarning")


def first_slopes(design, count, method=mcqr_dist.fit, **options):
    """The estimates, errors and coverage (count, d) of a slope whose truth is zero."""
    fits = []
    for seed in range(count):
        x, y, own = design(np.random.default_rng(seed))
        fits.append(method((x, y), **own, **options))
    return np.array([[fit.coef, fit.std_error, fit.ci_lower * fit.ci_upper < 0] for fit in fits])[..., 0].swapaxes(0, 1)


def rms(values):
    return np.sqrt(np.mean(values**2))


def test_a_two_period_panels_error_is_its_true_spread():
    coef, errors, _ = first_slopes(lambda rng: panel(rng, 2, units=20), 60)
    assert errors.mean() == pytest.approx(rms(coef), rel=0.2)  # the spread of 120 estimates is known to 7%


@pytest.mark.parametrize(
    ("method", "options"), [(mcqr_dist.fit, {}), (mcqr_dist.bootstrap, {"kind": "refit", "replicates": 8})]
)
def test_two_treated_groups_are_covered(method, options):
    *_, covers = first_slopes(lambda rng: unequal_groups(rng, 10, 2), 50, method, **options)
    assert covers.mean() >= 0.9


def test_small_blocks_cover_and_own_up_to_their_noise():
    found = []
    for seed in range(20):
        x, y, coef = draw(640, p=8, noise="pareto", seed=seed)
        fits = (mcqr_dist.fit((x, y), tol=0.1, **options) for options in ({"method": "blocks", "block_size": 32}, {}))
        found.append([[fit.coef - coef, fit.std_error, (fit.ci_lower < coef) & (coef < fit.ci_upper)] for fit in fits])
    (misses, errors, covers), (whole_misses, whole_errors, _) = np.moveaxis(found, 0, 2)
    assert 0.93 <= covers.mean() < 1
    assert rms(errors) / rms(whole_errors) == pytest.approx(rms(misses) / rms(whole_misses), rel=0.1)


def test_errors_allow_for_weights_that_were_learnt_from_a_long_tail(monkeypatch):
    """The truth is the spread of whole fits, screening and all, that each leave out one of twenty groups."""
    rng, groups = np.random.default_rng(0), np.arange(4000) % 20
    samples = [(x, x**2 * rng.lognormal(0, 1.5, x.shape)) for x in rng.lognormal(0, 0.7, (3, 4000, 1))]
    slopes = [[mcqr_dist.fit((x[groups != g], y[groups != g])).coef[0, 0] for g in range(20)] for x, y in samples]

    def shortfall():
        errors = [mcqr_dist.fit(sample, groups=groups).std_error[0, 0] for sample in samples]
        return abs(1 - rms(np.array(errors)) / rms(np.sqrt(19) * np.std(slopes, axis=1)))

    assert (corrected := shortfall()) < 0.2
    for switch in ("_FEW_FADING", "_LEAST_RESCALING"):
        with monkeypatch.context() as patch:
            patch.setattr(bread, switch, np.inf)
            assert shortfall() > corrected


def test_a_test_of_eighty_slopes_has_the_mean_of_its_reference():
    rng, everything = np.random.default_rng(0), ", ".join(f"x{j + 1}" for j in range(20))
    fits = (mcqr_dist.fit((rng.normal(size=(800, 20)), rng.normal(size=(800, 4)))) for _ in range(12))
    assert np.mean([fit.test(everything).statistic for fit in fits]) == pytest.approx(1, abs=0.14)  # 3 standard errors
