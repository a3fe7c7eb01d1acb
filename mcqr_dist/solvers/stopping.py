"""When to stop, why a solver stopped, and how far its coupling is from proving the slopes optimal."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.model.terms import Term

Status = Literal["converged", "out of passes", "stalled", "far from the pilot"]
Callback = Callable[[float], None]  # is told the size of a term's UᵀπZ, in standard errors, after each step


def _ignore(moment: float) -> None:
    pass


def worst(*statuses: Status) -> Status:
    """The first failure, if there is one."""
    return next((status for status in statuses if status != "converged"), "converged")


class Certificate(NamedTuple):
    moment_residual: float  # the size of UᵀπX, in standard errors
    marginal_residual: float  # the largest error in the mass of a reference point
    duality_gap: float  # how far the coupling's value may lie below the loss


class TermSolution(NamedTuple):
    """One term's fit, in whitened units."""

    slopes: Floats  # (k, p), to be added to the pilot's
    prices: Floats  # (m,): the dual potentials of the reference points
    loss: float = np.nan
    certificate: Certificate = Certificate(np.inf, np.inf, np.inf)
    status: Status = "out of passes"


@dataclass(frozen=True)
class StoppingRule:
    """Measures a term's residuals against the sampling noise of `n` rows, and allows `tol` times that."""

    term: Term
    n: float
    tol: float
    max_passes: int
    callback: Callback = _ignore

    def moment(self, moment: Floats, variance: float = 1.0) -> float:
        """The Frobenius norm of UᵀπZ (k, p) in standard errors, which bounds that of any one coefficient."""
        white = self.term.whitener.dot(moment)
        return math.sqrt(self.n / max(variance, 1e-14) * np.vdot(white, white))

    def marginal(self, mass: Floats) -> float:
        return float(np.abs(mass - 1 / len(mass)).max())

    def imbalance(self, mass: Floats) -> float:
        """The root-mean-square error in the points' masses, in standard errors of such a mass."""
        errors = mass - 1 / len(mass)
        return math.sqrt(self.n * errors.dot(errors))
