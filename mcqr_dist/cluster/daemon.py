"""The scheduler daemon, which is the process behind a named cluster: its scheduler, and the upkeep of its workers."""

import asyncio
import ipaddress
import logging
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import replace
from typing import cast

import dask
from distributed import Scheduler
from distributed.scheduler import WorkerState
from distributed.utils import get_ip

from mcqr_dist.cluster import records
from mcqr_dist.cluster.launching import Census, Hosts, Launcher, host_name
from mcqr_dist.cluster.plan import BATCH_KINDS, Plan
from mcqr_dist.cluster.records import KEYS, ClusterRecord, ClusterStatus, JobStatus, WorkerStatus
from mcqr_dist.cluster.settings import DASK, JOBS, LOOPBACK, QUEUED, security_of
from mcqr_dist.errors import ClusterError

_TICK_SECONDS = 0.25
_RETRY_SECONDS = (5.0, 600.0)
# Dask's default adds a proxy to the workers' ports.
_PAGES = [f"distributed.http.{page}" for page in ("scheduler.prometheus", "scheduler.info", "health", "statics")]

logger = logging.getLogger("distributed.mcqr_dist")


class SchedulerDaemon:
    def __init__(self, record: ClusterRecord, scheduler: Scheduler, launcher: Launcher) -> None:
        self.record, self.scheduler, self.launcher = record, scheduler, launcher
        self.wanted: int = record.plan.workers
        self.asked = True  # for a number of workers that the launcher has not been given yet
        self.census, self.counted = Census(0), 0.0
        self.problem: str | None = None
        self.known: set[str] = set()
        self.pause, self.retry_at = _RETRY_SECONDS[0], 0.0
        scheduler.handlers.update(mcqr_status=self.status, mcqr_scale=self.scale)

    def scale(self, workers: int) -> None:
        self.wanted, self.asked = workers, True

    def status(self) -> ClusterStatus:
        scheduler = self.scheduler
        return {
            "name": self.record.name,
            "kind": self.record.plan.kind,
            "scheduler": {"address": scheduler.address, "host": self.record.host, "pid": self.record.pid},
            "dashboard": f"http://{LOOPBACK}:{scheduler.http_server.port}/status",
            "wanted": self.wanted,
            "launched": None if self.asked else self.census.launched,
            "queued": self.census.queued,
            "problem": self.problem,
            "workers": [_describe(worker) for worker in scheduler.workers.values()],
            "tasks": len(scheduler.tasks),
            "jobs": [
                cast(JobStatus, {key: job[key] for key in job if key != "client"}) for job in self._jobs().values()
            ],
        }

    async def tend(self) -> None:
        """Launch what was asked for, and replace what has ended if someone is waiting for it.

        Only then, so that a forgotten cluster stops costing anything when its jobs reach their walltime.
        """
        now, workers = time.monotonic(), set(self.scheduler.workers)
        in_use = bool(self.scheduler.clients.keys() - {"fire-and-forget"})
        if workers - self.known or not in_use:
            self.pause, self.retry_at = _RETRY_SECONDS[0], 0.0
        self.known = workers
        self.scheduler.set_metadata([JOBS], self._jobs())
        if self.asked or (in_use and self.census.launched < self.wanted and now >= self.retry_at):
            wanted = self.wanted
            self.retry_at, self.pause = now + self.pause, min(2 * self.pause, _RETRY_SECONDS[1])
            await self._count(after_scaling_to=wanted)
            self.asked = wanted != self.wanted
        elif self._is_due(now, len(workers)):
            await self._count()

    def _is_due(self, now: float, connected: int) -> bool:
        unsure = connected != self.census.launched or self.census.queued > 0
        return unsure and now >= self.counted + self.launcher.census_seconds

    async def _count(self, after_scaling_to: int | None = None) -> None:
        try:
            if after_scaling_to is not None:
                self.problem = None
                await asyncio.to_thread(self.launcher.scale, after_scaling_to)
            self.census = await asyncio.to_thread(self.launcher.census)
            if self.census.launched >= self.wanted:
                self.problem = None
        except (ClusterError, OSError) as error:
            self.problem = str(error)
            logger.error("%s", error)
        self.counted = time.monotonic()
        self.scheduler.set_metadata([QUEUED], self.census.queued)

    def _jobs(self) -> dict[str, dict[str, object]]:
        """The jobs that have not finished and whose driver is still connected."""
        jobs = self.scheduler.get_metadata([JOBS], {})
        return {key: job for key, job in jobs.items() if job and job["client"] in self.scheduler.clients}


def _describe(worker: WorkerState) -> WorkerStatus:
    return {
        "address": worker.address,
        "pid": worker.extra.get("pid"),
        "state": worker.status.name,
        "cpu_percent": worker.metrics.get("cpu", 0.0),
        "memory": worker.metrics.get("memory", 0),
        "memory_limit": worker.memory_limit,
        "tasks": len(worker.processing),
        "results": len(worker.has_what),
    }


def _listening_address(plan: Plan) -> str:
    """The one address of this machine that the workers will use."""
    if plan.kind == "local":
        return LOOPBACK
    if plan.listen or plan.kind in BATCH_KINDS:
        return plan.listen or get_ip()
    ours = []
    for host in plan.hosts:
        with suppress(socket.gaierror):  # a jump host may be alone in knowing the name
            ours.append(get_ip(socket.gethostbyname(host_name(plan, host))))
    return min(ours, key=lambda address: ipaddress.ip_address(address).is_loopback) if ours else get_ip()


def _launcher(record: ClusterRecord) -> Launcher:
    if record.plan.kind not in BATCH_KINDS:
        return Hosts(record)
    from mcqr_dist.cluster.batch import BatchJobs

    return BatchJobs(record)


async def _serve(record: ClusterRecord) -> None:
    keys, stopping = record.keys(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    scheduler = await Scheduler(
        host=_listening_address(record.plan),
        port=0,
        protocol="tls",
        security=security_of(keys),
        dashboard=True,
        dashboard_address=f"{LOOPBACK}:0",
    )
    record = replace(record, address=scheduler.address)
    daemon = SchedulerDaemon(record, scheduler, _launcher(record))
    record.save(record.folder)
    try:
        while not stopping.is_set() and scheduler.status.name == "running" and _still_wanted(record, keys):
            await daemon.tend()
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), _TICK_SECONDS)
    finally:
        await asyncio.to_thread(daemon.launcher.stop)
        await scheduler.close()


def _still_wanted(record: ClusterRecord, keys: str) -> bool:
    """Removing the folder stops the cluster, which is how `down` works from another login node."""
    try:
        return (record.folder / KEYS).read_text() == keys
    except OSError as error:
        return not isinstance(error, FileNotFoundError)  # a network file system may fail for a moment


def main(name: str, token: str) -> None:
    sys.stdin.read()  # `up` closes it once the record is in place
    record = records.load(name)
    if record.token == token:
        dask.config.set(DASK | {"distributed.scheduler.http.routes": _PAGES})
        try:
            asyncio.run(_serve(record))
        except (ClusterError, RuntimeError) as error:
            raise SystemExit(f"{error} {error.__cause__ or ''}") from error


if __name__ == "__main__":
    main(*sys.argv[1:])
