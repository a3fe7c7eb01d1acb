"""Turning a choice of where to run into a runner."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from mcqr_dist.execution.runner import Runner
from mcqr_dist.execution.threads import single_blas_thread
from mcqr_dist.options import WhereOptions


@contextmanager
def runner_at(where: WhereOptions) -> Iterator[Runner]:
    """Yield a runner, and stop afterwards whatever was started for it."""
    with ExitStack() as started:
        started.enter_context(single_blas_thread())
        if all(place is None for place in (where["client"], where["workers"], where["cluster"], where["scheduler"])):
            _reuse_memory()
            yield Runner()
            return
        from mcqr_dist.cluster import connecting

        client = where["client"]
        if where["workers"] is not None:
            client = started.enter_context(connecting.local_workers(where["workers"]))
        elif where["cluster"] is not None:
            client = started.enter_context(connecting.briefly(connecting.connect(where["cluster"])))
        elif where["scheduler"] is not None:
            client = started.enter_context(connecting.briefly(connecting.client_at(where["scheduler"])))
        from mcqr_dist.execution.remote import ClusterRunner  # after local workers start, so that the imports overlap

        assert client is not None
        runner = started.enter_context(closing(ClusterRunner(client, where["wait"])))
        runner.await_workers()
        yield runner


def _reuse_memory() -> None:
    """Until glibc has seen a large block freed, it unmaps each partition's arrays, and the next faults them in."""
    np.empty(31 * 2**20, np.uint8)
