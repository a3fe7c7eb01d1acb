"""Reaching a scheduler, named, given by address or started for one call, or saying why it cannot be reached."""

import asyncio
import logging
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from mcqr_dist.cluster import records
from mcqr_dist.cluster.records import ClusterRecord
from mcqr_dist.cluster.settings import CONNECT_SECONDS, DASK, LOOPBACK, new_keys, security_of
from mcqr_dist.cluster.supervisor import WorkerSupervisor
from mcqr_dist.errors import ClusterError, InputError

if TYPE_CHECKING:
    from distributed import Client, Security

_START_SECONDS = 300


def connect(name: str) -> "Client":
    """A `distributed` client of a named cluster, for other Dask work. Close it when done."""
    record = records.load(name)
    return client_at(_address(record), security_of(record.keys()))


def client_at(address: str, security: "Security | None" = None) -> "Client":
    """Without `security`, the certificates are those of Dask's configuration."""
    from distributed import Client, Security

    try:
        security = security or Security()
        if address.startswith("tls://") and security.get_connection_args("client")["ssl_context"] is None:
            raise InputError(
                f"{address} needs a certificate. Set distributed.comm.tls.ca-file, client.cert and client.key in "
                "Dask's configuration, or use --cluster NAME for a cluster from `mcqr-dist cluster up`."
            )
    except OSError as error:
        raise InputError(f"Cannot load the TLS files that Dask's configuration names: {error}") from error
    try:
        return Client(address, security=security, timeout=CONNECT_SECONDS, set_as_default=False)
    except ValueError as error:
        if "IOStream" in str(error):  # Tornado's word for a connection that closed just before its TLS handshake
            raise ClusterError(f"Cannot reach a scheduler at {address}: the connection is closed.") from error
        raise InputError(f"{address!r} is not a scheduler address such as tls://host:8786: {error}") from error
    except (OSError, TypeError, RuntimeError) as error:
        cause = str(error.__cause__ or "") or error
        raise ClusterError(f"Cannot reach a scheduler at {address}: {cause}") from error


@contextmanager
def local_workers(count: int) -> Iterator["Client"]:
    """Single-threaded worker processes on loopback, with throwaway TLS keys so other users cannot join."""
    with ExitStack() as started:
        supervisor = started.enter_context(WorkerSupervisor())
        supervisor.scale(count)  # first, so that they load their libraries while this process loads these
        import dask
        from distributed import Client, LocalCluster

        keys = new_keys()
        logging.getLogger("distributed.batched").setLevel(logging.WARNING)  # a traceback for each worker that we end
        started.enter_context(dask.config.set(DASK | {"distributed.scheduler.http.routes": []}))
        cluster = LocalCluster(
            n_workers=0,
            host=LOOPBACK,
            security=security_of(keys),
            dashboard_address=f"{LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        )
        started.enter_context(cluster)
        started.callback(supervisor.scale, 0)  # before the scheduler closes, which would wait for each to say goodbye
        supervisor.direct(cluster.scheduler_address, keys, 1 / count, "CRITICAL")
        client = started.enter_context(Client(cluster, set_as_default=False))
        deadline = time.monotonic() + _START_SECONDS
        while len(cluster.scheduler.running) < count:
            if supervisor.failed.wait(0.01) or time.monotonic() > deadline:
                raise ClusterError(f"Only {len(cluster.scheduler.running)} of {count} local workers started.")
        yield client


@contextmanager
def briefly(client: "Client") -> Iterator["Client"]:
    """Close the client afterwards, without waiting long for a scheduler that may be gone."""
    try:
        yield client
    finally:
        with suppress(OSError, ValueError):
            client.close(timeout=2)


def ask(record: ClusterRecord, question: str, **arguments: int) -> object:
    """Call one of the scheduler daemon's handlers. Unlike a client, this does not count as using the cluster."""
    address = _address(record)
    from distributed import rpc

    async def call() -> object:
        async with rpc(address, connection_args=security_of(record.keys()).get_connection_args("client")) as scheduler:
            return await asyncio.wait_for(getattr(scheduler, question)(**arguments), CONNECT_SECONDS)

    try:
        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs an event loop
            return thread.submit(asyncio.run, call()).result()
    except OSError as error:
        raise ClusterError(
            f"The scheduler of cluster {record.name} does not answer at {address} on {record.host}. "
            f"See `mcqr-dist cluster logs {record.name}`, or end it with `mcqr-dist cluster down {record.name}`."
        ) from error


def _address(record: ClusterRecord) -> str:
    name = record.name
    if record.is_stale():
        raise ClusterError(
            f"The scheduler of cluster {name} is no longer running. `mcqr-dist cluster logs {name}` may say why; "
            f"`mcqr-dist cluster up {name}` starts a new one and `mcqr-dist cluster down {name}` forgets it."
        )
    if record.plan.kind == "local" and record.process() is None:
        raise ClusterError(f"Cluster {name} is local to {record.host}, and this is {socket.gethostname()}.")
    if record.address is None:
        raise ClusterError(f"Cluster {name} is still starting.")
    return record.address
