"""Compiling loops with Numba, and saying so when it takes time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numba import njit
from numba.core import event
from numba.core.caching import FunctionCache

from mcqr_dist.arrays import Floats
from mcqr_dist.progress import Listener, Progress


def kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile on first use, and cache beside the package or, if that is read-only, in the user's cache folder."""
    compiled = njit(nogil=True, fastmath={"contract", "reassoc", "nsz", "arcp"}, error_model="numpy")(function)
    with suppress(RuntimeError):  # Numba found no folder that it can write to
        vars(compiled)["_cache"] = _OptionalCache(function)  # what `cache=True` does, with a cache of our choice
    return compiled


@njit(inline="always")
def line_of(values: Floats, line: int, start: int, count: int) -> Floats:
    """A run of one line. It is copied only if it has gaps, and a loop over it can use vectors."""
    return np.ascontiguousarray(values[line, start : start + count])


class _OptionalCache(FunctionCache):
    """A full disk costs a later run its head start, and this run nothing."""

    def save_overload(self, sig: object, data: object) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


class _Announcer(event.Listener):
    def __init__(self, listener: Listener) -> None:
        self.unsaid = [listener]

    def on_start(self, event: event.Event) -> None:
        listeners, self.unsaid = self.unsaid, []
        for listener in listeners:
            listener(Progress("compiling kernels, which later runs reuse"))

    def on_end(self, event: event.Event) -> None:
        pass


@contextmanager
def announcing_compilation(listener: Listener) -> Iterator[None]:
    """Numba sends this event only for a kernel that is not in its cache."""
    with event.install_listener("numba:compile", _Announcer(listener)):
        yield
