"""A fitted model applied to data, one block at a time, in memory that does not grow with the rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.data.blocks import Block, ModelColumns, open_blocks
from mcqr_dist.data.streams import NamedArrays, ahead
from mcqr_dist.errors import InputError
from mcqr_dist.execution.threads import single_blas_thread
from mcqr_dist.files import PathLike
from mcqr_dist.inference.regions import Region
from mcqr_dist.inference.spread import LocationScale
from mcqr_dist.kernels import announcing_compilation
from mcqr_dist.model.screening import SET_ASIDE, Screen
from mcqr_dist.options import ReadOptions
from mcqr_dist.progress import Listener, Progress


class Applied:
    """A block's predictions (d, n) and, if it has responses, its residuals and ranks."""

    def __init__(self, block: Block, estimates: Floats, region: Callable[[], Region], screen: Screen | None) -> None:
        self.block, self._region, self.screen = block, region, screen
        with np.errstate(over="ignore", invalid="ignore"):
            self.predictions = estimates[:, 1:] @ block.x.T + estimates[:, :1]
            if block.effects is not None:
                self.predictions += block.effects.T
        self.predictions[~np.isfinite(self.predictions)] = np.nan

    @property
    def region(self) -> Region:
        return self._region()

    @cached_property
    def residuals(self) -> Floats:
        assert self.block.y is not None
        return np.subtract(self.block.y.T, self.predictions, order="C")

    @cached_property
    def local(self) -> LocationScale | None:
        """The centre and the scales of the residuals at each row, unless they are the same everywhere."""
        return None if self.region.spread is None else self.region.spread.at(self.block.x.T, self.predictions)

    @cached_property
    def standardised(self) -> Floats:
        return self.residuals if self.local is None else self.local.standardised(self.residuals)

    @cached_property
    def measures(self) -> tuple[Floats, Floats]:
        """The norm of each standardised residual's image, and its whitened length."""
        return self.region.measure(self.standardised)

    def intervals(self, ends: Floats) -> Floats:
        """The lower and upper ends (2, d, n) of each response, from those (2, d) of its standardised residual."""
        if (spread := self.region.interval_spread) is None:
            return self.predictions + ends[:, :, None]
        return self.predictions + spread.at(self.block.x.T, self.predictions).restored(ends[:, :, None])

    @cached_property
    def set_aside(self) -> np.ndarray:
        """Whether the fit's screen leaves each row under half its weight."""
        aside, complete = np.zeros(len(self.block.index), bool), np.isfinite(self.residuals).all(axis=0)
        if self.screen is not None and self.block.y is not None:
            net = self.block.y if self.block.effects is None else self.block.y - self.block.effects
            x, y = (np.ascontiguousarray(values[complete].T) for values in (self.block.x, net))
            aside[complete] = self.screen.judge(x, y).kept < SET_ASIDE
        return aside


@dataclass(frozen=True)
class Application:
    data: object
    model: ModelColumns
    estimates: Floats
    region: Callable[[], Region]  # predictions alone never call it, so they do not wait for its calibration
    screen: Screen | None
    reading: ReadOptions
    listener: Listener

    def map[R](self, function: Callable[[Applied], R], responses: bool | None) -> Iterator[R]:
        """`function` of each block, in order. `responses` is as for `open_blocks`."""

        def work(load: Callable[[], Block]) -> tuple[R, int]:
            block = load()
            return function(Applied(block, self.estimates, self.region, self.screen)), len(block.index)

        done = 0
        with single_blas_thread(), announcing_compilation(self.listener):
            for result, rows in ahead(work, open_blocks(self.data, self.model, responses, self.reading)):
                self.listener(Progress("applying the fit", done := done + rows, unit="row"))
                yield result

    def one_row(self) -> Applied:
        """The data's only row."""
        blocks = [*islice(self.map(lambda applied: applied, False), 2)]
        if sum(len(applied.block.index) for applied in blocks) != 1:
            raise InputError("A region is drawn at one row of covariates. Give just one, such as frame.iloc[[0]].")
        if np.isnan(blocks[0].predictions).any():
            raise InputError("The row to draw the region at has a missing value. Give a complete one.")
        return blocks[0]

    def write(self, out: PathLike, ends: Floats | None) -> int:
        """Write predictions, any intervals and, if the data has responses, residuals, ranks and who is set aside."""
        from mcqr_dist.data.outputs import write_table

        def columns(applied: Applied) -> NamedArrays:
            def named(suffix: str, values: Floats) -> NamedArrays:
                return {f"{name}_{suffix}": row for name, row in zip(self.model.responses, values, strict=True)}

            table = {"row": applied.block.index} | named("predicted", applied.predictions)
            if ends is not None:
                lower, upper = applied.intervals(ends)
                table |= named("lower", lower) | named("upper", upper)
            if applied.block.y is not None:
                table |= named("residual", applied.residuals) | {"rank": applied.region.rank(applied.measures[0])}
                table |= {"set_aside": applied.set_aside} if self.screen else {}
            return table

        return write_table(out, self.map(columns, None))
