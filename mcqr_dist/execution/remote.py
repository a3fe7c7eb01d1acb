"""Running tasks on a `distributed` cluster, without ever waiting for ever."""

import asyncio
import importlib.metadata
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from uuid import uuid4

from dask.task_spec import TaskRef
from dask.typing import Key
from distributed import Client, KilledWorker
from distributed import Future as TaskFuture
from distributed.client import ClosedClientError

from mcqr_dist.cluster.settings import CONNECT_SECONDS, JOBS, QUEUED
from mcqr_dist.errors import ClusterError, InputError, MCQRError, MCQRWarning
from mcqr_dist.execution.partitions import run_steps
from mcqr_dist.execution.runner import Graph, Runner
from mcqr_dist.files import plain
from mcqr_dist.progress import Progress

_POLL_SECONDS = 2
_ANSWER_SECONDS = 2 * CONNECT_SECONDS
_REPORT_SECONDS = 0.25
_QUEUE_SECONDS = 24 * 3600
_CACHE_SHARE = 0.35  # of a worker's memory, which leaves its tasks room before Dask starts to spill
_ASSUMED_MEMORY = 2**32  # bytes, for a worker that has no limit
_BROKEN_CONNECTION = (OSError, CancelledError, asyncio.CancelledError, ClosedClientError)
_PACKAGES = ("mcqr-dist", "dask", "distributed", "pot", "zarr")


class ClusterRunner(Runner):
    """A `distributed` client. `patience` is how many seconds the cluster may have no workers."""

    shares_memory = False

    def __init__(self, client: Client, patience: float) -> None:
        self.client, self.patience = client, patience
        self.address = client.scheduler.address if client.scheduler else "(closed)"
        self._probes: list[tuple[Callable[[], object], object, str]] = []
        self._checked: set[str] = set()
        self._under_way = False
        self._id = uuid4().hex
        self._latest: tuple[str, Progress] | None = None
        self._publishing: Future[None] | None = None

    def close(self) -> None:
        if self._publishing is not None:
            self._publishing.cancel()
            with suppress(ClusterError):  # then the job has gone with its scheduler
                self._ask("set_metadata", _POLL_SECONDS, keys=[JOBS, self._id], value=None)

    def compute(self, graph: Graph, keys: Sequence[Key]) -> list[object]:
        with self._running(graph, keys) as futures:
            return list(self._watched(partial(self.client.gather, futures)))

    def keep(self, graph: Graph, keys: Sequence[Key]) -> tuple[Graph, list[TaskRef]]:
        with self._running(graph, keys) as futures:
            self._watched(partial(_finished, futures))
        return {}, list(futures)

    def cache_bytes(self, in_memory: bool) -> float:
        workers = self._ask("identity", n_workers=-1)["workers"]
        return _CACHE_SHARE * sum(worker["memory_limit"] or _ASSUMED_MEMORY for worker in workers.values())

    def slots(self) -> int:
        return max(1, sum(self._ask("ncores").values()))

    def report(self, job: str, progress: Progress) -> None:
        self._latest = job, progress
        if self._publishing is None:
            self._publishing = self._start(self._publish)

    def require_same(self, probe: Callable[[], object], what: str) -> None:
        self._probes.append((probe, probe(), what))
        self._checked.clear()
        self._check_newcomers()

    def await_workers(self) -> None:
        """Return once the cluster can work, and its scheduler and workers have this machine's versions."""
        self._require_a_worker()
        self._require_versions(self._on_scheduler)
        self._check_newcomers()
        self._under_way = True

    @contextmanager
    def _running(self, graph: Graph, keys: Sequence[Key]) -> Iterator[list[TaskFuture]]:
        futures: list[TaskFuture] = []
        with self._vouched_for(), self._translated(futures):
            futures.extend(self._submit(graph, keys))
            yield futures

    def _submit(self, graph: Graph, keys: Sequence[Key]) -> list[TaskFuture]:
        with warnings.catch_warnings():
            # Arrays travel inside the graph on purpose: scattered data would die with its worker.
            warnings.filterwarnings("ignore", message="Sending large graph")
            return list(self.client.get(graph, list(keys), sync=False))

    def _start[T](self, function: Callable[[], Awaitable[T]]) -> Future[T]:
        """Run a method of the client on the client's event loop, where it is a coroutine."""

        async def call() -> T:
            return await function()

        if self.client.status != "running":
            raise ClusterError(f"Lost the scheduler at {self.address}: the connection is closed.")
        return asyncio.run_coroutine_threadsafe(call(), self.client.loop.asyncio_loop)  # type: ignore[union-attr]

    def _watched[T](self, function: Callable[[], Awaitable[T]]) -> T:
        """Wait for a call for as long as the scheduler answers and has workers."""
        call = self._start(function)
        try:
            while not wait([call], _POLL_SECONDS).done:
                self._require_a_worker()
            return call.result()
        finally:
            call.cancel()

    def _ask(self, question: str, seconds: float | None = None, **arguments: object) -> Any:
        with self._translated():
            call = self._start(lambda: getattr(self.client.scheduler, question)(**arguments))
            deadline = time.monotonic() + (seconds or _ANSWER_SECONDS)
            while not wait([call], 0.2).done:
                if self.client.status != "running" or time.monotonic() > deadline:
                    call.cancel()
                    raise TimeoutError if self.client.status == "running" else ConnectionError
            return call.result()

    def _require_a_worker(self) -> None:
        start = since = time.monotonic()
        warned = False
        while not self._ask("ncores_running"):
            now, queued = time.monotonic(), self._ask("get_metadata", keys=[QUEUED], default=0)
            # Work that has begun is not thrown away while replacements for its workers stand in a batch queue.
            if queued and self._under_way and now - start < _QUEUE_SECONDS:
                since = now
            if now - since >= self.patience:
                raise ClusterError(f"{self._why_idle(now - start, queued)} Allow longer with --wait.")
            if now - start > 5 * _POLL_SECONDS and not warned:
                warnings.warn(f"{self._why_idle(now - start, queued)} Still waiting.", MCQRWarning, stacklevel=1)
                warned = True
            time.sleep(0.2)

    def _why_idle(self, seconds: float, queued: int) -> str:
        if queued:
            reason = f"{queued} wait in the batch queue"
        elif self._ask("ncores"):
            reason = "those it has are paused for lack of memory"
        else:
            reason = "none is connected"
        return f"The cluster at {self.address} has had no workers for {seconds:.0f} s: {reason}."

    @contextmanager
    def _vouched_for(self) -> Iterator[None]:
        """Workers join at any time, so check them before a result is used or a task's error is believed."""
        try:
            yield
        except ClusterError:
            raise
        except Exception:
            self._check_newcomers()
            raise
        self._check_newcomers()

    def _check_newcomers(self) -> None:
        if not (new := self._ask("ncores").keys() - self._checked):
            return

        def on_workers(function: Callable[..., object], *arguments: object) -> dict[str, object]:
            new.intersection_update(self._ask("ncores"))  # Dask would try a dead worker's address for 30 s
            with self._translated():
                answers = self._watched(
                    partial(self.client.run, function, *arguments, workers=list(new), on_error="return")
                )
            new.difference_update(worker for worker, answer in answers.items() if isinstance(answer, OSError))
            return {f"worker {worker}": answers[worker] for worker in new}

        self._require_versions(on_workers)
        for probe, expected, what in self._probes:
            for worker, answer in on_workers(run_steps, (probe,)).items():
                if isinstance(answer, BaseException):
                    raise InputError(
                        f"On the cluster, {worker} cannot see {what}. Put it on storage that all share. ({answer})"
                    )
                if answer != expected:
                    raise InputError(f"On the cluster, {worker} sees other data at {what} than this machine does.")
        self._checked |= new

    def _on_scheduler(self, function: Callable[..., object], *arguments: object) -> dict[str, object]:
        try:
            with self._translated():
                return {"the scheduler": self._watched(partial(self.client.run_on_scheduler, function, *arguments))}
        except ImportError as error:
            return {"the scheduler": error}

    def _require_versions(self, run: Callable[..., dict[str, object]]) -> None:
        version = importlib.metadata.version  # a function that workers have even without this package
        for package in _PACKAGES:
            ours = version(package)
            for where, theirs in run(version, package).items():
                if theirs != ours:
                    has = f"has {package} {theirs}" if isinstance(theirs, str) else f"lacks {package}"
                    raise InputError(f"On the cluster, {where} {has}. Install {package}=={ours} there.")

    async def _publish(self) -> None:
        """Send the newest report a few times a second, from the client's thread, so that a pass never waits."""
        sent, started = None, time.time()
        while self.client.status == "running":
            if (latest := self._latest) is not sent and latest is not None:
                job = {"client": self.client.id, "name": latest[0], "started": started, **plain(latest[1]._asdict())}
                await self.client.scheduler.set_metadata(keys=[JOBS, self._id], value=job)
                sent = latest
            await asyncio.sleep(_REPORT_SECONDS)

    @contextmanager
    def _translated(self, futures: Sequence[TaskFuture] = ()) -> Iterator[None]:
        """Tell a lost scheduler from a failed task. The type of the error cannot: Dask raises many as it goes down."""
        try:
            yield
        except MCQRError:
            raise
        except KilledWorker as error:
            raise ClusterError(
                f"Workers keep dying on the same task, most likely for lack of memory: {error}"
            ) from error
        except (Exception, asyncio.CancelledError) as error:
            if any(future.status == "error" for future in futures):
                if isinstance(error, OSError) and error.errno is None:  # its text may be a bare path
                    raise ClusterError(f"A task failed on a worker, with {type(error).__name__}: {error}") from error
                raise
            # "IOStream" is Tornado's word for a connection that closed just before its TLS handshake.
            broken = isinstance(error, _BROKEN_CONNECTION) or "IOStream" in str(error)
            if not broken and self.client.status == "running":
                raise
            cause = "it does not answer" if isinstance(error, TimeoutError) else "the connection is closed"
            raise ClusterError(f"Lost the scheduler at {self.address}: {cause}.") from error


async def _finished(futures: list[TaskFuture]) -> None:
    for future in futures:
        if (error := await future.exception()) is not None:
            raise error
        if future.cancelled():
            raise CancelledError
