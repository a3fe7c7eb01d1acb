"""A starting point from samples: prices from one exact block, then rough fits on growing subsamples."""

from dataclasses import replace
from functools import partial

import numpy as np

from mcqr_dist.passes.blocks import BlockQuery
from mcqr_dist.passes.frame import Residuals
from mcqr_dist.passes.sweeps import Search, Sweeps
from mcqr_dist.passes.terms import Term
from mcqr_dist.solver import bands
from mcqr_dist.solver.certificate import Yardstick
from mcqr_dist.solver.prices import Smooth, first_guess, share_prices, with_covariates
from mcqr_dist.solver.stages import Stages, Watch

_RUNG_RATIO = 6
_RUNG_PASSES = 50
_ROWS_PER_COVARIATE = 300  # a smaller rung would only add noise to the frame's slopes, so it moves the prices alone


def climb(sample: Residuals, n_rows: int, terms: list[Term], seed: int, stages: Stages) -> list[Smooth]:
    p, m = len(sample.z), max(term.size for term in terms)
    bare = replace(sample, z=sample.z[:0], squares=np.zeros(len(sample)))
    smooths = stages.run("pilot block", Sweeps(bare.thinned(min(m, 512), seed)), _pilot, terms)
    sizes, size = [len(sample)] if len(sample) < n_rows else [], len(sample)
    while (size := size // _RUNG_RATIO) >= 3 * m:
        sizes.insert(0, size)
    for size in sizes:
        rung = (sample if size >= _ROWS_PER_COVARIATE * p else bare).thinned(size, seed)
        smooths = stages.run("subsamples", Sweeps(rung), partial(_rung, len(rung), len(rung.z)), terms, smooths)
    return [with_covariates(smooth, p) for smooth in smooths]


def _pilot(term: Term, watch: Watch) -> Search[Smooth]:
    """The block is matched under the frame's slopes, which already rest on more rows than it has."""
    sums = yield BlockQuery(term, np.zeros((term.dim, 0)), np.sum(term.points**2, axis=1) / 2, 2**20)
    return first_guess(term, sums.prices)


def _rung(n: int, p: int, term: Term, start: Smooth, watch: Watch) -> Search[Smooth]:
    band = bands.for_errors(term, n)
    return share_prices(Yardstick(term, n, 1.0), with_covariates(start, p), band, _RUNG_PASSES, watch)
