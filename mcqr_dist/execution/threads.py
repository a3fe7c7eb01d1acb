"""Holding BLAS to one thread, so that tasks do not fight over cores and sums come out the same everywhere."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import scipy.linalg  # noqa: F401  (the controller sees only libraries that are already loaded)
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_restorers: list[Callable[[], None]] = []  # one for each holder
_controller = cache(ThreadpoolController)


@contextmanager
def single_blas_thread() -> Iterator[None]:
    """The limit is process-wide, so the first to enter sets it and the last to leave lifts it."""
    with _lock:
        if _restorers:
            _restorers.append(_restorers[0])
        else:
            _restorers.append(_controller().limit(limits=1, user_api="blas").restore_original_limits)
            _give_up_control()
    try:
        yield
    finally:
        with _lock:
            restore = _restorers.pop()
            if not _restorers:
                restore()
                _give_up_control()


def _give_up_control() -> None:
    """threadpoolctl ignores every thread but the one that last set OpenBLAS's limit, until that one ends a `with`."""
    with _controller().limit(limits=None):
        pass
