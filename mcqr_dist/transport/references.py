"""The reference samples that residuals are matched to."""

from functools import lru_cache

import numpy as np
from scipy.special import gammaincinv, ndtri

from mcqr_dist.arrays import Floats, Integers


@lru_cache(maxsize=32)
def make_reference(kind: str, size: int, dim: int, seed: int) -> Floats:
    """Return `size` points (size, dim) of the named reference.

    `iid-gaussian` is the paper's random sample. The others are deterministic, whitened and mirrored
    (u with -u): without the mirror, symmetric heteroskedastic noise would bias the slopes.
    `spherical` has a uniform radius, and `ball` is uniform in the ball.
    """
    if kind == "iid-gaussian":
        points = np.random.default_rng(seed).standard_normal((size, dim))
    else:
        half = _half_cube(size // 2, dim) if kind == "cube" else _half_ball(kind, size // 2, dim)
        points = np.vstack([half, -half, np.zeros((size % 2, dim))])
        values, vectors = np.linalg.eigh(points.T @ points / size)
        points = points @ (vectors / np.sqrt(values)) @ vectors.T
    points.flags.writeable = False
    return points


def mirror_images(size: int) -> Integers:
    """For each point u of a mirrored reference, where -u is."""
    half = size // 2
    return np.r_[half : 2 * half, :half, 2 * half : size]


def _lattice(count: int, dim: int) -> Floats:
    """Low-discrepancy points of the unit cube: multiples of powers of the generalised golden ratio."""
    ratio = 2.0
    for _ in range(80):
        ratio = (1 + ratio) ** (1 / (dim + 1))
    # Beyond a few dimensions those powers crowd together and short runs lie near a plane.
    steps = ratio ** -np.arange(1.0, dim + 1) if dim <= 4 else np.random.default_rng(dim).random(dim)
    return (0.5 + np.outer(np.arange(1, count + 1), steps)) % 1


def _half_cube(count: int, dim: int) -> Floats:
    return np.column_stack([(np.arange(count) + 0.5) / count, 2 * _lattice(count, dim - 1) - 1])


def _half_ball(kind: str, count: int, dim: int) -> Floats:
    """One point from each of `count` shells of equal mass."""
    levels = (np.arange(count) + 0.5) / count
    radii = (
        np.sqrt(2 * gammaincinv(dim / 2, levels))
        if kind == "gaussian"
        else levels ** (1 / dim if kind == "ball" else 1)
    )
    if dim == 1:
        return radii[:, None]
    if dim == 2:
        angles = np.pi * _lattice(count, 1)[:, 0]
        return radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    return _spread(ndtri(_lattice(count, dim)), radii)


def _spread(directions: Floats, radii: Floats) -> Floats:
    """Turn points on their shells away from their neighbours and those neighbours' mirror images."""

    def on_shells(points: Floats) -> Floats:
        return points * (radii / np.linalg.norm(points, axis=1))[:, None]

    points = on_shells(directions)
    for step in np.linspace(0.3, 0.02, 40):
        others = np.vstack([points, -points])
        squares = radii[:, None] ** 2 + np.tile(radii**2, 2) - 2 * points @ others.T
        np.fill_diagonal(squares, np.inf)
        push = (squares.min(axis=1, keepdims=True) / squares) ** 4
        centres = push @ others / push.sum(axis=1, keepdims=True)
        points = on_shells(points + step * (points - centres))
    return points
