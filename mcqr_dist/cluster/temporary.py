"""Local workers that last for one call."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from mcqr_dist.cluster.crew import Crew
from mcqr_dist.cluster.settings import DASK, LOOPBACK
from mcqr_dist.errors import ClusterError

if TYPE_CHECKING:
    from distributed import Client

_START_SECONDS = 300


@contextmanager
def local_workers(count: int) -> Iterator["Client"]:
    """Single-threaded worker processes on loopback, with throwaway TLS keys so other users cannot join."""
    with ExitStack() as started:
        crew = started.enter_context(Crew())
        crew.scale(count)  # first, so that they load their libraries while this process loads these
        import dask
        from distributed import Client, LocalCluster

        from mcqr_dist.cluster.tls import new_keys, security_of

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
        started.callback(crew.scale, 0)  # before the scheduler closes, which would wait for each to say goodbye
        crew.direct(cluster.scheduler_address, keys, 1 / count, "CRITICAL")
        client = started.enter_context(Client(cluster, set_as_default=False))
        deadline = time.monotonic() + _START_SECONDS
        while len(cluster.scheduler.running) < count:
            if crew.failed.wait(0.01) or time.monotonic() > deadline:
                raise ClusterError(f"Only {len(cluster.scheduler.running)} of {count} local workers started.")
        yield client
