"""Monte Carlo repetitions on Dask workers."""

import argparse
import warnings
from contextlib import contextmanager
from functools import partial

import numpy as np
from dask.system import CPU_COUNT

import mcqr_dist
from mcqr_dist.cluster.connecting import local_workers

_BATCH = 10


@contextmanager
def study(description, repetitions, first_seed=1000):
    """Parse the command line, and yield `repeat(trial, *case, share=1)`: an array with each seed's result."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--repetitions", type=int, default=repetitions)
    parser.add_argument("--first-seed", type=int, default=first_seed)
    parser.add_argument("--cluster", metavar="NAME", help="Run on this named cluster, and not on local workers.")
    options = parser.parse_args()
    with mcqr_dist.cluster.connect(options.cluster) if options.cluster else local_workers(CPU_COUNT) as client:

        def repeat(trial, *case, share=1.0):
            seeds = options.first_seed + np.arange(max(2, round(share * options.repetitions)))
            batches = np.array_split(seeds, min(len(seeds), 2 * -(-len(seeds) // (2 * _BATCH))))
            return np.concatenate(client.gather(client.map(partial(_run, trial, case), batches, pure=False)))

        yield repeat


def _run(trial, case, seeds):
    warnings.simplefilter("ignore", mcqr_dist.MCQRWarning)
    return np.array([trial(*case, int(seed)) for seed in seeds])


def squared_error(coef, truth, covariance):
    """The paper's squared matrix Mahalanobis norm, Tr((b - b*) Σ (b - b*)ᵀ)."""
    return float(np.sum((coef - truth) @ covariance * (coef - truth)))
