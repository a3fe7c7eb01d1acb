"""Damped Newton steps on a convex function that is known only through passes."""

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import SolverError
from mcqr_dist.passes.sweeps import Search

_MAX_TRIES = 40


class Local(NamedTuple):
    """The function near one point."""

    point: Floats
    value: float
    gradient: Floats
    hessian: Floats
    sums: Any  # the pass that these came from


def minimise(
    look: Callable[[Floats], Search[Local]],
    start: Floats,
    metric: Floats,
    done: Callable[[Local], bool],
    max_passes: int,
) -> Search[tuple[Local, bool]]:
    """Step from `start` until `done`. Returns the last point and whether it got there.

    The function is piecewise quadratic, so its Hessian is often singular or about to change. Each step
    adds to it a multiple of the positive definite `metric`, large when the last prediction was poor.
    """
    here = yield from look(start)
    passes, damping = 1, 0.01
    while not done(here):
        step = -solve(here.hessian + damping * metric, here.gradient)
        slope, bend = float(here.gradient @ step), float(step @ here.hessian @ step)
        low = high = _Probe(0.0, 0.0, slope)
        length = 1.0
        for tries in count(1):
            if passes >= max_passes or tries > _MAX_TRIES:
                return here, False
            there = yield from look(here.point + length * step)
            passes += 1
            probe = _Probe(length, there.value - here.value, float(there.gradient @ step))
            if -length * slope < 1e-11 * (1 + abs(here.value)):  # the values differ by little more than rounding
                probe = probe._replace(rise=length * (slope + probe.slope) / 2)
            # A shortened step goes on until it feels what stopped the full one, so that the next Hessian holds it.
            if probe.rise < 0 and (tries == 1 or probe.slope > 0.9 * slope or tries > 8):
                break
            low, high = (probe, high) if probe.rise < 0 else (low, probe)
            length = _between(low, high)
        quality = -probe.rise / -(length * slope + length**2 * bend / 2)
        if length < 1:
            damping = max(damping, 1e-3) * 2 / length
        elif quality > 0.7:
            damping = max(damping / 5, 1e-9)
        elif quality < 0.3:
            damping = max(damping, 1e-3) * 2
        here = there
    return here, True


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
    guess = corner if corner < 0.3 else straight - (1 - straight) * low.slope / turn
    if low.length > 0:  # a step short of the bend has shown that the function does run straight
        guess = max(guess, corner / 2)
    return low.length + width * float(np.clip(guess, 1e-3, 0.999))


def solve(matrix: Floats, right: Floats) -> Floats:
    """Solve with a positive semidefinite matrix, adding the least ridge that rounding calls for."""
    ridged = matrix
    for ridge in (1e-12, 1e-9, 1e-6, 0.0):
        _, solution, failed = lapack.dposv(ridged, right, lower=True)
        if not failed:
            return solution
        ridged = matrix + ridge * np.diag(matrix).max() * np.eye(len(matrix))
    raise SolverError("A Newton system is not positive definite.")
