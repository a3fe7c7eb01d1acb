"""Running tasks on a `distributed` cluster, without ever waiting for ever."""

import asyncio
import importlib.metadata
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from typing import Any
from uuid import uuid4

from dask.task_spec import TaskRef
from distributed import Client, KilledWorker
from distributed.client import ClosedClientError

from mcqr_dist.cluster.settings import CONNECT_SECONDS, JOBS, QUEUED
from mcqr_dist.errors import ClusterError, InputError, MCQRWarning
from mcqr_dist.execution.partitions import run_steps
from mcqr_dist.execution.runner import Graph, Runner
from mcqr_dist.files import plain
from mcqr_dist.progress import Progress

_POLL_SECONDS = 2
_ANSWER_SECONDS = 2 * CONNECT_SECONDS
_REPORT_SECONDS = 0.25
_QUEUE_SECONDS = 24 * 3600
_PACKAGES = ("mcqr-dist", "pot", "zarr")


class ClusterRunner(Runner):
    """A `distributed` client. `patience` is how many seconds the cluster may have no workers."""

    shares_memory = False

    def __init__(self, client: Client, patience: float) -> None:
        self.client, self.patience = client, patience
        self.address = client.scheduler.address if client.scheduler else "(closed)"
        self._probes: list[tuple[Callable[[], Any], Any, str]] = []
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

    def compute(self, graph: Graph, keys: list[Any]) -> list[Any]:
        with self._vouched_for(), self._translated():
            return list(self._watched(self.client.gather, self._submit(graph, keys)))

    def keep(self, graph: Graph, keys: list[Any]) -> tuple[Graph, list[TaskRef]]:
        with self._vouched_for(), self._translated():
            futures = self._submit(graph, keys)
            self._watched(_finished, futures)
        return {}, futures

    def cache_bytes(self, in_memory: bool) -> float:
        workers = self._ask("identity", n_workers=-1)["workers"]
        return 0.35 * sum(worker["memory_limit"] or 2**32 for worker in workers.values())

    def slots(self) -> int:
        return max(1, sum(self._ask("ncores").values()))

    def report(self, job: str, progress: Progress) -> None:
        self._latest = job, progress
        if self._publishing is None:
            self._publishing = self._start(self._publish)

    def require_same(self, probe: Callable[[], Any], what: str) -> None:
        self._probes.append((probe, probe(), what))
        self._checked.clear()
        self._check_newcomers()

    def await_workers(self) -> None:
        """Return once the cluster can work, and its scheduler and workers have this machine's versions."""
        self._require_a_worker()
        self._require_versions(self._on_scheduler)
        self._check_newcomers()
        self._under_way = True

    def _submit(self, graph: Graph, keys: list[Any]) -> list[Any]:
        with warnings.catch_warnings():
            # Arrays travel inside the graph on purpose: scattered data would die with its worker.
            warnings.filterwarnings("ignore", message="Sending large graph")
            return list(self.client.get(graph, keys, sync=False))

    def _start(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Future[Any]:
        """Run a method of the client on the client's event loop, where it is a coroutine."""

        async def call() -> Any:
            return await function(*arguments, **keywords)

        if self.client.status != "running":
            raise ClusterError(f"Lost the scheduler at {self.address}: the connection is closed.")
        loop: Any = self.client.loop
        return asyncio.run_coroutine_threadsafe(call(), loop.asyncio_loop)

    def _watched(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Wait for a call for as long as the scheduler answers and has workers."""
        call = self._start(function, *arguments, **keywords)
        try:
            while not wait([call], _POLL_SECONDS).done:
                self._require_a_worker()
            return call.result()
        finally:
            call.cancel()

    def _ask(self, question: str, seconds: float | None = None, **arguments: Any) -> Any:
        with self._translated():
            call = self._start(lambda: getattr(self.client.scheduler, question)(**arguments))
            deadline = time.monotonic() + (seconds or _ANSWER_SECONDS)
            while not wait([call], 0.2).done:
                if self.client.status != "running" or time.monotonic() > deadline:
                    call.cancel()
                    raise OSError("it does not answer")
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

        def on_workers(function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
            new.intersection_update(self._ask("ncores"))  # Dask would try a dead worker's address for 30 s
            with self._translated():
                answers = self._watched(self.client.run, function, *arguments, workers=list(new), on_error="return")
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

    def _on_scheduler(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        try:
            with self._translated():
                return {"the scheduler": self._watched(self.client.run_on_scheduler, function, *arguments)}
        except ImportError as error:
            return {"the scheduler": error}

    def _require_versions(self, run: Callable[..., dict[str, Any]]) -> None:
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
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except KilledWorker as error:
            raise ClusterError(
                f"Workers keep dying on the same task, most likely for lack of memory: {error}"
            ) from error
        except (OSError, CancelledError, ClosedClientError, ValueError) as error:
            if isinstance(error, ValueError) and "IOStream" not in str(error):
                raise  # not Tornado's word for a connection that closed just before its TLS handshake
            if self.client.status == "running" and isinstance(error, OSError) and error.errno is not None:
                raise  # a task's own error, such as a full disk
            cause = error if isinstance(error, OSError) else "the connection is closed"
            raise ClusterError(f"Lost the scheduler at {self.address}: {cause}.") from error


async def _finished(futures: list[Any]) -> None:
    for future in futures:
        if (error := await future.exception()) is not None:
            raise error
        if future.cancelled():
            raise CancelledError
