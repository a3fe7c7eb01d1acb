"""Whole commands on stores of 4, 10 and 100 million rows, of which only the first is kept in memory.

Needs 12 GB of temporary space.
"""

import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import zarr

import mcqr_dist
from benchmarks.common import header, measured, row, target, timed
from mcqr_dist.data.stores import Member
from mcqr_dist.data.streams import ahead


def read(store):
    """Read every row once, on all cores, and do nothing with it."""
    arrays = [zarr.open_array(store / name, mode="r") for name in "XY"]
    step = 2 * arrays[0].chunks[0]
    return sum(
        ahead(lambda start: [len(a[start : start + step]) for a in arrays][0], range(0, arrays[0].shape[0], step))
    )


def warm_fit(store):
    """The seconds of a fit in this process, and how often it read the store."""
    with patch.object(Member, "__getitem__", autospec=True, side_effect=Member.__getitem__) as reads:
        seconds, _ = timed(partial(mcqr_dist.fit, store), 1)
    return seconds, sum((member.name, rows.start) == ("X", 0) for (member, rows), _ in reads.call_args_list)


def measure(folder, rows):
    store, fit, found = folder / "data.zarr", folder / "fit.json", {}
    mcqr_dist.simulate(store, rows=rows, seed=107)
    plain, _ = timed(partial(read, store), 1)
    row(f"{rows:,}", "one plain read", plain, 1, "")
    for name, arguments in {
        "fit": ["fit", store, "--out", fit],
        "predict": ["predict", fit, store, "--out", folder / "predictions.parquet"],
        "outliers": ["outliers", fit, store],
        "report": ["report", fit, store, "--out", folder / "report.html"],
    }.items():
        seconds, peak = found[name] = measured(*arguments)
        label = f"fit, {mcqr_dist.load(fit).passes} passes" if name == "fit" else name
        row(f"{rows:,}", label, seconds, seconds / plain, peak / 1e9)
    seconds, reads = found["warm"] = warm_fit(store)
    row(f"{rows:,}", f"fit in Python, {reads} reads", seconds, seconds / plain, "")
    if rows == 10**7:
        arrays = tuple(zarr.open_array(store / name, mode="r")[:] for name in "XY")
        found["arrays"], _ = timed(partial(mcqr_dist.fit, arrays))
        row(f"{rows:,}", "fit of arrays", found["arrays"], "", "")
    shutil.rmtree(store)
    return found


if __name__ == "__main__":
    header("rows", "command", "seconds", "plain reads", "peak, GB")
    with TemporaryDirectory() as scratch:
        kept, small, large = (measure(Path(scratch), rows) for rows in (4 * 10**6, 10**7, 10**8))
    peak = max(found["fit"][1] for found in (kept, small, large)) / 1e9
    target("every fit peaks under 1 GB", peak, peak < 1)
    target("1e8 rows are read at most five times", large["warm"][1], large["warm"][1] <= 5)
    cost = large["warm"][0] / small["arrays"] / 10
    target("a row of them costs at most 1.5 times as much as one of arrays", cost, cost <= 1.5)
    for name in ("predict", "outliers", "report"):
        share, memory = small[name][0] / small["fit"][0], large[name][1] / small[name][1]
        target(f"{name} takes no longer than the fit on 1e7 rows", share, share <= 1)
        target(f"{name} needs at most a fifth more memory on 1e8 rows", memory, memory <= 1.2)
