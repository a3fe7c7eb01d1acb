"""What the command line does to start sooner. The library changes nothing in its caller's process.

On small data most of a command's time is imports. The savings are CPU time, measured on `fit` with 2,000 rows.
"""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def few_collections() -> Iterator[None]:
    """Imports make many objects and no garbage, and the exit would search them all again. Saves 0.6 s."""
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.freeze()


@contextmanager
def pot_alone() -> Iterator[None]:
    """If a fit imports POT, it leaves out libraries that `emd` has no use for. Saves 0.6 s, and more beside PyTorch."""
    for framework in ("PYTORCH", "JAX", "CUPY", "TENSORFLOW"):
        os.environ.setdefault(f"POT_BACKEND_DISABLE_{framework}", "1")  # local workers inherit it
    hidden = [name for name in ("sklearn", "networkx") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
