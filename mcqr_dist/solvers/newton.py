"""Damped Newton steps on a convex function that is known only through passes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.linalg import lapack

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import SolverError
from mcqr_dist.execution.passes import Search
from mcqr_dist.kernels import kernel, line_of
from mcqr_dist.solvers.stopping import Status

# Levenberg-Marquardt damping, judged by the ratio of the actual fall to the predicted one (Nocedal and Wright,
# Numerical Optimization, algorithm 4.1). These change the number of passes and never the solution.
_FIRST_DAMPING, _LEAST_DAMPING, _RESTART_DAMPING = 0.01, 1e-9, 1e-3
_GOOD_RATIO, _RELAXING = 0.7, 3
_POOR_RATIO, _TIGHTENING = 0.3, 2
_WOLFE_SLOPE = 0.9  # the usual curvature condition for Newton steps (the same book, section 3.1)
_WOLFE_TRIES = 8  # after these, any fall will do
_MAX_TRIES = 40  # halving this often leaves a step of 1e-12
_EARLY_BEND = 0.3  # a bend this early in a step is taken for a kink


@dataclass(frozen=True)
class Evaluation[S]:
    """The function near one point."""

    rounding: ClassVar[float] = 1e-11  # relative error in a value that is summed over many rows

    point: Floats
    value: float
    gradient: Floats
    hessian: Floats
    sums: S  # the pass that these came from
    doubt: float = field(default=_FIRST_DAMPING, kw_only=True)  # the damping of a first step from here

    def step(self, damping: float, metric: Floats) -> tuple[Floats, float]:
        """The damped Newton step, and the curvature along it."""
        step = -solve_positive(self.hessian, self.gradient, metric, damping)
        return step, float(step @ self.hessian @ step)


def minimise[S](
    evaluate: Callable[[Floats], Search[Evaluation[S]]],
    start: Floats,
    metric: Floats,
    done: Callable[[Evaluation[S]], bool],
    max_passes: int,
) -> Search[tuple[Evaluation[S], Status]]:
    """Step from `start` until `done`. Returns the last point and why it is the last.

    The function is piecewise quadratic, so its Hessian is often singular or about to change. Each step
    adds to it a multiple of the positive definite `metric`, large when the last prediction was poor.
    """
    here = yield from evaluate(start)
    passes, damping = 1, here.doubt
    while not done(here):
        step, curvature = here.step(damping, metric)
        slope = float(here.gradient @ step)
        low = high = _Probe(0.0, 0.0, slope)
        length = 1.0
        for tries in count(1):
            if passes >= max_passes:
                return here, "out of passes"
            if tries > _MAX_TRIES:
                return here, "stalled"
            there = yield from evaluate(here.point + length * step)
            passes += 1
            probe = _Probe(length, there.value - here.value, float(there.gradient @ step))
            if -length * slope < here.rounding * (1 + abs(here.value)):  # the slopes then say more than the values
                probe = probe._replace(rise=length * (slope + probe.slope) / 2)
            # A shortened step goes on until it feels what stopped the full one, so that the next Hessian holds it.
            if probe.rise < 0 and (tries == 1 or probe.slope > _WOLFE_SLOPE * slope or tries > _WOLFE_TRIES):
                break
            low, high = (probe, high) if probe.rise < 0 else (low, probe)
            length = _between(low, high)
        ratio = -probe.rise / -(length * slope + length**2 * curvature / 2)
        if length < 1 or ratio < _POOR_RATIO:
            damping = max(damping, _RESTART_DAMPING) * _TIGHTENING / length
        elif ratio > _GOOD_RATIO:
            damping = max(damping / _RELAXING, _LEAST_DAMPING)
        here = there
    return here, "converged"


class _Probe(NamedTuple):
    length: float
    rise: float
    slope: float


def _between(low: _Probe, high: _Probe) -> float:
    """Guess where the minimum lies, taking the function to run straight and then to bend up, perhaps sharply."""
    width, turn = high.length - low.length, high.slope - low.slope
    if turn <= 0:
        return low.length + width / 2
    corner = (high.slope - (high.rise - low.rise) / width) / turn  # where the two tangents meet, from 0 to 1
    straight = max(0.0, 2 * corner - 1)
    guess = corner if corner < _EARLY_BEND else straight - (1 - straight) * low.slope / turn
    if low.length > 0:  # a step short of the bend has shown that the function does run straight
        guess = max(guess, corner / 2)
    return low.length + width * min(max(guess, 1e-3), 0.999)


def solve_positive(matrix: Floats, right: Floats, metric: Floats | None = None, damping: float = 0.0) -> Floats:
    """Solve with matrix + damping·metric, both positive semidefinite, and the least ridge that rounding calls for."""
    if len(matrix) == 0:
        return right
    for ridge in (0.0, 1e-12, 1e-9, 1e-6):
        system = _upper_sum(matrix, matrix if metric is None else metric, damping, ridge)
        _, solution, failed = lapack.dposv(system.T, right, lower=True, overwrite_a=True)
        if not failed:
            return solution
    raise SolverError("A Newton system is not positive definite.")


@kernel
def _upper_sum(matrix: Floats, metric: Floats, damping: float, ridge: float) -> Floats:
    """The half that LAPACK reads."""
    n, largest = len(matrix), 0.0
    system = np.empty((n, n))
    for a in range(n):
        line, own, added = system[a, a:], line_of(matrix, a, a, n), line_of(metric, a, a, n)
        for b in range(len(line)):
            line[b] = own[b] + damping * added[b]
        largest = max(largest, line[0])
    for a in range(n):
        system[a, a] += ridge * largest
    return system
