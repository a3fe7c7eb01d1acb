"""What screening gains on spoiled rows, what it costs on clean ones, and whether intervals still hold.

Errors are squared errors of the slopes, summed over data sets before they are divided.
"""

from itertools import product

import numpy as np

import mcqr_dist
from benchmarks.common import header, row, target, timed
from benchmarks.peers import in_r
from benchmarks.studies import study
from mcqr_dist.data.simulation import Design

FAULTS = ("typos", "wrong unit", "codes in x", "codes in y", "far cluster 5%", "far cluster 25%")
SHAPES = {100: ((1, 2), (2, 5), (8, 5)), 2000: ((1, 2), (2, 5), (8, 5), (2, 50)), 10**6: ((2, 5),)}  # rows: (d, p)
NOISES = ("gaussian", "t2", "pareto", "banana")
COVARIATES = ("gaussian", "lognormal", "mostly zero", "dummies")
TIES = ("two values", "rounded", "a third zeros")


def clean(n, d, p, noise, covariates, seed):
    """X, Y and the true slopes, which are near 1 in size: larger ones make errors in x easier to see."""
    rng, design = np.random.default_rng(seed), Design(p, d, noise, seed=seed)
    x, y = design.draw(n)
    errors, truth = y - x @ design.coef.T, rng.choice([-1, 1], (d, p)) * rng.uniform(0.7, 1.5, (d, p))
    x = {
        "gaussian": x + 5,
        "lognormal": np.exp(x),
        "mostly zero": np.exp(x) * (rng.random((n, p)) < 0.15),
        "dummies": (x > np.linspace(0, 2, p)).astype(float),
    }[covariates]
    return x, x @ truth.T + errors, truth


def spoil(x, y, fault, seed):
    """Spoil some rows in place, and return which are still clean."""
    rng, (n, p) = np.random.default_rng([seed, 1]), x.shape
    share = {"typos": 0.02, "wrong unit": 0.01, "far cluster 5%": 0.05, "far cluster 25%": 0.25}.get(fault, 0.1)
    bad = rng.choice(n, round(share * n), replace=False)
    if fault == "typos":  # a slipped decimal point, in any covariate
        x[bad, rng.integers(p, size=len(bad))] *= 10
    elif fault == "wrong unit":
        x[bad, 0] *= 1000
    elif fault == "codes in x":
        x[bad, rng.integers(p, size=len(bad))] = -9999
    elif fault == "codes in y":
        y[bad, rng.integers(y.shape[1], size=len(bad))] = -9999
    else:  # tight, ten deviations out in every covariate, and twenty off the fit
        plane = np.linalg.lstsq(np.c_[np.ones(n), x], y)[0]
        x[bad] = 15 + 0.3 * rng.normal(size=(len(bad), p))
        y[bad] = plane[0] + x[bad] @ plane[1:] - 20 + 0.3 * rng.normal(size=y[bad].shape)
    return ~np.isin(np.arange(n), bad)


def error(coef, truth):
    return float(np.sum((coef - truth) ** 2))


def covered(fit, truth):
    """Among the intervals that are given."""
    return np.mean(((fit.ci_lower <= truth) & (truth <= fit.ci_upper))[np.isfinite(fit.std_error)])


def spoiled_trial(n, d, p, fault, seed):
    x, y, truth = clean(n, d, p, "gaussian", "gaussian", seed)
    good = spoil(x, y, fault, seed)
    fit, told = mcqr_dist.fit((x, y)), mcqr_dist.fit((x[good], y[good]), keep_all_rows=True)
    return error(fit.coef, truth), error(told.coef, truth), covered(fit, truth)


def lmrob_trial(n, d, p, fault, seed):
    x, y, truth = clean(n, d, p, "gaussian", "gaussian", seed)
    good = spoil(x, y, fault, seed)
    told = mcqr_dist.fit((x[good], y[good]), keep_all_rows=True)
    return error(in_r("lmrob", x, y, 1)[1], truth), error(told.coef, truth)


def clean_trial(n, noise, covariates, seed):
    x, y, truth = clean(n, 2, 5, noise, covariates, seed)
    fit, kept = mcqr_dist.fit((x, y)), mcqr_dist.fit((x, y), keep_all_rows=True)
    return error(fit.coef, truth), error(kept.coef, truth), covered(fit, truth), fit.n_set_aside / n


def tied_trial(n, kind, seed):
    """The estimate's distance from the truth in standard errors. The zeros have no effect on them to miss."""
    rng = np.random.default_rng(seed)
    x = rng.random(n) if kind == "two values" else rng.integers(0, 2, n).astype(float)
    y, truth = {
        "two values": (rng.random(n) < 0.3 + 0.4 * x, 0.4),
        "rounded": (np.round(0.3 * x + rng.normal(0, 0.5, n)), 0.3),
        "a third zeros": (rng.lognormal(size=n) * (rng.random(n) < 2 / 3), 0.0),
    }[kind]
    fit = mcqr_dist.fit((x[:, None], y.astype(float)))
    return (fit.coef[0, 0] - truth) / fit.std_error[0, 0], covered(fit, truth)


def accuracy(repeat):
    header("rows", "d", "p", "fault", "data sets", "error over a fit told the clean rows", "lmrob's", "covers")
    ratios, coverage = [], []
    for n, fault in product(SHAPES, FAULTS):
        for d, p in SHAPES[n]:
            trials = repeat(spoiled_trial, n, d, p, fault, share=0.03 if n > 2000 else 1 if d * p < 40 else 0.25)
            ours, told, covers = trials.mean(axis=0)
            peer = (
                np.divide(*repeat(lmrob_trial, n, d, p, fault, share=0.05).mean(axis=0))
                if (d, p) == (2, 5) and n <= 2000
                else ""
            )
            ratios.append(ours / told)
            coverage += [100 * covers] * (n <= 2000)
            row(f"{n:,}", d, p, fault, len(trials), ratios[-1], peer, 100 * covers)
    target("largest error over a fit told the clean rows, at most 1.25", max(ratios), max(ratios) <= 1.25)

    header("rows", "noise", "covariates", "data sets", "error over --keep-all-rows", "covers", "% set aside")
    ratios = []
    for n, noise, covariates in product((200, 2000), NOISES, COVARIATES):
        ours, kept, covers, aside = (trials := repeat(clean_trial, n, noise, covariates)).mean(axis=0)
        ratios.append(ours / kept)
        coverage.append(100 * covers)
        row(f"{n:,}", noise, covariates, len(trials), ratios[-1], coverage[-1], 100 * aside)
    target("largest error over --keep-all-rows, at most 1.03", max(ratios), max(ratios) <= 1.03)
    target("lowest coverage, at least 93", min(coverage), min(coverage) >= 93)
    target("highest coverage, at most 98", max(coverage), max(coverage) <= 98)

    header("rows", "response", "data sets", "bias in standard errors", "covers")
    for n, kind in product((500, 20_000), TIES):
        bias, covers = (trials := repeat(tied_trial, n, kind, share=2)).mean(axis=0)
        row(f"{n:,}", kind, len(trials), bias, 100 * covers)


def speed():
    header("1,000,000 rows, d = 2, p = 7", "seconds", "lmrob's", "times as fast")
    for fault in (None, "codes in x"):
        x, y, _ = clean(10**6, 2, 7, "t2", "gaussian", 2027)
        if fault:
            spoil(x, y, fault, 2027)
        ours, theirs = timed(lambda data=(x, y): mcqr_dist.fit(data), 5)[0], in_r("lmrob", x, y, 1)[0]
        row("10% spoiled" if fault else "clean", ours, theirs, theirs / ours)
        target("at least 30 times as fast as lmrob", theirs / ours, theirs >= 30 * ours)


if __name__ == "__main__":
    speed()
    with study(__doc__, 200) as repeat:
        accuracy(repeat)
