"""A starting point from samples: prices from one exact block, then rough fits on growing subsamples."""

from functools import partial

import numpy as np

from mcqr_dist.passes.frame import Residuals
from mcqr_dist.passes.sweeps import Search, Sweeps
from mcqr_dist.passes.terms import Term
from mcqr_dist.solver import bands
from mcqr_dist.solver.bundle import match_blocks
from mcqr_dist.solver.certificate import Solution, Yardstick
from mcqr_dist.solver.prices import Smooth, first_guess, share_prices
from mcqr_dist.solver.stages import Stages, Watch

_RUNG_RATIO = 6
_RUNG_PASSES = 50


def climb(sample: Residuals, n_rows: int, terms: list[Term], seed: int, stages: Stages) -> list[Smooth]:
    p, m = len(sample.z), max(term.size for term in terms)
    block = sample.thinned(min(m, 512), seed)
    smooths = stages.run("pilot block", Sweeps(block), partial(_pilot, len(block), p), terms)
    rungs = [sample] if len(sample) < n_rows else []
    size = len(sample) // _RUNG_RATIO
    while size >= max(3 * m, 8 * p):
        rungs.insert(0, sample.thinned(size, seed))
        size //= _RUNG_RATIO
    for rung in rungs:
        smooths = stages.run("subsamples", Sweeps(rung), partial(_rung, len(rung)), terms, smooths)
    return smooths


def _pilot(n: int, p: int, term: Term, watch: Watch) -> Search[Smooth]:
    """One pass is enough: the frame's slopes already rest on more rows than the block has."""
    gaussian = Solution(np.zeros((term.dim, p)), np.sum(term.points**2, axis=1) / 2)
    solution = yield from match_blocks(Yardstick(term, n, 1), gaussian, np.eye(term.dim * p), n, 1, watch)
    return first_guess(term, solution)


def _rung(n: int, term: Term, start: Smooth, watch: Watch) -> Search[Smooth]:
    return share_prices(Yardstick(term, n, 1.0), start, bands.for_errors(term, n), _RUNG_PASSES, watch)
