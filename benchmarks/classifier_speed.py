"""The classifier beside the full linear program, and on a million rows with two Dask workers."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import header, measured, row, target, timed
from mcqr_dist import MinimaxRiskClassifier
from tests.support import write_store
from tests.test_minimax_oracles import draw_classes, full_lp, problem

if __name__ == "__main__":
    x, y = draw_classes(20_000, p=8, seed=109)
    ours, classifier = timed(lambda: MinimaxRiskClassifier().fit(x, y))
    patterns, _, low, high = problem(classifier, x, y)
    full, optimum = timed(lambda: full_lp(patterns, low, high), 1)
    header(f"20,000 rows, 8 covariates, 2 classes, {low.size} features", "seconds", "upper bound")
    row("constraint generation, with all four bounds", ours, f"{classifier.upper_bound_:.10f}")
    row("HiGHS on the full program, upper bound only", full, f"{optimum:.10f}")
    target("5 times as fast", full / ours, full >= 5 * ours)
    target("the same optimum", (gap := abs(optimum - classifier.upper_bound_)), gap < 1e-7)

    with TemporaryDirectory() as folder:
        store = write_store(Path(folder) / "data.zarr", *draw_classes(10**6, p=8, seed=109), chunks=65_536)
        header("1,000,000 rows", "seconds", "peak of all processes, GB")
        for where in ([], ["--workers", 2]):
            seconds, peak = measured("classify", "fit", store, *where)
            row(" ".join(map(str, ["classify fit", *where])), seconds, peak / 1e9)
    target("two workers in under 2 GB", peak / 1e9, peak < 2e9)
