"""Keeping a number of worker processes alive on this machine.

Dask's nanny does the same job, but it runs the caller's main script again in each worker, writes to the caller's
environment and cannot start a process before the scheduler listens.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import Any

from mcqr_dist.cluster.settings import WORKER_ENVIRONMENT

_PAUSE_SECONDS = 0.1


class Crew:
    """Workers import their libraries as soon as they start, and connect once `direct` has told them where."""

    def __init__(self, scratch: str | None = None) -> None:
        self.scratch = scratch
        self.failed = threading.Event()  # a worker could not start or could not reach the scheduler
        self._orders = b""
        self._lock = threading.Lock()
        self._seats: list[_Seat] = []

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *_: object) -> None:
        self.scale(0)

    def direct(self, address: str, keys: str, memory_limit: str | float, log_level: str) -> None:
        orders = {"address": address, "keys": keys, "memory_limit": memory_limit, "log_level": log_level}
        with self._lock:
            self._orders = json.dumps(orders).encode() + b"\n"
            for seat in self._seats:
                send(seat.process, self._orders)

    def scale(self, count: int) -> None:
        with self._lock:
            self._seats, leaving = self._seats[:count], self._seats[count:]
            for seat in leaving:
                seat.ended.set()
                seat.process.kill()  # a worker holds only a cache, so there is nothing to save
            while len(self._seats) < count:
                self._seats.append(_Seat(self))
        for seat in leaving:
            seat.thread.join()


class _Seat:
    """One worker, and each replacement for it."""

    def __init__(self, crew: Crew) -> None:
        self.crew, self.ended = crew, threading.Event()
        self._start()
        self.thread = threading.Thread(target=self._keep_filled, daemon=True)
        self.thread.start()

    def _start(self) -> None:
        self.scratch = TemporaryDirectory(prefix="mcqr-worker-", dir=self.crew.scratch, ignore_cleanup_errors=True)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mcqr_dist.cluster.worker", self.scratch.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            env=os.environ | WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # out of reach of a terminal's Ctrl-C
        )
        send(self.process, self.crew._orders)

    def _keep_filled(self) -> None:
        while True:
            with self.scratch, self.process:
                status = self.process.wait()
            if status > 0:
                self.crew.failed.set()
                return
            self.ended.wait(_PAUSE_SECONDS)
            with self.crew._lock:
                if self.ended.is_set():
                    return
                self._start()


def send(process: Any, line: bytes) -> None:
    """Write to a child's standard input. If the child has ended, whoever waits for it finds out."""
    with suppress(BrokenPipeError, ValueError):
        process.stdin.write(line)
