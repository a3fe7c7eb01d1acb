"""A fit for each of many small groups, against a loop over them."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import mcqr_dist
from benchmarks.common import header, measured, row, target, timed

FORMULA = "y1 + y2 ~ x1 + x2 + x3"
LOOPED = 300


def make_table(groups, rows):
    """Each group has slopes of its own, and the groups' rows are mixed."""
    rng = np.random.default_rng(0)
    group, x = rng.permutation(groups * rows) % groups, rng.normal(size=(groups * rows, 3))
    y = np.einsum("ndp,np->nd", rng.normal(size=(groups, 2, 3))[group], x) + rng.standard_t(3, (len(x), 2))
    return pd.DataFrame(np.hstack([y, x]), columns=["y1", "y2", "x1", "x2", "x3"]).assign(group=group)


def loop(table):
    return pd.concat([mcqr_dist.fit(rows, FORMULA).to_frame() for _, rows in table.groupby("group")])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=10_000)
    parser.add_argument("--rows", type=int, default=100, help="in each group")
    arguments = parser.parse_args()
    table = make_table(arguments.groups, arguments.rows)
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder) / "data.parquet", Path(folder) / "fits.parquet"
        table.to_parquet(data)
        seconds, peak = measured("fit", data, "--formula", FORMULA, "--by", "group", "--out", out)
        ours = pd.read_parquet(out)
    loop_seconds, looped = timed(lambda: loop(table[table["group"] < LOOPED]), 1)
    ours = ours[ours["group"].astype(int) < LOOPED]
    header("groups", "rows in each", "fit --by, seconds", "peak GB", f"a loop over {LOOPED}, seconds")
    row(arguments.groups, arguments.rows, seconds, peak / 1e9, loop_seconds)
    each = seconds / arguments.groups
    target("10,000 groups of 100 rows take under 20 s; seconds for each", each, each < 0.002)
    numbers = looped.select_dtypes("number")
    differing = float(np.sum(~np.isclose(ours[numbers.columns], numbers, rtol=0, atol=0, equal_nan=True)))
    target("no number differs from the loop's", differing, differing == 0)
