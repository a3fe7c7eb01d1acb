"""Passes over the rows, and the searches that ask for them.

A query is a pure function of some rows whose results add up. A search is a generator that yields queries and is sent
their sums over all rows. It never sees the rows, so one solver serves a sample in memory and a store on a cluster, and
several searches can share each read.
"""

from collections.abc import Callable, Generator, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol, Self

from mcqr_dist.execution.journal import Journal
from mcqr_dist.execution.partitions import Partitions, add

Query = Callable[[Any], object]
type Search[R] = Generator[Query, Any, R]

_SLAB_ROWS = 2**15  # a slab's working arrays stay in cache
_SLAB_CELLS = 2**23  # bounds a slab's coupling even if every row is shared among all points


class _Sliceable(Sized, Protocol):
    def __getitem__(self, rows: slice) -> Self: ...


def slab_rows(width: int) -> int:
    return max(1, min(_SLAB_ROWS, _SLAB_CELLS // max(width, 1)))


def slabs[S: _Sliceable](rows: S, width: int) -> Iterator[S]:
    """The rows in runs short enough to stay in cache and to hold `width` numbers each."""
    size = slab_rows(width)
    if len(rows) <= size:
        yield rows
    else:
        yield from (rows[start : start + size] for start in range(0, len(rows), size))


def in_slabs[S: _Sliceable, R](query: Callable[[S], R], rows: S, width: int) -> R:
    """The query's sum over the `slabs` of the rows."""
    return query(rows) if len(rows) <= slab_rows(width) else reduce(add, map(query, slabs(rows, width)))


def ask[T, R](query: Callable[[T], R]) -> Search[R]:
    """The search of one pass. Within a search, `yield from ask(query)` is the query's sum."""
    answer: R = yield query
    return answer


@dataclass(frozen=True)
class Several:
    """Queries that are answered in one pass. A partition with no rows adds nothing to them."""

    queries: Sequence[Query]

    def __call__(self, rows: Sized | None) -> list[object]:
        return [query(rows) if rows else None for query in self.queries]


class Stepper[R]:
    """A search under way. It waits for the answer to `query`, and once that is None it has its `result`."""

    result: R

    def __init__(self, search: Search[R]) -> None:
        self._search = search
        self.query: Query | None = None
        self.take(None)

    def take(self, answer: object) -> None:
        try:
            self.query = self._search.send(answer)
        except StopIteration as end:
            self.query, self.result = None, end.value

    def rest(self) -> Search[R]:
        """What is left of the search."""
        while self.query is not None:
            self.take((yield self.query))
        return self.result


def together[R](searches: Sequence[Search[R]], after_pass: Callable[[], None] = lambda: None) -> Search[list[R]]:
    """Run searches side by side, so that one read of the rows serves them all."""
    steppers = [*map(Stepper, searches)]
    while waiting := {stepper: stepper.query for stepper in steppers if stepper.query is not None}:
        for stepper, answer in zip(waiting, (yield Several(list(waiting.values()))), strict=True):
            stepper.take(answer)
        after_pass()
    return [stepper.result for stepper in steppers]


@dataclass(frozen=True)
class Passes[T]:
    """Rows that answer queries: a sample held here, or the whole data wherever it lives."""

    rows: T | Partitions[T]
    journal: Journal | None = None
    passenger: Stepper[Any] | None = None  # is answered on the passes that others make, and not checkpointed

    def map[R](self, function: Callable[[T], R]) -> Passes[R]:
        return Passes(self.rows.map(function) if isinstance(self.rows, Partitions) else function(self.rows))

    def unrecorded(self) -> Passes[T]:
        """For searches whose answers are not worth a checkpoint."""
        return Passes(self.rows)

    def total[R](self, query: Callable[[T], R]) -> R:
        """The query's sum over the rows."""
        answer: R = self._total(Several([query]))[0]
        return answer

    def run[R](self, searches: Sequence[Search[R]], after_pass: Callable[[], None] = lambda: None) -> list[R]:
        """Answer the searches' queries until each has its result."""
        stepper = Stepper(together(searches, after_pass))
        while (query := stepper.query) is not None:
            stepper.take(self._total(query) if self.journal is None else self.journal.answer(query, self._total))
        return stepper.result

    def _total(self, query: Query) -> Any:
        if self.passenger is not None and self.passenger.query is not None:
            answer, other = self.unrecorded()._total(Several([query, self.passenger.query]))
            self.passenger.take(other)
            return answer
        return self.rows.total(query) if isinstance(self.rows, Partitions) else query(self.rows)
