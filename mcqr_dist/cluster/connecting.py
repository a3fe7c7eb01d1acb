"""Reaching a scheduler, or saying why it cannot be reached."""

import asyncio
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from mcqr_dist.cluster import records
from mcqr_dist.cluster.records import Record
from mcqr_dist.cluster.settings import CONNECT_SECONDS
from mcqr_dist.errors import ClusterError, InputError

if TYPE_CHECKING:
    from distributed import Client, Security


def connect(name: str) -> "Client":
    """A `distributed` client of a named cluster, for other Dask work. Close it when done."""
    record = records.load(name)
    return client_at(_address(record), _security(record))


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
        raise InputError(f"{address!r} is not a scheduler address such as tls://host:8786: {error}") from error
    except (OSError, TypeError, RuntimeError) as error:
        raise ClusterError(f"Cannot reach a scheduler at {address}: {error.__cause__ or error}") from error


@contextmanager
def briefly(client: "Client") -> Iterator["Client"]:
    """Close the client afterwards, without waiting long for a scheduler that may be gone."""
    try:
        yield client
    finally:
        with suppress(OSError, ValueError):
            client.close(timeout=2)


def ask(record: Record, question: str, **arguments: Any) -> Any:
    """Call one of the keeper's handlers. Unlike a client, this does not count as using the cluster."""
    address = _address(record)
    from distributed import rpc

    async def call() -> Any:
        async with rpc(address, connection_args=_security(record).get_connection_args("client")) as scheduler:
            return await asyncio.wait_for(getattr(scheduler, question)(**arguments), CONNECT_SECONDS)

    try:
        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs an event loop
            return thread.submit(asyncio.run, call()).result()
    except OSError as error:
        raise ClusterError(
            f"The scheduler of cluster {record.name} does not answer at {address} on {record.host}. "
            f"See `mcqr-dist cluster logs {record.name}`, or end it with `mcqr-dist cluster down {record.name}`."
        ) from error


def _address(record: Record) -> str:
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


def _security(record: Record) -> "Security":
    from mcqr_dist.cluster.tls import security_of

    return security_of(record.keys())
