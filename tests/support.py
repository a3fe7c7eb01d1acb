"""Data and commands that many tests share."""

import subprocess
import sys

import numpy as np
import zarr

from mcqr_dist.data.simulation import Design

COMMAND = [sys.executable, "-m", "mcqr_dist_cli"]


def run(*arguments, **keywords):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **keywords)


def draw(n, p=3, d=2, noise="t2", seed=0, contamination=None):
    """X, Y and the true slopes."""
    design = Design(p, d, noise, contamination, seed)
    return *design.draw(n), design.coef


def write_store(path, x, y, chunks=1000, zarr_format=3, **keywords):
    group = zarr.create_group(path, zarr_format=zarr_format)
    for name, values in (("X", x), ("Y", y)):
        shape = (chunks, *values.shape[1:]) if isinstance(chunks, int) else chunks[name]
        group.create_array(name, data=values, chunks=shape, **keywords)
    return path


def apart(fit, coef):
    """The largest distance of a fit's slopes from `coef`, in standard errors."""
    return np.max(np.abs(fit.coef - coef) / fit.std_error)
