"""A source on a runner: what is read, what is kept and where."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast
from uuid import uuid4

from mcqr_dist.arrays import Floats
from mcqr_dist.data.rows import Rows, Source, noting_checksum, require_unchanged, row_ranges, too_few_rows
from mcqr_dist.execution.journal import Journal
from mcqr_dist.execution.partitions import Partitions, add_all
from mcqr_dist.execution.passes import Passes
from mcqr_dist.execution.runner import Runner
from mcqr_dist.kernels import announcing_compilation
from mcqr_dist.model.dealing import deal
from mcqr_dist.model.design import Columns, Moments, moments
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.sampling import Distinct, SampleSizes, even_sample
from mcqr_dist.progress import Listener, Progress

_LOCAL_CELLS = 2**18  # data with this few values is faster to work on here than through tasks
_EXTRA_COLUMNS = 5  # weights, row numbers and the like, which are kept beside X and Y
_FORMS = 5  # of the rows, that a fit with absorbed effects may hold at once


class Dataset:
    """A source on a runner. Opening it reads the rows once, for their moments and an even sample."""

    def __init__(
        self,
        source: Source,
        runner: Runner,
        cleanup: ExitStack,
        listener: Listener,
        checkpoint: Path | None,
        rows: Partitions[Rows] | None = None,
    ) -> None:
        """`rows` stand in for the source's pieces, if those are on the runner already."""
        self.source, self.runner, self._cleanup, self._listener = source, runner, cleanup, listener
        self.journal = None if checkpoint is None else Journal(checkpoint, self.report)
        cleanup.enter_context(announcing_compilation(listener))
        if source.probe is not None:
            runner.require_same(source.probe, source.name)
        self.width = len(source.covariates) + len(source.responses)
        self.is_small = source.n_rows * self.width <= _LOCAL_CELLS
        size = 8 * source.n_rows * (self.width + _EXTRA_COLUMNS)
        room = runner.cache_bytes(source.in_memory)
        self._fits, self._room = size <= room, room
        self.report(Progress("reading"))
        rows = rows or Partitions[Rows].of(runner, source.pieces)
        self.rows = rows.kept() if 2 * size <= room or (source.in_memory and not runner.shares_memory) else rows
        origin, p = source.origin, len(source.covariates)
        share = SampleSizes.of(source.n_rows, p, self.width - p).held / max(source.n_rows, 1)
        (total, self.even, self.distinct), seen = self.rows.total(partial(noting_checksum, partial(_survey, share)))
        self.rows = self.rows.map(partial(require_unchanged, source.name, seen))
        total = replace(total, n_dropped=total.n_dropped + origin.n_dropped, reasons=total.reasons + origin.reasons)
        if total.n_rows < p + 2:
            raise too_few_rows(total.n_rows, p, total.n_dropped, total.reasons)
        self.moments, self.digest = total, f"{total.digest:016x}"

    def report(self, progress: Progress) -> None:
        self._listener(progress)
        self.runner.report(self.source.name, progress)

    def kept[T](self, rows: Partitions[T]) -> Partitions[T]:
        """Another form of the rows, held in memory if there is room."""
        return rows.kept() if self._fits and not self.is_small else rows

    def held[T](self, rows: Partitions[T], row_bytes: int | None = None) -> Partitions[T]:
        """One of several forms of the rows that are each made only once: in memory if all fit, and else on disk."""
        return rows.kept() if self._has_room(row_bytes) else self._on_disk(rows)

    def held_passes[T](self, passes: Passes[T], row_bytes: int | None = None) -> Passes[T]:
        return Passes(self.held(passes.rows, row_bytes)) if isinstance(passes.rows, Partitions) else passes

    def dealt[T, R](
        self, cut: Callable[[Rows], list[tuple[int, T]]], count: int, join: Callable[[T], R]
    ) -> Partitions[R]:
        """The rows shuffled into `count` partitions and held. Each must get a piece, and `join` takes their sum."""
        pieces = cast(Partitions[T], self.rows.shuffled(cut, count, None if self._has_room(None) else self._folder()))
        return self.held(pieces.map(join))

    def derived(self, source: Source, rows: Partitions[Rows]) -> Dataset:
        """A data set of rows that were made from these, and are held."""
        derived = Dataset(source, self.runner, self._cleanup, self._listener, None, rows)
        derived.journal = self.journal
        return derived

    def _has_room(self, row_bytes: int | None) -> bool:
        size = self.source.n_rows * (row_bytes or 8 * (self.width + _EXTRA_COLUMNS))
        return _FORMS * size <= self._room or not self.runner.shares_memory  # workers spill by themselves

    def _folder(self) -> Path:
        return Path(self._cleanup.enter_context(TemporaryDirectory(prefix="mcqr-blocks-")))

    def _on_disk[T](self, rows: Partitions[T]) -> Partitions[T]:
        folder = self._folder()
        return Partitions.of(self.runner, [(load, ()) for load in rows.map(partial(_spill, folder)).collect()])

    def passes[T](self, rows: Partitions[T], *made_by: object) -> Passes[T]:
        """The rows, ready for queries. Their answers are checkpointed under whatever the rows were `made_by`."""
        return Passes(add_all(*rows.collect())) if self.is_small else Passes(rows, self._journal(*made_by))

    def blocks(self, rows: Partitions[Residuals], steps: Floats, *made_by: object) -> Passes[Residuals]:
        """The residuals in random order, for the block stage, from rows that are keyed by their content."""
        on_disk = self.runner.shares_memory and not self._fits
        dealt = deal(rows, steps, len(row_ranges(self.moments.n_rows, self.width)), self._folder() if on_disk else None)
        # A partition that was dealt no rows is None, which passes skip.
        held = cast(Partitions[Residuals], self._on_disk(dealt) if on_disk else dealt.kept())
        return Passes(held, self._journal(steps, *made_by))

    def spread[T, R](self, rows: T, jobs: Sequence[Callable[[T], R]]) -> Iterator[R]:
        """Run each job on all the rows of a small data set, a few jobs for each worker at a time."""
        held = Partitions.of(self.runner, [(partial(add_all, rows), ())]).kept()
        start = 0
        while start < len(jobs):
            count = 2 * self.runner.slots()
            yield from held.fan(jobs[start : start + count]).collect()
            start += count

    def _journal(self, *made_by: object) -> Journal | None:
        return self.journal and self.journal.of(self.moments.digest, len(self.source.pieces), *made_by)


def _survey(share: float, rows: Rows) -> tuple[Moments, Columns, Distinct | None]:
    return moments(rows), even_sample(share, rows), Distinct.of(rows)


def _spill[T](folder: Path, rows: T) -> Callable[[], T]:
    path = folder / uuid4().hex
    path.write_bytes(pickle.dumps(rows))
    return partial(_restore, path)


def _restore(path: Path) -> Any:
    return pickle.loads(path.read_bytes())  # from a private folder that this process made
