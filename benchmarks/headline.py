"""The default fit beside the paper's LP and beside every peer, in one run."""

import numpy as np

import mcqr_dist
from benchmarks.common import header, row, target, timed
from benchmarks.peers import PEERS, uncorrelated
from mcqr_dist.data.simulation import Design
from tests.oracles import paper_lp


def against_the_lp():
    x, y = Design(7, 2, "t2", seed=101).draw(300)
    u = np.random.default_rng(101).normal(size=(300, 2))
    lp_seconds, optimum = timed(lambda: paper_lp(x, y, u), 1)
    header("n = m = 300, d = 2, p = 7", "seconds", "times faster", "loss above the optimum, relative")
    row("HiGHS on the paper's LP", lp_seconds, 1, 0)
    for tol in (1e-5, 0.02):
        seconds, fit = timed(lambda tol=tol: mcqr_dist.fit((x, y), reference=u, standardize=False, tol=tol))
        row(f"mcqr-dist, tol {tol:g}", seconds, lp_seconds / seconds, fit.loss / optimum - 1)
    target("the default fit is 100 times as fast as HiGHS", lp_seconds / seconds, lp_seconds / seconds >= 100)


def against_the_peers(rows, noise, names, correlated=False):
    design = Design(7, 2, noise, seed=102)
    x, y = design.draw(rows) if correlated else uncorrelated(*design.draw(rows), design.coef)
    ours, fit = timed(lambda: mcqr_dist.fit((x, y)), 5)
    peers = {name: PEERS[name](x, y, 3 if rows < 10**7 and "R " in name else 1) for name in names}
    ours = min(ours, timed(lambda: mcqr_dist.fit((x, y)), 5)[0])  # conquer too has two tries
    results = {"mcqr-dist": (ours, fit.coef)} | peers
    header(f"{rows:,} rows, {noise}, {'' if correlated else 'un'}correlated", "seconds", "√n × RMS error")
    for name, (seconds, coef) in results.items():
        row(name, seconds, float(np.sqrt(rows * np.mean((coef - design.coef) ** 2))))
    ratio = min(results[name][0] for name in names) / ours
    target("three times as fast as the fastest peer", ratio, ratio >= 3)


if __name__ == "__main__":
    against_the_lp()
    against_the_peers(10**6, "t2", list(PEERS))
    against_the_peers(10**6, "t2", list(PEERS)[:2], correlated=True)
    against_the_peers(10**6, "pareto", list(PEERS)[:2])
    against_the_peers(10**7, "t2", list(PEERS)[:1])
