"""How far a coupling is from proving its slopes optimal."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.passes.terms import Term


class Certificate(NamedTuple):
    moment_residual: float  # the size of UᵀπX, in standard errors
    marginal_residual: float  # the largest error in the mass of a reference point
    duality_gap: float  # how far the coupling's value may lie below the loss


class Solution(NamedTuple):
    """One term's fit, in the frame's units."""

    slopes: Floats  # (k, p), to be added to the pilot's
    prices: Floats  # (m,)
    loss: float = np.nan
    certificate: Certificate = Certificate(np.inf, np.inf, np.inf)
    converged: bool = False


@dataclass(frozen=True)
class Yardstick:
    """Measures a term's residuals against the sampling noise of `n` rows."""

    term: Term
    n: float
    tol: float

    @cached_property
    def _whitener(self) -> Floats:
        points = self.term.points
        return np.linalg.inv(np.linalg.cholesky(points.T @ points / len(points)))

    def moment(self, moment: Floats, variance: float = 1.0) -> float:
        """The Frobenius norm of UᵀπZ (k, p) in standard errors, which bounds that of any one coefficient."""
        return float(np.sqrt(self.n / max(variance, 1e-14)) * np.linalg.norm(self._whitener @ moment))

    def marginal(self, mass: Floats) -> float:
        return float(np.abs(mass - 1 / len(mass)).max())

    def imbalance(self, mass: Floats) -> float:
        """The root-mean-square error in the points' masses, in standard errors of such a mass."""
        return float(np.sqrt(self.n) * np.linalg.norm(mass - 1 / len(mass)))
