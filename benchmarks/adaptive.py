"""The learnt reference: its error beside the best of the other methods, its intervals, its test and its time."""

from itertools import product

import numpy as np
from scipy.optimize import isotonic_regression

import mcqr_dist
from benchmarks.common import header, row, target, timed
from benchmarks.studies import study
from mcqr_dist.data.simulation import Design

TOL = 0.1  # standard errors, which adds at most 1% to a squared error
NOISES = ("gaussian", "t5", "t2", "cauchy", "laplace", "uniform", "pareto", "lognormal", "banana", "two-scale")
FREEDOM = {"t5": 5, "t2": 2, "cauchy": 1}
# Rows: the covariates, the share of the repetitions, and how far above the best other method the error may be.
SIZES = {200: (5, 1, 1.15), 2000: (10, 0.5, 1.07), 100_000: (20, 0.05, 1.07)}
ASM = {"gaussian": 1.0, "t2": 1.71, "cauchy": 2.37, "pareto": 0.043, "lognormal": 0.22}  # R's asm, at 1,000 rows


def draw(n, p, d, noise, seed):
    """Independent standard covariates and noise. The slopes are zero, which costs these methods nothing."""
    rng = np.random.default_rng([seed, n, d])
    x, normal = rng.standard_normal((n, p)), rng.standard_normal((n, d))
    if noise in FREEDOM:
        return x, normal / np.sqrt(rng.chisquare(FREEDOM[noise], (n, 1)) / FREEDOM[noise])
    match noise:
        case "laplace":
            return x, rng.laplace(size=(n, d))
        case "uniform":
            return x, rng.uniform(-np.sqrt(3), np.sqrt(3), (n, d))
        case "lognormal":
            return x, np.exp(normal)
        case "two-scale":
            return x, normal * rng.choice([1, 5], (n, 1))
    design = Design(1, d, noise, seed=seed)
    own_x, y = design.draw(n)
    return x, y - own_x @ design.coef.T


def judged(fit):
    """The share of the intervals that cover, whether the test rejects at 5%, and whether the fit converged."""
    return [np.mean((fit.ci_lower <= 0) & (fit.ci_upper >= 0)), fit.adaptive["p_value"] < 0.05, fit.converged]


def against_all(n, p, d, noise, seed):
    """n × the squared errors of the Gaussian reference, the three rivals and the adaptive fit; then `judged`."""
    found = mcqr_dist.compare(draw(n, p, d, noise, seed), tol=TOL)
    return [*(n * np.mean(coef**2) for coef in found.coef.values()), *judged(found.adaptive)]


def alone(n, p, d, noise, spread, seed):
    """n × the squared errors of the Gaussian reference and the adaptive fit; the first slope's t; then `judged`."""
    x, y = draw(n, p, d, noise, seed)
    fit = mcqr_dist.fit((x, y * np.exp(spread * x[:, :1])), reference="adaptive", tol=TOL)
    errors = (n * np.mean(np.square(coef)) for coef in (fit.adaptive["gaussian_coef"], fit.coef))
    return [*errors, np.mean(fit.coef[:, 0] / fit.std_error[:, 0]), *judged(fit)]


def reordered(n, d, noise, seed):
    x, y = draw(n, 5, d, noise, seed)
    fit, other = (mcqr_dist.fit((x[at], y[at]), reference="adaptive") for at in (slice(None), np.argsort(y[:, 0])))
    return np.max(np.abs(fit.coef - other.coef) / fit.std_error)


def bounds(d, freedom):
    """n × the least variance under multivariate t noise: of any estimator, and of one that minimises a convex loss.

    The best convex score is the isotonic regression of the true one on the radius.
    """
    radii = np.geomspace(1e-4, 1e6, 100_000)
    mass = radii**d * (1 + radii**2 / freedom) ** (-(freedom + d) / 2)
    score = isotonic_regression((freedom + d) * radii / (freedom + radii**2), weights=mass).x
    return (freedom + d + 2) / (freedom + d), d / np.average(score**2, weights=mass)


def covers(what, shares):
    target(f"{what}: lowest coverage", 100 * min(shares), min(shares) >= 0.93)
    target(f"{what}: highest coverage", 100 * max(shares), max(shares) <= 0.98)


def errors_against_all(repeat, n):
    (p, share, limit), ratios, checks = SIZES[n], [], []
    header(f"{n:,} rows", "d", "Gaussian", "CQR", "spatial", "least squares", "adaptive", "ratio", "±", "covers, %")
    for noise, d in product(NOISES, (1, 2, 4, 8)):
        if (noise, d) == ("banana", 1):
            continue
        found = repeat(against_all, n, p, d, noise, share=share / np.sqrt(d))
        means = found.mean(axis=0)
        best = means[:4].argmin()
        ratios.append(ratio := means[4] / means[best])
        doubt = np.std(found[:, 4] - ratio * found[:, best], ddof=1) / means[best] / np.sqrt(len(found))
        checks.append(means[5:])
        row(noise, d, *map(float, (*means[:5], ratio, doubt, 100 * means[5])))
    covered, rejected, converged = np.transpose(checks)
    target("largest error against the best other method's", max(ratios), max(ratios) <= limit)
    covers("by case", covered)
    target("share of fits that the test rejects at 5%", rejected.mean(), rejected.mean() <= 0.06)
    target("share of fits that converged", converged.mean(), converged.min() == 1)


def errors_against_bounds(repeat):
    print()
    for noise in ("t2", "cauchy"):
        error, (least, convex) = repeat(alone, 2000, 10, 2, noise, 0).mean(axis=0)[1], bounds(2, FREEDOM[noise])
        target(f"{noise}, d = 2: against the Cramér–Rao bound of {least:.2f}", error / least, error <= 1.07 * least)
        target(f"{noise}, d = 2: against the convex bound of {convex:.2f}", error / convex, error <= 1.07 * convex)
    for noise in ("pareto", "lognormal"):
        gaussian, error = repeat(alone, 2000, 10, 2, noise, 0).mean(axis=0)[:2]
        target(f"{noise}, d = 2: against the Gaussian reference", error / gaussian, error <= gaussian / 2)
    for noise, theirs in ASM.items():
        errors = repeat(alone, 1000, 5, 1, noise, 0, share=3)[:, 1]
        doubt = errors.std() / np.sqrt(len(errors))
        target(f"{noise}, d = 1: asm has {theirs}; ours, ± {doubt:.2g}", errors.mean(), errors.mean() <= 1.07 * theirs)


def spreading_noise(repeat):
    header("spread exp(x/2)", "rows", "d", "Gaussian", "adaptive", "mean t of that slope", "covers, %", "rejects, %")
    covered = []
    for noise, n, d in product(("gaussian", "t2", "uniform"), (200, 2000), (1, 2, 4)):
        means = repeat(alone, n, 5, d, noise, 0.5, share=1 / np.sqrt(d)).mean(axis=0)
        covered.append(means[3])
        row(noise, n, d, *map(float, (*means[:3], *100 * means[3:5])))
    covers("spreading noise", covered)


def row_order(repeat):
    moves = [repeat(reordered, 70_000, d, noise, share=0).max() for noise, d in product(NOISES, (2, 4))]
    target("largest move of a slope when the rows are sorted, in standard errors", max(moves), max(moves) < 0.1)


def timings():
    header("a million rows", "d", "default, s", "adaptive, s", "ratio")
    ratios = []
    for noise, d in product(("t2", "pareto"), (1, 2, 4, 8)):
        data = draw(10**6, 7, d, noise, 0)
        default = timed(lambda data=data: mcqr_dist.fit(data))[0]
        adaptive = timed(lambda data=data: mcqr_dist.fit(data, reference="adaptive"))[0]
        ratios.append(adaptive / default)
        row(noise, d, default, adaptive, ratios[-1])
    target("largest time against the default fit's", max(ratios), max(ratios) <= 2)


if __name__ == "__main__":
    with study(__doc__, 400) as repeat:
        for n in SIZES:
            errors_against_all(repeat, n)
        errors_against_bounds(repeat)
        spreading_noise(repeat)
        row_order(repeat)
    timings()
