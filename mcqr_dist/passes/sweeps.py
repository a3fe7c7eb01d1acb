"""Rows that answer queries: a sample held here, or the whole data wherever it lives."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from mcqr_dist.execution.partitions import Partitions

if TYPE_CHECKING:
    from mcqr_dist.passes.journal import Journal

T = TypeVar("T")
R = TypeVar("R")

Query = Callable[[Any], Any]
Search = Generator[Query, Any, R]  # yields queries, is sent their sums over the rows, and returns its result


@dataclass(frozen=True)
class Several:
    """Queries that are answered in one pass. A partition with no rows adds nothing to them."""

    queries: Sequence[Query]

    def __call__(self, rows: Any) -> list[Any]:
        return [None if rows is None or len(rows) == 0 else query(rows) for query in self.queries]


def together(searches: Sequence[Search[R]], after_pass: Callable[[], None] = lambda: None) -> Search[list[R]]:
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
        answers = dict(zip(queries, (yield Several(list(queries.values()))), strict=True))
        started = True


class Sweeps(Generic[T]):
    """Answers queries with their sums over the rows."""

    def __init__(self, rows: T | Partitions[T], journal: "Journal | None" = None) -> None:
        self.rows, self.journal = rows, journal

    def map(self, function: Callable[[T], T]) -> "Sweeps[T]":
        return Sweeps(self.rows.map(function) if isinstance(self.rows, Partitions) else function(self.rows))

    def totals(self, *queries: Query) -> list[Any]:
        return self._total(Several(queries))

    def run(self, searches: Sequence[Search[R]], after_pass: Callable[[], None] = lambda: None) -> list[R]:
        search, answer = together(searches, after_pass), None
        while True:
            try:
                query = search.send(answer)
            except StopIteration as end:
                return end.value
            answer = self._total(query) if self.journal is None else self.journal.answer(query, self._total)

    def _total(self, query: Query) -> Any:
        return self.rows.total(query) if isinstance(self.rows, Partitions) else query(self.rows)
