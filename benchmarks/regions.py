"""Whether 90% regions and prediction intervals hold 90% of new rows, overall and along x, and how large they are.

Set DATA to a folder with diamonds.csv.gz, flights.csv.gz and k401.csv to include real data.

Sizes are relative to a region that is the same at every x, calibrated on the same rows.
"""

import os
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.stats import multivariate_t

import mcqr_dist
from benchmarks.common import header, row, target
from benchmarks.studies import study
from mcqr_dist.data.simulation import Design

NOISES = ("gaussian", "t2", "pareto", "banana")
SHAPES = {  # rows, p and d, with a share of the repetitions
    (30, 3, 1): 1,
    (30, 3, 2): 1,
    (100, 3, 2): 0.5,
    (172, 100, 1): 0.2,
    (172, 100, 2): 0.2,
    (300, 40, 2): 0.2,
    (1000, 5, 1): 0.2,
    (1000, 5, 2): 0.2,
    (1000, 5, 4): 0.1,
    (20_000, 5, 2): 0.1,
}
REAL = (
    ("diamonds", "price ~ carat + cut + color + clarity"),
    ("diamonds", "log(price) ~ log(carat) + cut + color + clarity"),
    ("diamonds", "log(x) + log(y) + log(z) ~ log(carat) + cut"),
    ("flights", "dep_delay + arr_delay ~ hour + distance + origin + carrier"),
    ("k401", "nettfa ~ inc + age + e401k"),
)


def fitted_twice(*arguments):
    """A fit, and one whose regions may not follow x."""
    fit, flat = mcqr_dist.fit(*arguments), mcqr_dist.fit(*arguments)
    with patch("mcqr_dist.inference.calibration.learn_spread", return_value=None):
        return fit, replace(flat, transport=dict(flat.transport))


def volume(fit, data):
    """The mean volume of the 90% region at these rows, by importance sampling from a t distribution around it."""
    rng, region, d = np.random.default_rng(0), fit._region, len(fit.responses)
    rows = next(fit._apply(data).map(lambda rows: rows, False))
    draws = rng.standard_normal((d, 100_000)) / np.sqrt(rng.chisquare(1, 100_000))
    points = np.linalg.solve(region.whitener, 2 * draws)
    density = multivariate_t(np.zeros(d), df=1).pdf(draws.T) * abs(np.linalg.det(region.whitener)) / 2**d
    stretch, at = 1, rng.integers(len(rows.block.index), size=100_000)
    if rows.local is not None:
        stretch = np.where(rows.local.shear @ points < 0, rows.local.below[:, at], rows.local.above[:, at]).prod(axis=0)
    return float(np.mean((region.measure(points)[0] <= region.radius(0.9)) * stretch / density))


def by_fifths(fit, data):
    """The percentages (2, d, 5) in the region and in each interval, by fifths of that response's fitted value."""
    fitted, inside = fit.predict(data), fit.in_region(data)
    y = np.concatenate([*fit._apply(data).map(lambda rows: rows.block.y, True)])
    lower, upper = fit.prediction_intervals(data)
    held, shares = (lower <= y) & (y <= upper), np.empty((2, y.shape[1], 5))
    for response, values in enumerate(fitted.T):
        for fifth, rows in enumerate(np.array_split(np.argsort(values, kind="stable"), 5)):
            shares[:, response, fifth] = inside[rows].mean(), held[rows, response].mean()
    return 100 * shares


def span(shares):
    return f"{shares.mean():.1f} ({shares.min():.1f} to {shares.max():.1f})"


def real(folder, seeds):
    """Fit a random half of the rows, and check on the other half."""
    header("model", "region, % (fifths)", "flat", "intervals", "flat", "region size", "interval width")
    worst, largest = 0.0, 0.0
    for name, formula in REAL:
        table = pd.read_csv(next(folder.glob(f"{name}.csv*"))).dropna()
        table = table[table[["x", "y", "z"]].all(axis=1)] if name == "diamonds" else table
        sizes = []
        for seed in seeds:
            half = np.random.default_rng(seed).random(len(table)) < 0.5
            fits, new = fitted_twice(table[half], formula), table[~half].sample(frac=1, random_state=seed)
            shares, flat = (by_fifths(fit, new) for fit in fits)
            size = np.divide(*(volume(fit, new) for fit in fits))
            width = np.divide(*(np.subtract(*fit.prediction_intervals(new)).mean(axis=0) for fit in fits)).mean()
            row(formula, span(shares[0]), span(flat[0]), span(shares[1]), span(flat[1]), size, width)
            worst, sizes = max(worst, np.abs(shares - 90).max()), [*sizes, size]
        largest = max(largest, np.mean(sizes))
    target("every fifth within 4 points of 90%", worst, worst <= 4)
    target("regions on average no larger than flat ones", largest, largest <= 1)


def trial(n, p, d, noise, fanned, seed):
    """The percentages of new rows in the region and in the intervals, the region's relative size, and any ramps."""
    design = Design(p, d, noise, seed=seed)
    x, y = design.draw(n + 4000)
    if fanned:
        y += (y - x @ design.coef.T) * (np.exp(x[:, :1] / 2) - 1)
    fit, new = mcqr_dist.fit((x[:n], y[:n])), (x[n:], y[n:])
    shares, follows = by_fifths(fit, new).mean(axis=(1, 2)), "spread" in fit.transport
    size = np.divide(*(volume(one, new) for one in fitted_twice((x[:n], y[:n])))) if follows else 1
    return *shares, size, follows


def simulated(repeat):
    header("rows", "p", "d", "noise", "spread", "region, %", "intervals, %", "region size", "follows x, %")
    lowest, furthest, largest = 100.0, 0.0, 0.0
    for (n, p, d), noise, fanned in product(SHAPES, NOISES, (False, True)):
        if (noise == "banana" and d == 1) or (fanned and noise != "t2"):
            continue
        region, intervals, size, follows = repeat(trial, n, p, d, noise, fanned, share=SHAPES[n, p, d]).mean(axis=0)
        row(n, p, d, noise, "exp(x/2)" if fanned else "flat", region, intervals, size, 100 * follows)
        lowest, largest = min(lowest, region, intervals), max(largest, 0 if fanned else size)
        furthest = max(furthest, abs(region - 90), abs(intervals - 90)) if n >= 1000 else furthest
    target("within 2 points of 90% from 1,000 rows", furthest, furthest <= 2)
    target("at least 87% everywhere", lowest, lowest >= 87)
    target("at most 3% larger on noise that ignores x", largest, largest <= 1.03)


if __name__ == "__main__":
    if folder := os.environ.get("DATA"):
        real(Path(folder), range(1000, 1005))
    with study(__doc__, 100) as repeat:
        simulated(repeat)
