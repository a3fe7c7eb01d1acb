"""How well `--select` chooses, whether `--always` intervals hold, and its time and memory beside R's glmnet.

Neighbouring covariates are correlated at 0.5. Eight of them, anywhere, have slopes of either sign from 0.7 to 1.5.
Errors are squared errors of the slopes, summed over data sets before they are divided.
"""

import subprocess
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import zarr
from scipy.signal import lfilter

import mcqr_dist
from benchmarks.common import header, measured, row, target, timed
from benchmarks.studies import study
from mcqr_dist.data.simulation import Design

ACTIVE = 8
NOISES = ("gaussian", "t2", "pareto", "shifted", "cauchy")
SHAPES = list(product((200, 1000), (1000, 10_000), (1, 3, 8)))
NULLS = ("gaussian", "cauchy", "shifted", "heteroskedastic", "grouped", "serial")

GLMNET = """
arguments <- commandArgs(trailingOnly = TRUE)
values <- matrix(readBin(arguments[1], "double", 1000 * 10002), 1000)
suppressMessages(library(glmnet))
x <- values[, 1:10000]
y <- values[, 10001:10002]
cat(median(replicate(3, system.time(cv.glmnet(x, y, family = "mgaussian", nfolds = 5))[["elapsed"]])))
"""


def covariates(rng, n, p):
    white = rng.standard_normal((n, p))
    white[:, 0] /= np.sqrt(0.75)
    return lfilter([np.sqrt(0.75)], [1, -0.5], white)


def slopes(rng, p, d):
    truth = np.zeros((d, p))
    truth[:, rng.choice(p, ACTIVE, replace=False)] = rng.choice([-1, 1], (d, ACTIVE)) * rng.uniform(
        0.7, 1.5, (d, ACTIVE)
    )
    return truth


def noise(rng, n, d, kind):
    if kind == "cauchy":
        return rng.standard_normal((n, d)) / np.abs(rng.standard_normal((n, 1)))
    name, share = ("gaussian-mix", 0.2) if kind == "shifted" else (kind, None)
    design = Design(1, d, name, share, int(rng.integers(2**32)))
    x, y = design.draw(n)
    return y - x @ design.coef.T


def draw(n, p, d, kind, seed):
    rng = np.random.default_rng(seed)
    x, truth = covariates(rng, n, p), slopes(rng, p, d)
    return x, x @ truth.T + noise(rng, n, d, kind), truth


def accuracy(n, p, d, kind, seed):
    """False and missed covariates, and the errors of the selected fit and of one that is told the true columns."""
    x, y, truth = draw(n, p, d, kind, seed)
    active, coef = truth.any(axis=0), mcqr_dist.fit((x, y), select=True).coef
    told, chosen = mcqr_dist.fit((x[:, active], y)).coef, coef.any(axis=0)
    errors = np.sum((coef - truth) ** 2), np.sum((told - truth[:, active]) ** 2)
    return np.sum(chosen & ~active), np.sum(active & ~chosen), *errors


def lasso_error(n, p, d, kind, seed):
    from sklearn.linear_model import MultiTaskLassoCV

    x, y, truth = draw(n, p, d, kind, seed)
    return np.sum((MultiTaskLassoCV(alphas=20, eps=0.02, tol=1e-3).fit(x, y).coef_ - truth) ** 2)


def chooses_on_noise(n, p, d, kind, seed):
    rng, options = np.random.default_rng(seed), {}
    x, y = covariates(rng, n, p), noise(rng, n, d, kind if kind in NOISES else "t2")
    if kind == "heteroskedastic":
        y *= np.exp(x[:, :1])
    elif kind == "grouped":
        options["groups"] = groups = np.arange(n) // 5
        x, y = x + covariates(rng, n, p)[groups], y + 2 * rng.standard_normal((n, d))[groups]
    elif kind == "serial":
        options["serial"] = 10
        x, y = (lfilter([1], [1, -0.6], values, axis=0) for values in (x, y))
    return bool(mcqr_dist.fit((x, y), select=True, **options).selected)


def covers(n, p, d, kind, treatment, seed):
    """The share of responses whose interval holds the slope of x1, which follows four active and four weak columns."""
    rng = np.random.default_rng(seed)
    x, truth = covariates(rng, n, p), np.zeros((d, p))
    truth[:, 1:] = slopes(rng, p - 1, d)
    weak = rng.choice(np.flatnonzero(~truth.any(axis=0))[1:], 4, replace=False)
    confounders = np.r_[np.flatnonzero(truth.any(axis=0))[:4], weak[: 4 * (treatment == "continuous")]]
    x[:, 0] = 0.7 * x[:, confounders].sum(axis=1) + rng.standard_normal(n)
    if treatment == "binary":
        x[:, 0] = x[:, 0] > 0
    else:
        truth[:, weak] = 0.15  # too weak to be chosen for the responses' sake, and enough to bias x1
    truth[:, 0] = 0.5
    fit = mcqr_dist.fit((x, x @ truth.T + noise(rng, n, d, kind)), select=True, always=["x1"])
    return np.mean((fit.ci_lower[:, 0] <= 0.5) & (fit.ci_upper[:, 0] >= 0.5))


def choices(repeat):
    header("n", "p", "d", "noise", "false", "missed", "error", "over true columns", "over MultiTaskLassoCV")
    found = []
    for (n, p, d), kind in product(SHAPES, NOISES):
        false, missed, error, told = repeat(accuracy, n, p, d, kind).mean(axis=0)
        lasso = np.median(repeat(lasso_error, n, p, d, kind, share=0.03))
        row(n, p, d, kind, false, missed, error, error / told, error / lasso)
        found.append((false, 0 if kind == "cauchy" else error / told, error / lasso))
    false, over_told, over_lasso = np.max(found, axis=0)
    target("most false covariates a fit, under 1", false, false < 1)
    target("largest error over that of the true columns, at most 2", over_told, over_told <= 2)
    target("largest error over MultiTaskLassoCV's, under 0.5", over_lasso, over_lasso < 0.5)


def pure_noise(repeat):
    header("n", "p", "d", *NULLS)
    shares = np.array([[repeat(chooses_on_noise, *shape, kind).mean() for kind in NULLS] for shape in SHAPES])
    for shape, own in zip(SHAPES, shares, strict=True):
        row(*shape, *own)
    worst = shares.mean(axis=0).max()
    target("largest share of fits that choose on one kind of noise, at most 0.15", worst, worst <= 0.15)


def intervals(repeat):
    header("n", "d", "noise", "x1", "covered")
    shares = []
    for (n, d), kind, treatment in product(((200, 3), (1000, 1)), ("gaussian", "t2"), ("continuous", "binary")):
        shares.append(repeat(covers, n, 1000, d, kind, treatment, share=4).mean())
        row(n, d, kind, treatment, shares[-1])
    target("least coverage, at least 0.92", min(shares), min(shares) >= 0.92)
    target("most coverage, at most 0.98", max(shares), max(shares) <= 0.98)


def timing():
    x, y, _ = draw(1000, 10_000, 2, "t2", 0)
    seconds = timed(lambda: mcqr_dist.fit((x, y), select=True))[0]
    with TemporaryDirectory() as folder:
        np.hstack([x, y]).T.tofile(path := Path(folder) / "values")
        rival = float(
            subprocess.run(["Rscript", "-", path], input=GLMNET, capture_output=True, text=True, check=True).stdout
        )
    header("--select, seconds", "cv.glmnet, seconds")
    row(seconds, rival)
    target("time over cv.glmnet's, at most 0.25", seconds / rival, seconds <= rival / 4)


def large_store(n=200_000, p=5000, chunk=1000):
    """The store is of single precision, and takes 4 GB of the temporary folder."""
    rng = np.random.default_rng(0)
    truth = slopes(rng, p, 2)
    with TemporaryDirectory() as folder:
        group = zarr.create_group(store := Path(folder) / "wide.zarr")
        xs = group.create_array("X", shape=(n, p), chunks=(chunk, p), dtype="float32", compressors=None)
        ys = group.create_array("Y", shape=(n, 2), chunks=(chunk, 2), dtype="float64")
        for start in range(0, n, chunk):
            xs[start : start + chunk] = x = covariates(rng, chunk, p)
            ys[start : start + chunk] = x @ truth.T + noise(rng, chunk, 2, "t2")
        seconds, peak = measured("fit", store, "--select", "--out", out := Path(folder) / "fit.json")
        chosen, active = mcqr_dist.load(out).coef.any(axis=0), truth.any(axis=0)
    header("n", "p", "seconds", "peak GB", "false", "missed")
    row(n, p, seconds, peak / 1e9, np.sum(chosen & ~active), np.sum(active & ~chosen))
    target("peak GB, under 2", peak / 1e9, peak < 2e9)


if __name__ == "__main__":
    if sys.argv[1:] == ["timing"]:
        timing()
        large_store()
    else:
        with study(__doc__, 100) as repeat:
            choices(repeat)
            pure_noise(repeat)
            intervals(repeat)
