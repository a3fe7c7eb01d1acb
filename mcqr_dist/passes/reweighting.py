"""The rows under a bootstrap replicate's weights."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from mcqr_dist.passes.frame import Residuals
from mcqr_dist.passes.sweeps import Query, Search
from mcqr_dist.randomness import mix, uniform

R = TypeVar("R")


@dataclass(frozen=True)
class Reweighted:
    """A query under exponential weights, which are a function of the seed, the replicate and the row's unit."""

    query: Query
    seed: int
    replicate: int
    serial: int | None

    def __call__(self, rows: Residuals) -> Any:
        salt = mix(np.array([self.seed]), self.replicate)
        units = rows.index if rows.groups is None else rows.groups
        if self.serial is not None:  # runs of rows, cut at another place in each replicate
            units = (rows.index + int(salt[0]) % self.serial) // self.serial
        return self.query(replace(rows, weights=rows.weights * -np.log(uniform(units, salt))))


def reweighted(search: Search[R], seed: int, replicate: int, serial: int | None) -> Search[R]:
    answer = None
    while True:
        try:
            query = search.send(answer)
        except StopIteration as end:
            return end.value
        answer = yield Reweighted(query, seed, replicate, serial)
