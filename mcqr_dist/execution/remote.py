"""Running tasks on a `distributed` cluster, without ever waiting for ever."""

import importlib.metadata
import logging
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from typing import Any

import dask
from dask.task_spec import TaskRef
from distributed import Client, KilledWorker, LocalCluster, Security

from mcqr_dist.errors import ClusterError, InputError
from mcqr_dist.execution.partitions import run_steps
from mcqr_dist.execution.runner import Graph, Runner

CONNECT_SECONDS = 15
_POLL_SECONDS = 2
_PACKAGES = ("mcqr-dist", "pot", "zarr")

# Nothing here needs the workers' web pages, and TLS does not cover them.
QUIET_WORKERS = {"distributed.worker.http.routes": [], "distributed.worker.profile.enabled": False}


class ClusterRunner(Runner):
    """A `distributed` client. `patience` is how many seconds the cluster may have no workers."""

    shares_memory = False

    def __init__(self, client: Client, patience: float) -> None:
        self.client, self.patience = client, patience
        self.address = client.scheduler.address if client.scheduler else "(closed)"
        with self._translated():
            self._await_workers()
            self._require_versions()

    def compute(self, graph: Graph, keys: list[Any]) -> list[Any]:
        with self._translated():
            futures = self._finish(graph, keys)
            return list(self.client.gather(futures))

    def keep(self, graph: Graph, keys: list[Any]) -> tuple[Graph, list[TaskRef]]:
        with self._translated():
            return {}, self._finish(graph, keys)

    def cache_bytes(self, in_memory: bool) -> float:
        return 0.35 * sum(worker["memory_limit"] or 2**32 for worker in self._workers().values())

    def slots(self) -> int:
        return max(1, sum(worker["nthreads"] for worker in self._workers().values()))

    def require_same(self, probe: Callable[[], Any], what: str) -> None:
        expected = probe()
        with self._translated():
            answers = self.client.run(run_steps, (probe,), on_error="return")
        for worker, answer in answers.items():
            if isinstance(answer, InputError):
                raise InputError(f"Worker {worker} cannot see {what}. Put it on storage that all share. ({answer})")
            if not isinstance(answer, BaseException) and answer != expected:
                raise InputError(f"Worker {worker} sees other data at {what} than this machine does.")

    def _finish(self, graph: Graph, keys: list[Any]) -> list[Any]:
        with warnings.catch_warnings():
            # Arrays travel inside the graph on purpose: scattered data would die with its worker.
            warnings.filterwarnings("ignore", message="Sending large graph")
            futures = self.client.get(graph, keys, sync=False)
        for future in futures:
            while future.status != "finished":
                try:
                    if (error := future.exception(timeout=_POLL_SECONDS)) is not None:
                        raise error
                except TimeoutError:
                    if future.status == "error":
                        raise
                    self._await_workers()
                if future.status == "cancelled":
                    future.result()
        return futures

    def _workers(self) -> dict[str, Any]:
        with self._translated():
            if self.client.status != "running" or self.client.scheduler is None:
                raise OSError("the connection is closed")
            identity = self.client.sync(
                self.client.scheduler.identity, n_workers=-1, callback_timeout=3 * CONNECT_SECONDS
            )
        return dict(identity["workers"])

    def _await_workers(self) -> None:
        deadline = time.monotonic() + self.patience
        while not self._workers():
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"The cluster at {self.address} has had no workers for {self.patience:g} s. "
                    "Start some, or allow longer with --wait."
                )
            time.sleep(0.2)

    def _require_versions(self) -> None:
        version = importlib.metadata.version  # a function that workers have even without this package
        for package in _PACKAGES:
            found = self.client.run(version, package, on_error="return")
            try:
                found["the scheduler"] = self.client.run_on_scheduler(version, package)
            except ImportError as error:
                found["the scheduler"] = error
            for where, theirs in found.items():
                if isinstance(theirs, ImportError | str) and theirs != version(package):
                    has = f"has {package} {theirs}" if isinstance(theirs, str) else f"lacks {package}"
                    raise InputError(f"On the cluster, {where} {has}. Install {package}=={version(package)} there.")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except KilledWorker as error:
            raise ClusterError(
                f"Workers keep dying on the same task, most likely for lack of memory: {error}"
            ) from error
        except (OSError, CancelledError) as error:
            raise ClusterError(f"Lost the scheduler at {self.address}: {error or type(error).__name__}") from error


def connect(address: str, security: Security | None = None) -> Client:
    try:
        return Client(address, security=security, timeout=CONNECT_SECONDS, set_as_default=False)
    except ValueError as error:
        raise InputError(f"{address!r} is not a scheduler address such as tls://host:8786: {error}") from error
    except (OSError, TypeError, RuntimeError) as error:
        raise ClusterError(f"Cannot reach a scheduler at {address}: {error.__cause__ or error}") from error


@contextmanager
def local_workers(count: int) -> Iterator[Client]:
    """Single-threaded worker processes on loopback, with throwaway TLS keys so other users cannot join."""
    with ExitStack() as started:
        started.enter_context(dask.config.set(QUIET_WORKERS | {"distributed.scheduler.http.routes": []}))
        with _children_ignore_ctrl_c():
            cluster = LocalCluster(
                n_workers=count,
                threads_per_worker=1,
                host="127.0.0.1",
                security=Security.temporary(),
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
            )
            started.enter_context(cluster)
        yield started.enter_context(Client(cluster, set_as_default=False))


@contextmanager
def _children_ignore_ctrl_c() -> Iterator[None]:
    """A terminal sends Ctrl-C to the workers too, which would each print a traceback. They inherit this mask."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # starting it later would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
