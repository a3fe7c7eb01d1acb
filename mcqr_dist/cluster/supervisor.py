"""Keeping a number of worker processes alive on this machine.

Dask's nanny does the same job, but it runs the caller's main script again in each worker, writes to the caller's
environment and cannot start a process before the scheduler listens.

As a program, this is what runs on each host and in each batch job. A job reads its keys from a file, and runs until it
is ended or loses the scheduler. Without `--keys`, standard input brings the keys and then each new number of workers,
and closing it ends them all.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from mcqr_dist.cluster.settings import WORKER_ENVIRONMENT

_PAUSE_SECONDS = 0.1


class WorkerSupervisor:
    """Workers import their libraries as soon as they start, and connect once `direct` has told them where."""

    def __init__(self, scratch: str | None = None) -> None:
        self.scratch = scratch
        self.failed = threading.Event()  # a worker could not start or could not reach the scheduler
        self._orders = b""
        self._lock = threading.Lock()
        self._slots: list[_Slot] = []

    def __enter__(self) -> WorkerSupervisor:
        return self

    def __exit__(self, *_: object) -> None:
        self.scale(0)

    def direct(self, address: str, keys: str, memory_limit: str | float, log_level: str) -> None:
        orders = {"address": address, "keys": keys, "memory_limit": memory_limit, "log_level": log_level}
        with self._lock:
            self._orders = json.dumps(orders).encode() + b"\n"
            for slot in self._slots:
                send(slot.process.stdin, self._orders)

    def scale(self, count: int) -> None:
        with self._lock:
            self._slots, leaving = self._slots[:count], self._slots[count:]
            for slot in leaving:
                slot.ended.set()
                slot.process.kill()  # a worker holds only a cache, so there is nothing to save
            while len(self._slots) < count:
                self._slots.append(_Slot(self))
        for slot in leaving:
            slot.thread.join()


class _Slot:
    """One worker, and each replacement for it."""

    def __init__(self, supervisor: WorkerSupervisor) -> None:
        self.supervisor, self.ended = supervisor, threading.Event()
        self._start()
        self.thread = threading.Thread(target=self._keep_filled, daemon=True)
        self.thread.start()

    def _start(self) -> None:
        self.scratch = TemporaryDirectory(
            prefix="mcqr-worker-", dir=self.supervisor.scratch, ignore_cleanup_errors=True
        )
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mcqr_dist.cluster.worker", self.scratch.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            env=os.environ | WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # out of reach of a terminal's Ctrl-C
        )
        send(self.process.stdin, self.supervisor._orders)

    def _keep_filled(self) -> None:
        while True:
            with self.scratch, self.process:
                status = self.process.wait()
            if status > 0:
                self.supervisor.failed.set()
                return
            self.ended.wait(_PAUSE_SECONDS)
            with self.supervisor._lock:
                if self.ended.is_set():
                    return
                self._start()


def send(pipe: IO[bytes] | None, line: bytes) -> None:
    """Write to a child's standard input. If the child has ended, whoever waits for it finds out."""
    assert pipe is not None
    with suppress(BrokenPipeError, ValueError):
        pipe.write(line)


def main() -> None:
    parser = argparse.ArgumentParser(description="Keep worker processes alive on this machine.")
    parser.add_argument("address")
    parser.add_argument("--keys", type=Path)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--memory-limit", default="auto")
    parser.add_argument("--local-directory")
    options, _ = parser.parse_known_args()  # dask-jobqueue adds options that only `dask worker` has a use for
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if options.local_directory:
        Path(options.local_directory).mkdir(parents=True, exist_ok=True)
    try:
        with WorkerSupervisor(options.local_directory) as supervisor:
            if options.keys:
                supervisor.direct(options.address, options.keys.read_text(), options.memory_limit, "INFO")
                supervisor.scale(options.workers)
            else:
                threading.Thread(target=_follow_orders, args=(supervisor, options), daemon=True).start()
            supervisor.failed.wait()
            raise SystemExit("Stopping, because a worker could not start.")
    except KeyboardInterrupt:
        pass


def _follow_orders(supervisor: WorkerSupervisor, options: argparse.Namespace) -> None:
    try:
        with os.fdopen(0, closefd=False) as orders:
            supervisor.direct(options.address, json.loads(orders.readline()), options.memory_limit, "INFO")
            for line in orders:
                supervisor.scale(int(line))
    finally:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


if __name__ == "__main__":
    main()
