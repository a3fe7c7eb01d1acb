"""Where tasks run: on this machine's threads unless a subclass says otherwise."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

import dask.threaded
import psutil
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key

from mcqr_dist.progress import Progress

Graph = dict[Key, object]

STREAMING_CACHE = 500_000_000  # bytes; past this, data that lives in storage is read again on each pass


class Runner:
    """This machine's threads. They end with the runner."""

    shares_memory = True

    def compute(self, graph: Graph, keys: Sequence[Key]) -> list[object]:
        held = {key: node.value for key, node in graph.items() if isinstance(node, DataNode)}
        tasks = [task for key in keys if isinstance(task := graph[key], Task) and task.dependencies <= held.keys()]
        if len(tasks) == len(keys):
            return self._run(tasks, held)  # Dask would take a millisecond to order them
        return list(dask.threaded.get(graph, list(keys), pool=self._pool))

    def _run(self, tasks: list[Task], held: Graph) -> list[object]:
        """This thread works too, since waking another takes as long as a small task."""
        waiting, results = deque(enumerate(tasks)), dict[int, object]()

        def work() -> None:
            try:
                while taken := _next(waiting):
                    results[taken[0]] = taken[1](held)
            finally:
                waiting.clear()

        helpers = [self._pool.submit(work) for _ in range(min(self.slots(), len(tasks)) - 1)]
        work()
        for helper in helpers:
            helper.result()
        return [results[number] for number in range(len(tasks))]

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.slots())

    def keep(self, graph: Graph, keys: Sequence[Key]) -> tuple[Graph, list[TaskRef]]:
        """Compute the keys and hold their results where later tasks can refer to them."""
        held: Graph = {key: DataNode(key, value) for key, value in zip(keys, self.compute(graph, keys), strict=True)}
        return held, [TaskRef(key) for key in keys]

    def cache_bytes(self, in_memory: bool) -> float:
        """How much may be kept. `in_memory` says that the caller already holds the data in this process."""
        room = _available_memory(int(time.monotonic())) / 2
        return room if in_memory else min(room, STREAMING_CACHE)

    def slots(self) -> int:
        """How many tasks run at once."""
        return int(dask.system.CPU_COUNT)

    def report(self, job: str, progress: Progress) -> None:
        """Tell whoever watches the cluster how a job is going."""

    def require_same(self, probe: Callable[[], object], what: str) -> None:
        """Check that `probe` gives every worker the answer that it gives here."""


def _next[T](waiting: deque[T]) -> T | None:
    with suppress(IndexError):  # another thread took the last
        return waiting.popleft()
    return None


@lru_cache(1)
def _available_memory(second: int) -> float:
    """Read at most once a second, since a small fit would notice the cost."""
    available = float(psutil.virtual_memory().available)
    limit = Path("/sys/fs/cgroup/memory.max")  # psutil reports the host's memory inside a container
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        return min(available, float(text))
    return available
