"""Rows that answer queries: a sample held here, or the whole data wherever it lives."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from mcqr_dist.execution.partitions import Partitions

T = TypeVar("T")
R = TypeVar("R")

Query = Callable[[Any], Any]
Search = Generator[Query, Any, R]  # yields queries, is sent their sums over the rows, and returns its result


class Sweeps(Generic[T]):
    """Answers queries with their sums over the rows, and counts the passes."""

    def __init__(self, rows: T | Partitions[T]) -> None:
        self.rows = rows
        self.passes = 0

    def total(self, query: Callable[[T], R]) -> R:
        self.passes += 1
        return self.rows.total(query) if isinstance(self.rows, Partitions) else query(self.rows)

    def totals(self, *queries: Query) -> list[Any]:
        """Answer several queries in one pass."""
        return self.total(partial(_answer, queries))

    def run(self, searches: Sequence[Search[R]], after_pass: Callable[[], None] = lambda: None) -> list[R]:
        """Run searches side by side, so that one read of the rows serves them all."""
        results: dict[int, R] = {}
        answers: dict[int, Any] = dict.fromkeys(range(len(searches)))
        started = False
        while True:
            queries = {}
            for number, answer in answers.items():
                try:
                    queries[number] = searches[number].send(answer)
                except StopIteration as end:
                    results[number] = end.value
            if started:
                after_pass()
            if not queries:
                return [results[number] for number in range(len(searches))]
            answers = dict(zip(queries, self.totals(*queries.values()), strict=True))
            started = True


def _answer(queries: Sequence[Query], rows: Any) -> list[Any]:
    return [None if rows is None or len(rows) == 0 else query(rows) for query in queries]
