"""Data and commands that many tests share."""

import subprocess
import sys

import numpy as np
import pandas as pd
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


def make_table(n, seed=0):
    """y1 = x + log(size) + (0, 1, 2 for g) and y2 = -x, with heavy-tailed noise."""
    rng = np.random.default_rng(seed)
    x, size, g = rng.normal(size=n), rng.lognormal(size=n), rng.integers(0, 3, n)
    noise = rng.standard_t(3, (2, n))
    columns = {"y1": x + np.log(size) + g + noise[0], "y2": noise[1] - x, "x": x, "size": size}
    return pd.DataFrame(columns | {"g": np.array(["east", "north", "west"])[g], "day": rng.integers(0, 40, n)})
