"""Running one search for each term side by side, and reporting each pass."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from mcqr_dist.passes.sweeps import Search, Sweeps
from mcqr_dist.progress import Listener, Progress

R = TypeVar("R")

Watch = Callable[[float], None]  # told the size of a term's UᵀπZ, in standard errors

PRICES, BLOCKS = "shared prices", "exact blocks"


class Stages:
    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.history: list[Progress] = []
        self.passes: Counter[str] = Counter()

    def run(self, name: str, rows: Sweeps[Any], search: Callable[..., Search[R]], *columns: Iterable[Any]) -> list[R]:
        """Call `search` with one item of each column and a `Watch`, as `map` would, and run the searches."""
        items = list(zip(*columns, strict=True))
        moments: dict[int, float] = {}

        def report() -> None:
            self.passes[name] += 1
            progress = Progress(name, self.passes[name], None, math.hypot(*moments.values()) if moments else None)
            if moments:
                self.history.append(progress)
            self.listener(progress)

        return rows.run([search(*item, partial(moments.__setitem__, t)) for t, item in enumerate(items)], report)
