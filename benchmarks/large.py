"""Whole commands on stores of 10, 20 and 100 million rows. Needs 12 GB of temporary space."""

import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import zarr

import mcqr_dist
from benchmarks.common import header, measured, row, target, timed
from mcqr_dist.data.streams import ahead


def read(store):
    """Read every row once, on all cores, and do nothing with it."""
    arrays = [zarr.open_array(store / name, mode="r") for name in "XY"]
    step = 2 * arrays[0].chunks[0]
    return sum(
        ahead(lambda start: [len(a[start : start + step]) for a in arrays][0], range(0, arrays[0].shape[0], step))
    )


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
        runs = sorted(measured(*arguments) for _ in range(3 if rows <= 10**7 else 1))
        seconds, peak = found[name] = runs[len(runs) // 2]
        label = f"fit, {mcqr_dist.load(fit).passes} passes" if name == "fit" else name
        row(f"{rows:,}", label, seconds, seconds / plain, peak / 1e9)
    shutil.rmtree(store)
    return found


if __name__ == "__main__":
    header("rows", "command", "seconds", "plain reads", "peak, GB")
    with TemporaryDirectory() as scratch:
        small, streamed, large = (measure(Path(scratch), rows) for rows in (10**7, 2 * 10**7, 10**8))
    target("1e8 rows fit in under 2 GB", large["fit"][1] / 1e9, large["fit"][1] < 2e9)
    growth = large["fit"][0] / small["fit"][0]
    target("ten times the rows take at most eleven times as long", growth, growth <= 11)
    growth = large["fit"][0] / streamed["fit"][0]
    target("among stores that are not kept in memory, five times the rows take 5.5 times", growth, growth <= 5.5)
    for name in ("predict", "outliers", "report"):
        share, memory = small[name][0] / small["fit"][0], large[name][1] / small[name][1]
        target(f"{name} takes no longer than the fit on 1e7 rows", share, share <= 1)
        target(f"{name} needs at most a fifth more memory on 1e8 rows", memory, memory <= 1.2)
