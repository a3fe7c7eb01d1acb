"""A sequence of partitions, and the sums over it."""

import operator
import pickle
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast
from uuid import uuid4

from dask.task_spec import Task, TaskRef

from mcqr_dist.errors import MCQRError
from mcqr_dist.execution.runner import Graph, Runner
from mcqr_dist.execution.threads import single_blas_thread

if TYPE_CHECKING:
    from dask.delayed import Delayed


_FAN_IN = 8
_SEQUENCES = (tuple, list)


def add[T](left: T | None, right: T) -> T:
    """Add two results: tuples and lists item by item, anything else by `+`. None adds nothing."""
    if left is None or right is None:
        return right if left is None else left
    if isinstance(left, _SEQUENCES) and isinstance(right, _SEQUENCES):
        items = [add(a, b) for a, b in zip(left, right, strict=True)]
        return getattr(left, "_make", type(left))(items)
    return operator.add(left, right)


def add_all[T](*results: T) -> T:
    """The sum of no results is None."""
    return reduce(add, results, cast(T, None))


class _Recipe(NamedTuple):
    """Functions to apply in turn, the first of them to the inputs."""

    steps: tuple[Callable[..., object], ...]
    inputs: tuple[TaskRef, ...]


@dataclass(frozen=True)
class Partitions[T]:
    """Partitions that are computed on demand. What is kept is only a cache: every one can be made again."""

    runner: Runner
    graph: Graph
    recipes: list[_Recipe]

    @classmethod
    def of(cls, runner: Runner, pieces: Sequence[tuple[Callable[..., T], tuple["Delayed", ...]]]) -> Partitions[T]:
        """Each piece is a function and the Dask delayed objects whose results it takes."""
        graph: Graph = {}
        for shared in {id(item.dask): item.dask for _, inputs in pieces for item in inputs}.values():
            graph.update(shared)
        return cls(runner, graph, [_Recipe((load,), tuple(TaskRef(i.key) for i in inputs)) for load, inputs in pieces])

    def map[R](self, function: Callable[[T], R]) -> Partitions[R]:
        recipes = [_Recipe((*steps, function), inputs) for steps, inputs in self.recipes]
        return Partitions(self.runner, self.graph, recipes)

    def fan[R](self, functions: Sequence[Callable[[T], R]]) -> Partitions[R]:
        """Each of the functions applied to each partition."""
        return Partitions(self.runner, self.graph, [r for function in functions for r in self.map(function).recipes])

    def kept(self) -> Partitions[T]:
        graph, held = self.runner.keep(*self._tasks())
        return Partitions(self.runner, graph, [_Recipe((), (item,)) for item in held])

    def collect(self, start: int = 0, stop: int | None = None) -> list[T]:
        return cast(list[T], self.runner.compute(*replace(self, recipes=self.recipes[start:stop])._tasks()))

    def total[R](self, function: Callable[[T], R]) -> R:
        """Add `function` over the partitions, along a tree that depends on their number alone."""
        graph, keys = self.map(function)._tasks()
        while len(keys) > (_FAN_IN if self.runner.shares_memory else 1):
            runs = [keys[start : start + _FAN_IN] for start in range(0, len(keys), _FAN_IN)]
            sums = [_Recipe((add_all,), tuple(map(TaskRef, run))) for run in runs]
            graph, keys = Partitions[R](self.runner, graph, sums)._tasks()
        return cast(R, add_all(*self.runner.compute(graph, keys)))

    def shuffled[R](
        self, deal: Callable[[T], list[tuple[int, R]]], count: int, folder: Path | None
    ) -> Partitions[R | None]:
        """`deal` cuts a partition into numbered pieces, and partition j of the result adds up the pieces numbered j.

        On this machine's threads they are cut at once, and wait in `folder`, or without one in memory.
        """
        if self.runner.shares_memory:
            waiting = self.map(deal).map(partial(_put_aside, count, folder)).collect()
            return Partitions.of(self.runner, [(partial(_gather, waiting, j), ()) for j in range(count)])
        from dask.bag.core import Bag, groupby_tasks

        recipes = self.map(deal).recipes + [_Recipe((list,), ())] * (count - len(self.recipes))
        graph, keys = replace(self, recipes=recipes)._tasks()
        # Dask's own hash would send piece j to any of its partitions, of which there may be more than `count`.
        grouped = groupby_tasks(Bag(graph, keys[0][0], len(keys)), operator.itemgetter(0), hash=int)
        joins = [_Recipe((_join,), (TaskRef((grouped.name, j)),)) for j in range(count)]
        return Partitions(self.runner, dict(grouped.dask), joins)

    def _tasks(self) -> tuple[Graph, list[tuple[str, int]]]:
        # The name is fresh, so that Dask never answers from an older task with the same key.
        name = f"mcqr-{uuid4().hex}"
        keys = [(name, number) for number in range(len(self.recipes))]
        tasks = (Task(key, partial(run_steps, r.steps), *r.inputs) for key, r in zip(keys, self.recipes, strict=True))
        return {**self.graph, **dict(zip(keys, tasks, strict=True))}, keys


def run_steps(steps: tuple[Callable[..., object], ...], *values: object) -> object:
    try:
        with single_blas_thread():
            for step in steps:
                values = (step(*values),)
        return values[0]
    except MCQRError as error:
        alone = type(error)(*error.args)
    raise alone  # an error whose cause cannot be pickled would leave a worker as a bare Exception


def _join[T](groups: list[tuple[int, list[tuple[int, T]]]]) -> T | None:
    return add_all(*(piece for _, pieces in groups for _, piece in pieces))


def _put_aside[T](count: int, folder: Path | None, pieces: list[tuple[int, T]]) -> Callable[[int], T | None]:
    """Returns what fetches a piece by its number."""
    if folder is None:
        return dict(pieces).get
    places = array("q", [-1]) * count
    with (path := folder / uuid4().hex).open("wb") as file:
        for number, piece in pieces:
            places[number] = file.tell()
            pickle.dump(piece, file, pickle.HIGHEST_PROTOCOL)

    def fetch(number: int) -> T | None:
        if places[number] < 0:
            return None
        with path.open("rb") as file:
            file.seek(places[number])
            return cast(T, pickle.load(file))  # from a private folder that this process made

    return fetch


def _gather[T](waiting: list[Callable[[int], T | None]], number: int) -> T | None:
    return add_all(*(fetch(number) for fetch in waiting))
