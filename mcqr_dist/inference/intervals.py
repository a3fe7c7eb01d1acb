"""Confidence intervals."""

from scipy.special import stdtrit

from mcqr_dist.arrays import Floats


def normal_interval(estimates: Floats, std_error: Floats, freedom: float, level: float) -> tuple[Floats, Floats]:
    half = stdtrit(freedom, (1 + level) / 2) * std_error
    return estimates - half, estimates + half
