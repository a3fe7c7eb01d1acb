"""A source on a runner: what is read, what is kept and where."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from mcqr_dist.arrays import Floats
from mcqr_dist.data.rows import Rows, Source, row_ranges, too_few_rows
from mcqr_dist.execution.partitions import Partitions, add_all
from mcqr_dist.execution.runner import Runner
from mcqr_dist.kernels import announcing_compilation
from mcqr_dist.passes.dealing import deal
from mcqr_dist.passes.design import Basis, Columns, Moments, moments, whiten
from mcqr_dist.passes.frame import Frame, Residuals, in_frame
from mcqr_dist.passes.journal import Journal
from mcqr_dist.passes.sweeps import Sweeps
from mcqr_dist.progress import Listener, Progress

_LOCAL_CELLS = 2**18  # data with this few values is faster to work on here than through tasks


class Dataset:
    """Takes the rows through their three forms (as read, whitened, residuals), keeping each if it fits."""

    def __init__(
        self, source: Source, runner: Runner, cleanup: ExitStack, listener: Listener, checkpoint: Path | None
    ) -> None:
        self.source, self.runner, self._cleanup, self._listener = source, runner, cleanup, listener
        self.journal = None if checkpoint is None else Journal(checkpoint, self.report)
        self._moments: Moments | None = None
        cleanup.enter_context(announcing_compilation(listener))
        if source.probe is not None:
            runner.require_same(source.probe, source.name)
        self.width = len(source.covariates) + len(source.responses)
        self.is_small = source.n_rows * self.width <= _LOCAL_CELLS
        size, room = 8 * source.n_rows * (self.width + 4), runner.cache_bytes(source.in_memory)
        self.fits = size <= room
        self._rows: Partitions[Any] = Partitions[Rows].of(runner, source.pieces)
        self._keep_raw = 2 * size <= room or (source.in_memory and not runner.shares_memory)

    def report(self, progress: Progress) -> None:
        self._listener(progress)
        self.runner.report(self.source.name, progress)

    def moments(self) -> Moments:
        if self._moments is not None:
            return self._moments
        if self._keep_raw:
            self._rows = self._rows.kept()
        total, origin, p = self._rows.total(moments), self.source.origin, len(self.source.covariates)
        total = replace(total, n_dropped=total.n_dropped + origin.n_dropped, reasons=total.reasons + origin.reasons)
        if total.n_rows < p + 2:
            raise too_few_rows(total.n_rows, p, total.n_dropped, total.reasons)
        self._moments = total
        return total

    def columns(self, basis: Basis) -> Sweeps[Columns]:
        self._rows = self._advance(self._rows.map(partial(whiten, basis)))
        return self._sweeps()

    def blocks(self, frame: Frame, steps: Floats, n_rows: int, seed: int) -> Sweeps[Residuals]:
        """The residuals in random order, for the block stage. Call this before `residuals`."""
        if self.journal is not None:
            self.journal.depend_on(steps, seed)
        on_disk = self.runner.shares_memory and not self.fits
        dealt = deal(self._rows, frame, steps, len(row_ranges(n_rows, self.width)), seed, on_disk)
        if not on_disk:
            return Sweeps(dealt.kept(), self.journal)  # type: ignore[arg-type]
        folder = Path(self._cleanup.enter_context(TemporaryDirectory(prefix="mcqr-blocks-")))
        loads: list[Callable[[], Residuals]] = dealt.map(partial(_spill, folder)).collect()
        return Sweeps(Partitions.of(self.runner, [(load, ()) for load in loads]), self.journal)

    def residuals(self, frame: Frame) -> Sweeps[Residuals]:
        if self.journal is not None:
            self.journal.depend_on(self.moments().digest, len(self.source.pieces), frame, version("mcqr-dist"))
        self._rows = self._advance(self._rows.map(partial(in_frame, frame)))
        return self._sweeps()

    def spread(self, small: Sweeps[Any], jobs: Sequence[Callable[[Any], Any]]) -> Iterator[Any]:
        """Run each job on all the rows of a small data set, a few jobs for each worker at a time."""
        held = Partitions.of(self.runner, [(partial(add_all, small.rows), ())]).kept()
        start = 0
        while start < len(jobs):
            count = 2 * self.runner.slots()
            yield from held.fan(jobs[start : start + count]).collect()
            start += count

    def _advance(self, rows: Partitions[Any]) -> Partitions[Any]:
        return rows.kept() if self.fits and not self.is_small else rows

    def _sweeps(self) -> Sweeps[Any]:
        return Sweeps(add_all(*self._rows.collect())) if self.is_small else Sweeps(self._rows, self.journal)


def _spill(folder: Path, rows: Any) -> Callable[[], Any]:
    path = folder / uuid4().hex
    path.write_bytes(pickle.dumps(rows))
    return partial(_restore, path)


def _restore(path: Path) -> Any:
    return pickle.loads(path.read_bytes())  # from a private folder that this process made
