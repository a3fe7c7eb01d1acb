"""The intercept: the loss ignores shifts, so it is a separate spatial median of the whitened residuals."""

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.passes.location import LocationQuery
from mcqr_dist.passes.sweeps import Search
from mcqr_dist.solver.newton import Local, minimise

SOFTENING = 1e-3  # whitened; gives the median of one response a second derivative


def find_centre(slopes: Floats, start: Floats, softening: float, n: float, tol: float) -> Search[tuple[Floats, bool]]:
    """The spatial median (d,) of the residuals under these slopes (d, p), and whether it was reached."""
    d = len(start)

    def look(centre: Floats) -> Search[Local]:
        sums = yield LocationQuery(slopes, centre, softening)
        return Local(centre, sums.value, sums.gradient, sums.hessian, sums)

    def done(here: Local) -> bool:
        return float(np.sqrt(n * d) * np.linalg.norm(here.gradient)) <= max(tol, 1e-4)

    end, converged = yield from minimise(look, start, np.eye(d) / np.sqrt(d), done, 200)
    return end.point, converged
