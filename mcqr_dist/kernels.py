"""Compiling loops with Numba, and saying so when it takes time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from numba import njit
from numba.core import event

from mcqr_dist.progress import Listener, Progress

_SETTINGS: Any = {"nogil": True, "fastmath": {"contract", "reassoc", "nsz", "arcp"}, "error_model": "numpy"}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, and cache beside the package or, if that is read-only, in the user's cache folder."""
    try:
        return njit(cache=True, **_SETTINGS)(function)
    except RuntimeError:  # Numba found no folder that it can write to
        return njit(**_SETTINGS)(function)


class _Announcer(event.Listener):
    def __init__(self, listener: Listener) -> None:
        self.unsaid = [listener]

    def on_start(self, event: Any) -> None:
        listeners, self.unsaid = self.unsaid, []
        for listener in listeners:
            listener(Progress("compiling kernels, which later runs reuse"))

    def on_end(self, event: Any) -> None:
        pass


@contextmanager
def announcing_compilation(listener: Listener) -> Iterator[None]:
    """Numba sends this event only for a kernel that is not in its cache."""
    with event.install_listener("numba:compile", _Announcer(listener)):
        yield
