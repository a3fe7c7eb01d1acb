"""Every command as a whole process, and the function behind it in a warm one, on small and large data."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pandas as pd

import mcqr_dist
from benchmarks.common import header, measured, row, target, timed
from mcqr_dist.data.simulation import Design

FORMULA = "y1 + y2 ~ x1 + x2 + x3 + x4 + x5 + x6 + x7"
LABELS = "kind ~ x1 + x2 + x3 + x4 + x5 + x6 + x7"


def jobs(rows):
    """Each command line, with the same work in Python. Later ones use what earlier ones wrote."""

    def boot(kind, replicates, first, out):
        line = f"bootstrap data.zarr --kind {kind} --replicates {replicates} --first-replicate {first} --out {out}"
        options = {"kind": kind, "replicates": replicates, "first_replicate": first, "out": out}
        return line.split(), lambda: mcqr_dist.bootstrap("data.zarr", **options)

    def fit():
        return mcqr_dist.load("fit.json")

    classifier = mcqr_dist.MinimaxRiskClassifier
    return {
        "simulate": (["simulate", "new.zarr", "--rows", rows], lambda: mcqr_dist.simulate("new.zarr", rows=rows)),
        "convert a CSV": (
            ["convert", "table.csv", "new.zarr", "--formula", FORMULA],
            lambda: mcqr_dist.convert("table.csv", "new.zarr", FORMULA),
        ),
        "fit": (["fit", "data.zarr", "--out", "fit.json"], lambda: mcqr_dist.fit("data.zarr", out="fit.json")),
        "fit a CSV": (["fit", "table.csv", "--formula", FORMULA], lambda: mcqr_dist.fit("table.csv", FORMULA)),
        "fit --workers 2": (["fit", "data.zarr", "--workers", "2"], lambda: mcqr_dist.fit("data.zarr", workers=2)),
        "compare": (["compare", "data.zarr"], lambda: mcqr_dist.compare("data.zarr")),
        "bootstrap, 16 refits": boot("refit", 16, 0, "refit.json"),
        "bootstrap, 1,000 multipliers": boot("multiplier", 1000, 0, "boot.json"),
        "merge": (["merge", "boot.json", "more.json"], lambda: mcqr_dist.merge("boot.json", "more.json")),
        "summary": (["summary", "fit.json"], lambda: fit().summary()),
        "test": (["test", "fit.json", "y1[x1] = y2[x1]"], lambda: fit().test("y1[x1] = y2[x1]")),
        "predict": (
            ["predict", "fit.json", "data.zarr", "--out", "out.parquet"],
            lambda: fit().write_predictions("data.zarr", "out.parquet"),
        ),
        "outliers": (["outliers", "fit.json", "data.zarr"], lambda: fit().outliers("data.zarr")),
        "report": (
            ["report", "fit.json", "data.zarr", "--out", "out.html"],
            lambda: fit().report("data.zarr", "out.html"),
        ),
        "classify fit": (
            ["classify", "fit", "table.csv", "--formula", LABELS, "--out", "model.json"],
            lambda: classifier().fit("table.csv", formula=LABELS),
        ),
        "classify predict": (
            ["classify", "predict", "model.json", "table.csv", "--out", "out.parquet"],
            lambda: classifier.load("model.json").write_predictions("table.csv", "out.parquet"),
        ),
    }


def afresh(function):
    shutil.rmtree("new.zarr", ignore_errors=True)
    return function()


def measure(rows):
    mcqr_dist.simulate("data.zarr", rows=rows, seed=108)
    mcqr_dist.bootstrap("data.zarr", kind="multiplier", replicates=1000, first_replicate=1000, out="more.json")
    x, y = Design(7, 2, "t2", seed=108).draw(rows)
    table = pd.DataFrame(x).rename(columns=lambda j: f"x{j + 1}").assign(y1=y[:, 0], y2=y[:, 1])
    table.assign(kind=y[:, 0] > y[:, 1]).to_csv("table.csv", index=False, float_format="%.8g")
    repeats, found = 3 if rows < 10**5 else 1, {}
    for name, (arguments, function) in jobs(rows).items():
        whole, _ = timed(lambda arguments=arguments: afresh(lambda: measured(*arguments)), repeats)
        found[name] = whole, timed(lambda function=function: afresh(function), 3)[0]
    return found


if __name__ == "__main__":
    results, home = [], Path.cwd()
    for size in (1000, 10**6):
        with TemporaryDirectory() as folder:
            os.chdir(folder)
            results.append(measure(size))
            if size == 1000:
                with patch.dict(os.environ, NUMBA_CACHE_DIR=folder):
                    first, _ = measured("fit", "data.zarr")
            os.chdir(home)
    header("seconds", "1,000 rows: command", "Python", "1,000,000 rows: command", "Python")
    for name in results[0]:
        row(name, *results[0][name], *results[1][name])
    row("the very first fit, which compiles", first, "", "", "")
    quick, _ = timed(lambda: measured("--help"), 9)
    target("--help takes under 0.3 s", quick, quick < 0.3)
    target("a 1,000-row fit takes under 3 s", results[0]["fit"][0], results[0]["fit"][0] < 3)
