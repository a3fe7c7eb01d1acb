"""Turning a choice of where to run into a runner."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mcqr_dist.execution.runner import Runner
from mcqr_dist.execution.threads import single_blas_thread
from mcqr_dist.options import Where


@contextmanager
def runner_at(where: Where) -> Iterator[Runner]:
    """Yield a runner, and stop afterwards whatever was started for it."""
    with ExitStack() as started:
        started.enter_context(single_blas_thread())
        if where.client is None and where.workers is None and where.scheduler is None:
            yield Runner()
            return
        from mcqr_dist.execution import remote

        client = where.client
        if where.workers is not None:
            client = started.enter_context(remote.local_workers(where.workers))
        elif where.scheduler is not None:
            client = started.enter_context(remote.connect(where.scheduler))
        yield remote.ClusterRunner(client, where.wait)
