"""Timing, tables and targets for the benchmarks."""

import os
import platform
import subprocess
import sys
import time
import warnings

import psutil

import mcqr_dist

COMMAND = [sys.executable, "-m", "mcqr_dist_cli"]

warnings.simplefilter("ignore", mcqr_dist.MCQRWarning)


def timed(function, repeats=3):
    """The median seconds over `repeats` calls, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2], result


def measured(*arguments):
    """Seconds and peak resident bytes of a command together with all its child processes."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children(recursive=True)]))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{arguments} exited with {process.returncode}")
    return time.perf_counter() - start, peak


def header(*names):
    print(f"\n{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def target(text, value, met):
    print(f"{'met' if met else 'MISSED'}: {text}: {value:.3g}", flush=True)
