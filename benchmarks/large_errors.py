"""The memory that dependent rows cost, and the time of a model at the limit of coefficients."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import zarr

import mcqr_dist
from benchmarks.common import header, measured, row, target, timed
from mcqr_dist.data.simulation import Design
from mcqr_dist.options import MAX_RESPONSES, covariate_limit


def memory(rows, *options):
    with TemporaryDirectory() as folder:
        store = Path(folder) / "data.zarr"
        mcqr_dist.simulate(store, rows=rows, covariates=50, responses=4)
        zarr.open_group(store).create_array("pair", data=np.random.default_rng(0).permutation(rows) // 2)
        plain, dependent = measured("fit", store), measured("fit", store, *options)
    header(f"{rows:,} rows, p = 50, d = 4", "seconds", "peak MB")
    for name, (seconds, peak) in (("plain", plain), (" ".join(options), dependent)):
        row(name, seconds, peak // 10**6)
    target("peak over the plain fit's, at most 1.5", ratio := dependent[1] / plain[1], ratio <= 1.5)


def at_the_limit(rows=10_000):
    for d in (2, 4, 16, MAX_RESPONSES):
        data = Design(p := covariate_limit(d), d, "t2", seed=0).draw(rows)
        seconds = timed(lambda data=data: mcqr_dist.fit(data), 1)[0]
        target(f"seconds for {rows:,} rows, p = {p:,} and d = {d}, at most 60", seconds, seconds <= 60)


if __name__ == "__main__":
    memory(2_000_000, "--groups", "pair")
    memory(200_000, "--serial", "100000")
    at_the_limit()
