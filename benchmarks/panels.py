"""Absorbed effects: bias, coverage and efficiency on panels, the time beside fixest, and the memory of a large store.

    python -m benchmarks.panels [--repetitions N]
    FIXEST_RSCRIPT=/path/to/Rscript python -m benchmarks.panels time
    python -m benchmarks.panels memory

Errors are squared errors of the slopes, summed over data sets before they are divided.
"""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import mcqr_dist
from benchmarks.common import header, measured, row, target, timed
from benchmarks.studies import study

ROWS, YEARS = 2000, 20
FORMULA = "y1 + y2 ~ x1 + x2 + x3 | firm + year"
SLOPES = np.array([[1.0, -1.0, 0.7, 0.3, 0.0, -0.5, 1.2], [0.8, 1.2, -1.0, 0.0, 0.5, 0.2, -0.7]])
NOISES = ("gaussian", "t2", "pareto", "spread follows x")

FEOLS = """
suppressMessages(library(fixest))
arguments <- commandArgs(TRUE)
setFixest_nthreads(0)
setFixest_notes(FALSE)
table <- as.data.frame(matrix(readBin(arguments[1], "double", file.size(arguments[1]) / 8), ncol = 11, byrow = TRUE))
names(table) <- c("y1", "y2", paste0("x", 1:7), "firm", "year")
table$firm <- as.integer(table$firm)
table$year <- as.integer(table$year)
fit <- function() feols(c(y1, y2) ~ x1 + x2 + x3 + x4 + x5 + x6 + x7 | firm + year, table, cluster = ~firm)
cat(median(replicate(5, system.time(fit())[["elapsed"]])))
"""


def table(firm, year, p, noise, rng, effects=None):
    """Two responses, and covariates that are correlated with both sets of effects."""
    n = len(firm)
    own, common = effects or (rng.normal(size=(2, codes.max() + 1)) for codes in (firm, year))
    x = rng.normal(size=(p, n)) + own[0, firm] + common[0, year] / 2
    errors = np.array([[1, 0], [0.5, 0.87]]) @ rng.normal(size=(2, n))
    if noise == "t2":
        errors /= np.sqrt(rng.chisquare(2, n) / 2)
    elif noise == "pareto":
        errors = rng.pareto(2, (2, n))
    elif noise == "spread follows x":
        errors *= np.exp(x[0] / 3)
    y = SLOPES[:, :p] @ x + 3 * own[:, firm] + common[:, year] + errors
    columns = {"y1": y[0], "y2": y[1]} | {f"x{at + 1}": values for at, values in enumerate(x)}
    return pd.DataFrame(columns | {"firm": firm, "year": year})


def panel(size, balanced, noise, rng):
    """Unbalanced firms have two rows and a geometric number more, and `size` + 1 on average."""
    sizes = np.full(ROWS // size, size) if balanced else 1 + rng.geometric(1 / size, ROWS // (size + 1))
    firm = np.repeat(np.arange(len(sizes)), sizes)
    year = np.arange(len(firm)) % size if balanced else rng.integers(YEARS, size=len(firm))
    return table(firm, year, 3, noise, rng)


def workers_and_firms(n_workers, n_firms, movers, noise, rng):
    """Five years of each worker. The firms form a ring, and a mover goes to a neighbour."""
    worker, moved = np.repeat(np.arange(n_workers), 5), rng.random(n_workers) < movers
    after = np.tile(np.arange(5), n_workers) >= rng.integers(1, 5, n_workers)[worker]
    firm = (rng.integers(n_firms, size=n_workers)[worker] + (moved[worker] & after)) % n_firms
    return table(worker, firm, 3, noise, rng).rename(columns={"firm": "worker", "year": "firm"})


def spoiled(data, fault, rng):
    """5% of the rows get a missing-value code or a slipped decimal point, in one column each."""
    data, bad = data.copy(), rng.choice(len(data), len(data) // 20, replace=False)
    names = ["x1", "x2", "x3"] if fault.endswith("x") else ["y1", "y2"]
    for name, rows in zip(names, np.array_split(bad, len(names)), strict=True):
        data.loc[rows, name] = -9999 if fault.startswith("codes") else 10 * (data.loc[rows, name] + 5) - 5
    return data


def outcome(fit):
    """For each slope: its error, that of within least squares, its standard error, and whether it was covered."""
    truth = SLOPES[:, :3]
    covered = (fit.ci_lower <= truth) & (truth <= fit.ci_upper) & fit.converged
    return np.array([fit.coef - truth, fit.least_squares[:, 1:] - truth, fit.std_error, covered]).reshape(4, -1)


def clean_trial(size, balanced, noise, seed):
    return outcome(mcqr_dist.fit(panel(size, balanced, noise, np.random.default_rng(seed)), FORMULA))


def spoiled_trial(size, fault, seed):
    data = panel(size, True, "gaussian", rng := np.random.default_rng(seed))
    return [np.sum(outcome(mcqr_dist.fit(rows, FORMULA))[0] ** 2) for rows in (spoiled(data, fault, rng), data)]


def weak_trial(noise, seed):
    data = workers_and_firms(600, 100, 0.3, noise, np.random.default_rng(seed))
    return outcome(mcqr_dist.fit(data, "y1 + y2 ~ x1 + x2 + x3 | worker + firm"))


def summarised(outcomes):
    """The largest and the root-mean-square bias in standard errors, the coverage, and the error over least squares'."""
    errors, linear, std_errors, covered = outcomes.transpose(1, 0, 2)
    bias = errors.mean(axis=0) / std_errors.mean(axis=0)
    return np.abs(bias).max(), np.sqrt(np.mean(bias**2)), covered.mean(), np.sum(errors**2) / np.sum(linear**2)


def accuracy(repeat):
    header("rows a level", "balanced", "noise", "largest bias", "typical bias", "coverage", "error over least squares'")
    found = {}
    for case in product((2, 4, 20), (True, False), NOISES):
        found[case] = summarised(outcomes := repeat(clean_trial, *case))
        row(*case, *found[case])
    for noise in NOISES[:2]:
        row("workers and firms", False, noise, *summarised(repeat(weak_trial, noise)))
    chance = 1 / len(outcomes)
    bias = np.sqrt(max(max(figures[1] for figures in found.values()) ** 2 - chance, 0))
    target(f"worst typical bias, net of the {np.sqrt(chance):.2g} that chance gives, under 0.1", bias, bias < 0.1)
    least, most = (pick(figures[2] for figures in found.values()) for pick in (min, max))
    target("least coverage at least 0.93", least, least >= 0.93)
    target("most coverage at most 0.98", most, most <= 0.98)
    worst = max(figures[3] for case, figures in found.items() if case[2] == "gaussian")
    target("Gaussian error within 1.1 of least squares'", worst, worst <= 1.1)
    worst = max(figures[3] for case, figures in found.items() if case[2] == "t2" and case[0] >= 4)
    target("t2 error under a third of least squares'", worst, worst < 1 / 3)


def gross_errors(repeat):
    header("rows a level", "5% of the rows have", "error over that of the clean data")
    worst = 0.0
    for case in product((2, 4, 20), ("codes in x", "typos in x", "codes in y", "typos in y")):
        ratio = np.divide(*repeat(spoiled_trial, *case, share=0.25).sum(axis=0))
        worst = max(worst, ratio)
        row(*case, ratio)
    target("gross errors at most double the error", worst, worst <= 2)


def large_table(n, n_firms, seed=0, effects=None):
    """The rows are in random order."""
    rng = np.random.default_rng(seed)
    return table(rng.integers(n_firms, size=n), rng.integers(1000, size=n), 7, "t2", rng, effects)


LARGE_FORMULA = "y1 + y2 ~ x1 + x2 + x3 + x4 + x5 + x6 + x7 | firm + year"


def times():
    data = large_table(10**6, 100_000)
    ours, fit = timed(lambda: mcqr_dist.fit(data, LARGE_FORMULA), 5)
    with TemporaryDirectory() as folder:
        np.ascontiguousarray(data.to_numpy(float)).tofile(path := Path(folder) / "table")
        (script := Path(folder) / "feols.R").write_text(FEOLS)
        theirs = float(subprocess.check_output([os.environ.get("FIXEST_RSCRIPT", "Rscript"), script, path]))
    weak = workers_and_firms(200_000, 10_000, 0.1, "t2", np.random.default_rng(0))
    slow, chained = timed(lambda: mcqr_dist.fit(weak, "y1 + y2 ~ x1 + x2 + x3 | worker + firm"), 1)
    header("a million rows", "seconds", "converged")
    row("100,000 and 1,000 levels", ours, fit.converged)
    row("the same by fixest's feols", theirs, "")
    row("200,000 workers in a ring of 10,000 firms", slow, chained.converged)
    target("time over feols's at most 2.5", ours / theirs, ours <= 2.5 * theirs)


def memory(n_parts=20):
    with TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(1)
        effects = rng.normal(size=(2, 10**6)), rng.normal(size=(2, 1000))
        (folder / "table").mkdir()
        for part in range(n_parts):
            large_table(10**6, 10**6, part, effects).to_parquet(folder / "table" / f"{part:02}.parquet")
        header("2e7 rows, a million levels", "seconds", "peak GB")
        runs = {
            "convert": ("convert", folder / "table", folder / "store.zarr", "--formula", LARGE_FORMULA),
            "fit": ("fit", folder / "store.zarr", "--out", folder / "alone.json"),
            "fit on two workers": ("fit", folder / "store.zarr", "--workers", 2, "--out", folder / "two.json"),
        }
        peaks = {}
        for label, arguments in runs.items():
            seconds, peaks[label] = measured(*arguments)
            row(label, seconds, peaks[label] / 1e9)
        seconds, alone = timed(lambda: mcqr_dist.load(folder / "alone.json"), 1)
        row("load the fit", seconds, "")
        two = mcqr_dist.load(folder / "two.json")
    target("peak GB of the fit under 2", peaks["fit"] / 1e9, peaks["fit"] < 2e9)
    gap = max(np.abs(getattr(alone, name) - getattr(two, name)).max() for name in ("coef", "std_error"))
    target("difference on two workers of 0", gap, gap == 0 and alone.absorbed == two.absorbed)


if __name__ == "__main__":
    if sys.argv[1:] in (["time"], ["memory"]):
        (times if sys.argv[1] == "time" else memory)()
    else:
        with study(__doc__, 800) as repeat:
            accuracy(repeat)
            gross_errors(repeat)
