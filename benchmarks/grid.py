"""The default fit beside the fastest peers, over sizes, shapes and kinds of noise, with uncorrelated covariates.

Usage: python -m benchmarks.grid [FOLDER with flights.csv.gz, diamonds.csv.gz and french.csv]
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import mcqr_dist
from benchmarks.common import header, row, target, timed
from benchmarks.peers import PEERS, uncorrelated
from mcqr_dist.data.simulation import Design
from mcqr_dist.solvers.solve import PRICES

SIZES = (200, 2000, 20_000, 50_000, 200_000, 2_000_000)
WANTED = {2000: 0.7, 50_000: 2, 200_000: 2, 2_000_000: 3}  # times as fast as the fastest peer
CASES = [
    *((n, 2, 7, "t2") for n in SIZES),
    (600, 4, 10, "pareto"),
    *((100_000, 2, 7, noise) for noise in ("gaussian", "t2", "pareto", "gaussian-mix", "tied")),
    *((100_000, d, 7, "t2") for d in (1, 4, 8, 32)),
    *((100_000, d, p, "t2") for d, p in ((1, 3), (2, 3), (2, 50), (2, 200), (8, 50))),
    *((10**6, 2, 7, noise) for noise in ("gaussian-mix", "tied")),
    (10**6, 1, 3, "gaussian"),
    (10**6, 4, 10, "pareto"),
]


def simulated(n, d, p, noise):
    design = Design(p, d, "t2" if noise == "tied" else noise, seed=n + d + p + 1)
    x, y = uncorrelated(*design.draw(n), design.coef)
    return f"{n:,} rows, d = {d}, p = {p}, {noise}", x, y.round() if noise == "tied" else y, design.coef


def real(folder):
    flights = pd.read_csv(folder / "flights.csv.gz").dropna(subset=["dep_delay", "arr_delay"])
    x = pd.get_dummies(flights[["hour", "distance", "origin", "carrier"]], drop_first=True)
    yield "flights", x.to_numpy(float), flights[["dep_delay", "arr_delay"]].to_numpy(float), None
    diamonds = pd.read_csv(folder / "diamonds.csv.gz").query("x * y * z > 0")
    x = np.column_stack([np.log(diamonds["carat"]), pd.get_dummies(diamonds["cut"], drop_first=True)])
    yield "diamonds", x.astype(float), np.log(diamonds[["x", "y", "z"]].to_numpy()), None
    french = pd.read_csv(folder / "french.csv")
    yield "30 French portfolios", french.loc[:, "MktRF":"Mom"].to_numpy(), french.loc[:, "NoDur":].to_numpy(), None


def compare(name, x, y, truth):
    """Print a row, and return the rows, our seconds and the fastest peer's."""
    work = x.size * y.shape[1]
    repeats = 5 if work <= 2e6 else 3 if work <= 1e7 else 1
    seconds, fit = timed(lambda: mcqr_dist.fit((x, y)), 2 * repeats + 1)
    assert fit.converged
    # With many covariates quantreg takes minutes. The Python peers are never the fastest (benchmarks/headline.py).
    names = list(PEERS)[: 1 if x.shape[1] >= 50 else 2]
    peers = {peer: PEERS[peer](x, y, repeats=repeats) for peer in names}
    seconds = min(seconds, timed(lambda: mcqr_dist.fit((x, y)), 2 * repeats + 1)[0])  # conquer too has two tries
    best = min(peers, key=lambda peer: peers[peer][0])
    theirs, slopes = peers[best]
    errors = ["" if truth is None else float(np.sqrt(len(x) * np.mean((c - truth) ** 2))) for c in (fit.coef, slopes)]
    row(name, seconds, best, theirs, theirs / seconds, *errors)
    return len(x), seconds, theirs


def pass_seconds(d):
    marks = []
    data = simulated(100_000, d, 7, "t2")[1:3]
    mcqr_dist.fit(data, progress=lambda progress: progress.stage == PRICES and marks.append(time.perf_counter()))
    return float(np.median(np.diff(marks)))


if __name__ == "__main__":
    header("data", "our seconds", "fastest peer", "its seconds", "times faster", "our √n × RMS error", "its error")
    found = [compare(*simulated(*case)) for case in CASES]
    found += [compare(*case) for folder in sys.argv[1:] for case in real(Path(folder))]
    rows, ours, theirs = np.transpose(found)
    worst = np.min((theirs / ours)[rows >= 100_000])
    target("1.5 times as fast as the fastest peer from 100,000 rows up; the worst ratio", worst, worst >= 1.5)
    for size, wanted in WANTED.items():
        ratio = (theirs / ours)[SIZES.index(size)]
        target(f"{wanted} times as fast at {size:,} rows", ratio, ratio >= wanted)
    target("200 rows take under 0.005 s", ours[0], ours[0] < 0.005)
    header("responses", "a pass over 100,000 rows, s")
    passes = {d: pass_seconds(d) for d in (8, 16, 32, 64)}
    for d, seconds in passes.items():
        row(d, seconds)
    target("8 times the responses take at most 10 times as long", passes[64] / passes[8], passes[64] <= 10 * passes[8])
