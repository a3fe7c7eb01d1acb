"""Two workers against one, what a pass costs beside the workers' arithmetic, and what that projects to."""

import argparse
import os
import statistics
import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

import mcqr_dist
from benchmarks.common import header, measured, row, target, timed
from mcqr_dist.cluster.records import HOME_VARIABLE
from mcqr_dist.data.rows import row_ranges
from mcqr_dist.solvers.solve import BLOCKS, PRICES

COVARIATES, RESPONSES = 7, 2
FAR_ROWS, FAR_WORKERS = 10**9, 100


class Usage(NamedTuple):
    seconds: float
    driver_cpu: float
    scheduler_cpu: float
    worker_cpu: float
    driver_bytes: float
    network_bytes: float  # all that crosses loopback, so nothing else should be using it


@contextmanager
def cluster_of(workers):
    try:
        yield mcqr_dist.cluster.up("scaling", workers=workers)
    finally:
        mcqr_dist.cluster.down("scaling")


def usage(status):
    def cpu(pid):
        return sum(psutil.Process(pid).cpu_times()[:2])

    driver = psutil.Process().io_counters()  # OpenSSL uses read and write, which these count
    return Usage(
        time.perf_counter(),
        time.process_time(),
        cpu(status["scheduler"]["pid"]),
        sum(cpu(worker["pid"]) for worker in status["workers"]),
        driver.read_chars + driver.write_chars,
        psutil.net_io_counters(pernic=True)["lo"].bytes_sent,
    )


def per_pass(status, store, method):
    """The median usage between one pass over all rows and the next. A tight `tol` makes sure of several."""
    stage, marks = {"auto": PRICES, "blocks": BLOCKS}[method], []

    def mark(progress):
        if progress.stage == stage:
            marks.append(usage(status))

    tight = {"tol": 0.002} if method == "auto" else {}
    mcqr_dist.fit(store, method=method, cluster="scaling", progress=mark, **tight)
    return Usage(*(statistics.median(b - a for a, b in pairwise(column)) for column in zip(*marks, strict=True)))


def partitions(rows):
    return len(row_ranges(rows, COVARIATES + RESPONSES))


def compare(store, rows, method, repeats):
    seconds, commands = {}, {}
    for workers in (1, 2):
        with cluster_of(workers) as status:
            cost = per_pass(status, store, method)  # also loads the workers' kernels
            seconds[workers], fit = timed(lambda: mcqr_dist.fit(store, method=method, cluster="scaling"), repeats)
        commands[workers], _ = measured("fit", store, "--method", method, "--workers", workers)
    header(f"{rows:,} rows, {method}, {fit.passes} passes", "1 worker, s", "2 workers, s", "times faster")
    row("fit on a running cluster", seconds[1], seconds[2], seconds[1] / seconds[2])
    row("whole command with --workers", commands[1], commands[2], commands[1] / commands[2])
    ratio = seconds[1] / seconds[2]
    target(f"two workers are 1.7 times as fast as one ({method})", ratio, ratio >= 1.7)
    return cost


def report(rows, costs):
    """The projection scales the workers' CPU by rows and all else by partitions, and lets nothing overlap."""
    measures = ("seconds", "driver CPU, s", "scheduler CPU, s", "workers' CPU, s", "driver, MB", "network, MB")
    header("one pass", "partitions", *measures)
    for method, cost in costs.items():
        label = f"{method}, {rows[method]:,} rows, 2 workers, measured"
        row(label, partitions(rows[method]), *cost[:4], *(count / 1e6 for count in cost[4:]))
    far = Usage(*(value * partitions(FAR_ROWS) / partitions(rows["auto"]) for value in costs["auto"]))
    work = costs["auto"].worker_cpu * FAR_ROWS / rows["auto"]
    row(
        f"auto, {FAR_ROWS:,} rows, {FAR_WORKERS} workers, projected",
        partitions(FAR_ROWS),
        work / FAR_WORKERS + far.driver_cpu + far.scheduler_cpu,
        far.driver_cpu,
        far.scheduler_cpu,
        work,
        *(count / 1e6 for count in far[4:]),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**7)
    parser.add_argument("--block-rows", type=int, help="Rows for --method blocks. Default: a tenth of --rows.")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    sizes = {"auto": options.rows, "blocks": options.block_rows or max(options.rows // 10, 32_000)}
    with TemporaryDirectory() as scratch:
        os.environ[HOME_VARIABLE] = scratch
        found = {}
        for name, size in sizes.items():
            data = Path(scratch) / f"{name}.zarr"
            mcqr_dist.simulate(data, rows=size, covariates=COVARIATES, responses=RESPONSES, noise="t2", seed=105)
            found[name] = compare(data, size, name, options.repeats if name == "auto" else 1)
        report(sizes, found)
