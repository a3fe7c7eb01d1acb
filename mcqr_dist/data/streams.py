"""Streams of columns: cutting them evenly, and working ahead of their consumer."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from dask.system import CPU_COUNT

NamedArrays = dict[str, np.ndarray]  # their first axes run over the same rows

_MAX_THREADS = 8


def ahead[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map` on threads, in order, holding only a few items at a time."""
    threads, running = min(CPU_COUNT, _MAX_THREADS), deque[Future[R]]()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def recut(stream: Iterable[NamedArrays], size: int) -> Iterator[NamedArrays]:
    """The same rows in runs of `size`, so that nothing depends on how they were batched."""
    run: NamedArrays = {}
    filled = 0
    for columns in stream:
        start, length = 0, len(next(iter(columns.values())))
        while take := min(size - filled, length - start):
            if filled == 0:
                run = {name: np.empty((size, *values.shape[1:]), values.dtype) for name, values in columns.items()}
            for name, values in columns.items():
                run[name][filled : filled + take] = values[start : start + take]
            start, filled = start + take, (filled + take) % size
            if filled == 0:
                yield run
    if filled:
        yield {name: values[:filled] for name, values in run.items()}
