"""Running many separate jobs that are bound by Python's own speed, which threads would not raise."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import ExitStack
from multiprocessing import resource_tracker
from typing import TYPE_CHECKING

from mcqr_dist.execution.partitions import Partitions
from mcqr_dist.execution.runner import Runner

if TYPE_CHECKING:
    from loky import ProcessPoolExecutor


_START_SECONDS = 3.0  # about what a new process takes to import the libraries and load the kernels
_QUEUED = 3  # jobs for each process, so that none waits while this one works
_ROUND = 8  # jobs for each worker of a cluster, between two reports of progress


def run_jobs[R](runner: Runner, jobs: Sequence[Callable[[], R]]) -> Iterator[tuple[int, R]]:
    """Each job's position and result, in any order. The jobs should be of about one size, and must pickle."""
    if runner.shares_memory:
        yield from _on_cores(jobs, runner.slots())
        return
    tasks, start = Partitions[R].of(runner, [(job, ()) for job in jobs]), 0
    while start < len(jobs):
        stop = start + _ROUND * runner.slots()
        yield from enumerate(tasks.collect(start, stop), start)
        start = stop


def _on_cores[R](jobs: Sequence[Callable[[], R]], cores: int) -> Iterator[tuple[int, R]]:
    """This process works through the jobs, and starts others for the other cores once they are seen to be worth it.

    It never waits for them. At the end it repeats what they have not finished, so a slow or dead one costs little.
    """
    waiting, sent = deque(range(len(jobs))), dict[int, Future[R]]()
    pool, others = None, 0 if multiprocessing.current_process().daemon else cores - 1
    with ExitStack() as cleanup:
        while waiting or sent:
            at = waiting.popleft() if waiting else sent.popitem()[0]
            started = time.monotonic()
            result = jobs[at]()
            seconds_left = (time.monotonic() - started) * len(waiting)
            yield at, result
            # The first job also loaded the kernels, so it says little about the rest.
            if pool is None and others and at > 0 and seconds_left > _START_SECONDS:
                others = min(others, len(waiting), int(seconds_left / _START_SECONDS))
                pool = _start(others, cleanup)
            for at in [at for at, future in sent.items() if future.done()]:
                if (future := sent.pop(at)).exception() is None:
                    yield at, future.result()
                else:  # done again here, where an error of the job's own is raised as it would be without the pool
                    waiting.append(at)
                    others = 0
            while pool is not None and len(waiting) > 1 and len(sent) < _QUEUED * others:
                try:
                    sent[waiting[-1]] = pool.submit(jobs[waiting[-1]])
                    waiting.pop()
                except BrokenExecutor:
                    others = 0


def _start(count: int, cleanup: ExitStack) -> "ProcessPoolExecutor":
    """Unlike the standard library's, these processes do not run the caller's script again. They talk through pipes."""
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(count, initializer=_end_with, initargs=(os.getpid(),))
    cleanup.callback(pool.shutdown, kill_workers=True)
    resource_tracker.ensure_running()  # starting it would clear the mask below
    # The first job starts the processes. They inherit the mask, so Ctrl-C reaches only this one, which ends them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        pool.submit(int)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pool


def _end_with(parent: int) -> None:
    """A process whose parent was killed would wait for ever to hand in its result."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
