"""The default fit beside the fastest peers, over sizes, shapes and kinds of noise.

Usage: python -m benchmarks.grid [FOLDER with flights.csv.gz and diamonds.csv.gz]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import mcqr_dist
from benchmarks.common import header, row, target, timed
from benchmarks.peers import PEERS
from mcqr_dist.data.simulation import Design

CASES = [
    *((n, 2, 7, "t2") for n in (200, 2000, 20_000, 200_000, 2_000_000)),
    (600, 4, 10, "pareto"),
    *((100_000, 2, 7, noise) for noise in ("gaussian", "t2", "pareto", "gaussian-mix", "tied")),
    *((10**6, 2, 7, noise) for noise in ("gaussian", "gaussian-mix", "tied")),
    *((100_000, d, 7, "t2") for d in (1, 4, 8, 32)),
    *((100_000, d, p, "t2") for d, p in ((1, 3), (2, 3), (2, 50), (2, 200), (8, 50))),
    (10**6, 1, 3, "gaussian"),
    (10**6, 4, 10, "pareto"),
    (10**6, 16, 20, "t2"),
]


def simulated(n, d, p, noise):
    design = Design(p, d, "t2" if noise == "tied" else noise, seed=n + d + p)
    x, y = design.draw(n)
    return f"{n:,} rows, d = {d}, p = {p}, {noise}", x, y.round() if noise == "tied" else y, design.coef


def real(folder):
    flights = pd.read_csv(folder / "flights.csv.gz").dropna(subset=["dep_delay", "arr_delay"])
    x = pd.get_dummies(flights[["hour", "distance", "origin", "carrier"]], drop_first=True)
    yield "flights", x.to_numpy(float), flights[["dep_delay", "arr_delay"]].to_numpy(float), None
    diamonds = pd.read_csv(folder / "diamonds.csv.gz").query("x * y * z > 0")
    x = np.column_stack([np.log(diamonds["carat"]), pd.get_dummies(diamonds["cut"], drop_first=True)])
    yield "diamonds", x.astype(float), np.log(diamonds[["x", "y", "z"]].to_numpy()), None


def compare(name, x, y, truth):
    """Print a row, and return how many times faster than the fastest peer the fit was."""
    seconds, fit = timed(lambda: mcqr_dist.fit((x, y)))
    assert fit.converged
    # Past 50 covariates quantreg and Huber take minutes, and conquer is far ahead of both.
    names = list(PEERS)[: 1 if x.shape[1] >= 50 or x.size * y.shape[1] > 10**8 else 3 if len(x) <= 200_000 else 2]
    peers = {peer: PEERS[peer](x, y, repeats=3 if len(x) * y.shape[1] <= 400_000 else 1) for peer in names}
    best = min(peers, key=lambda peer: peers[peer][0])
    errors = [
        "" if truth is None else float(np.sqrt(len(x) * np.mean((c - truth) ** 2))) for c in (fit.coef, peers[best][1])
    ]
    row(name, seconds, best, peers[best][0], peers[best][0] / seconds, *errors)
    return peers[best][0] / seconds


if __name__ == "__main__":
    mcqr_dist.fit(Design(3, 2, "t2").draw(50_000))
    header("data", "our seconds", "fastest peer", "its seconds", "times faster", "our √n × RMS error", "its error")
    ratios = [ratio for case in CASES if (ratio := compare(*simulated(*case))) and case[0] >= 100_000]
    for folder in sys.argv[1:]:
        ratios += [ratio for case in real(Path(folder)) if (ratio := compare(*case)) and len(case[1]) >= 100_000]
    target("no slower than the fastest peer from 100,000 rows up; the worst ratio", min(ratios), min(ratios) >= 1)
