"""One worker process. Standard input brings its orders and keys, and closes when its parent is gone."""

import asyncio
import gc
import json
import logging
import os
import shutil
import sys
import threading
from concurrent.futures import Future
from importlib import import_module
from typing import NoReturn

from mcqr_dist.cluster.settings import CONNECT_SECONDS, DASK, LOOPBACK, security_of

_TASKS = "mcqr_dist.inference.bootstrap"
_LEAVING = threading.Lock()


def main(scratch: str) -> None:
    orders: Future[str] = Future()
    threading.Thread(target=_follow_parent, args=(orders, scratch), daemon=True).start()
    import_module("distributed")
    import_module(_TASKS)  # now, while the scheduler starts, and not in the middle of a pass
    gc.freeze()
    try:
        asyncio.run(_work(scratch, **json.loads(orders.result())))
    except (OSError, RuntimeError) as error:
        print(f"A worker could not join the scheduler: {error.__cause__ or error}", file=sys.stderr, flush=True)
        _leave(scratch, 1)
    _leave(scratch, 0)


def _follow_parent(orders: Future[str], scratch: str) -> None:
    with os.fdopen(0, closefd=False) as parent:
        for line in parent:
            orders.set_result(line)
    _leave(scratch, 0)


def _leave(scratch: str, status: int) -> NoReturn:
    """Exit without waiting for a task. A parent's death ends the scheduler too, so both threads may come here."""
    with _LEAVING:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(status)


async def _work(scratch: str, address: str, keys: str, memory_limit: str | float, log_level: str) -> None:
    import dask
    from distributed import Worker
    from distributed.comm import get_address_host
    from distributed.utils import get_ip

    dask.config.set(DASK)
    logging.getLogger("distributed").setLevel(log_level)
    worker = await Worker(
        address,
        host=get_ip(get_address_host(address)),
        protocol="tls",
        security=security_of(keys),
        nthreads=1,
        memory_limit=memory_limit,
        local_directory=scratch,
        dashboard_address=f"{LOOPBACK}:0",
        death_timeout=2 * CONNECT_SECONDS,
        startup_information={"pid": lambda _: os.getpid()},
    )
    await worker.finished()


if __name__ == "__main__":
    main(sys.argv[1])
