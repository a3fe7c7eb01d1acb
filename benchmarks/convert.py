"""`convert` on a 2 GB CSV and on a tenth of it, beside a plain scan by its reader."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.common import header, measured, row, target, timed
from mcqr_dist.data.simulation import Design

COVARIATES = [f"x{j}" for j in range(1, 8)]
FORMULA = f"y1 + y2 ~ {' + '.join(COVARIATES)} + C(region)"


def write_csv(path, size):
    """Nine numeric columns at full precision, and one with five levels."""
    design, regions = Design(7, 2, "t2", seed=106), np.array(["north", "east", "south", "west", "centre"])
    with path.open("wb") as file:
        while file.tell() < size:
            x, y = design.draw(100_000, file.tell())
            columns = [*y.T, *x.T, regions[np.argmax(x[:, :5], axis=1)]]
            table = pa.table(columns, names=["y1", "y2", *COVARIATES, "region"])
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=file.tell() == 0))


def scan(path):
    return sum(map(len, pyarrow.csv.open_csv(path)))


if __name__ == "__main__":
    header("CSV, GB", "rows", "pyarrow's scan, s", "convert, s", "scans", "peak, GB")
    seconds = []
    for size in (2e8, 2e9):
        with TemporaryDirectory() as folder:
            write_csv(table := Path(folder) / "table.csv", size)
            plain, rows = timed(lambda table=table: scan(table), 2)
            ours, peak = measured("convert", table, Path(folder) / "out.zarr", "--formula", FORMULA)
            row(table.stat().st_size / 1e9, f"{rows:,}", plain, ours, ours / plain, peak / 1e9)
            seconds.append(ours)
    target("peak under 1 GB", peak / 1e9, peak < 1e9)
    target("at most twice the scan", ours / plain, ours <= 2 * plain)
    target("ten times the size takes at most eleven times as long", ours / seconds[0], ours <= 11 * seconds[0])
