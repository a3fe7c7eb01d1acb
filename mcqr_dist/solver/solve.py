"""The fit from end to end: standardise, start from an exact block, then finish by blocks or by shared prices."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.options import MAX_BLOCK_CELLS, ModelOptions
from mcqr_dist.passes.dataset import Dataset
from mcqr_dist.passes.design import Basis, Columns, Moments, least_squares
from mcqr_dist.passes.frame import CLIP, Frame, Residuals, in_frame, rescaled, scales_of
from mcqr_dist.passes.scores import Distinct
from mcqr_dist.passes.sweeps import Search, Sweeps
from mcqr_dist.passes.terms import Term, make_terms
from mcqr_dist.progress import Progress
from mcqr_dist.solver import bands
from mcqr_dist.solver.basis import make_basis
from mcqr_dist.solver.bundle import match_blocks
from mcqr_dist.solver.certificate import Solution, Yardstick
from mcqr_dist.solver.intercept import SOFTENING, find_centre
from mcqr_dist.solver.prices import Smooth, narrow, share_prices
from mcqr_dist.solver.stages import BLOCKS, PRICES, Stages, Watch
from mcqr_dist.solver.standardise import Standard, frame_rows, spans_two_clusters, standardise
from mcqr_dist.solver.start import climb

_SAMPLE_ROWS = 40_000  # the driver holds a subsample of up to this many rows, or as many as the frame needs
_SMALL_CELLS = 2**14  # rows times reference points up to which exact matching is the faster way to finish
_TIGHT = 0.005  # with a smaller tol, any data that fits in one block is finished by exact matching


@dataclass(frozen=True)
class Solved:
    """A fit in the frame's units, with what inference needs to go on from it."""

    moments: Moments
    basis: Basis
    standard: Standard
    least_squares: Floats  # (d, p), on z
    residuals: Sweeps[Residuals]
    sample: Residuals
    terms: list[Term]
    wide: list[Smooth]  # under the band that the standard errors use
    solutions: list[Solution]
    centre: Floats
    softening: float
    n: float  # the number of equally weighted rows that would be as informative
    n_distinct: float  # the same, counting copies of a row within a group once
    stage: str
    converged: bool
    stages: Stages

    @property
    def slopes(self) -> Floats:
        return stacked(self.solutions)

    @property
    def estimates(self) -> Floats:
        return in_data_units(self.standard.frame, self.basis, self.slopes, self.centre)


def stacked(solutions: list[Solution]) -> Floats:
    """The slopes (d, p) of all terms."""
    return np.vstack([solution.slopes for solution in solutions])


def in_data_units(frame: Frame, basis: Basis, slopes: Floats, centre: Floats) -> Floats:
    """The intercepts and then the coefficients (d, 1 + p) for a move away from the pilot."""
    colour = frame.colour()
    coef = (frame.slopes + colour @ slopes) @ basis.whitener
    return np.column_stack([frame.centre + colour @ centre - coef @ basis.mean, coef])


def solve(dataset: Dataset, options: ModelOptions) -> Solved:
    dataset.report(Progress("reading"))
    moments = dataset.moments()
    if options["serial"] is not None and options["serial"] > moments.n_rows / 2:
        raise InputError(
            f"serial is {options['serial']:,}, but standard errors need it under half the {moments.n_rows:,} rows."
        )
    basis = make_basis(moments, dataset.source.covariates)
    n_rows, n, p = moments.n_rows, moments.weight**2 / moments.squared_weight, len(basis.mean)

    dataset.report(Progress("standardising"))
    sample, standard, linear, n_distinct = _survey(dataset, basis, moments, n, options)
    terms = make_terms(options, standard.steps, standard.separate)
    blocks = None
    if options["method"] == "blocks":
        _require_block_size(min(options["block_size"], n_rows), terms)
        blocks = dataset.blocks(standard.frame, standard.steps * options["standardize"], n_rows, options["seed"])
    residuals = dataset.residuals(standard.frame)
    if blocks is None and _is_small(n_rows, p, terms, options):
        blocks = Sweeps(residuals.totals(_whole)[0])

    stages = Stages(dataset.report)
    wide, solutions = descend(sample, residuals, blocks, terms, n_rows, n, n_distinct, options, stages)
    if spans_two_clusters(standard.frame, sample, stacked(solutions)):
        frame, move = rescaled(standard.frame, scales_of(standard.frame.whitener))
        standard, sample, residuals = standard._replace(frame=frame), move(sample), residuals.map(move)
        terms, blocks = make_terms(options, standard.steps, standard.separate), blocks and blocks.map(move)
        wide, solutions = descend(sample, residuals, blocks, terms, n_rows, n, n_distinct, options, stages)

    dataset.report(Progress("intercept"))
    slopes = stacked(solutions)
    softening = float(np.hypot(SOFTENING, max(term.step for term in terms) / 2))
    [(centre, centred)] = residuals.run([find_centre(slopes, np.zeros(len(slopes)), softening, n, options["tol"])])
    # Far residuals were clipped around the pilot, which is harmless only while the fit stays near it.
    near = np.abs(slopes).max() < CLIP / 100 or not sample.stretch.any()
    return Solved(
        moments=moments,
        basis=basis,
        standard=standard,
        least_squares=linear,
        residuals=residuals,
        sample=sample,
        terms=terms,
        wide=wide,
        solutions=solutions,
        centre=centre,
        softening=softening,
        n=n,
        n_distinct=n_distinct,
        stage="prices" if blocks is None else "blocks",
        converged=bool(centred and near and all(solution.converged for solution in solutions)),
        stages=stages,
    )


def descend(
    sample: Residuals,
    residuals: Sweeps[Residuals],
    blocks: Sweeps[Residuals] | None,
    terms: list[Term],
    n_rows: int,
    n: float,
    n_distinct: float,
    options: ModelOptions,
    stages: Stages,
) -> tuple[list[Smooth], list[Solution]]:
    """Minimise each term: on samples, on all rows under a wide band, and then on `blocks` or under a narrow one."""
    starts = climb(sample, n_rows, terms, options["seed"], stages)
    yardsticks = [Yardstick(term, n, options["tol"] / np.sqrt(len(terms))) for term in terms]
    wide = stages.run(PRICES, residuals, partial(_widely, options, n_distinct, blocks is None), yardsticks, starts)
    if blocks is None:
        return wide, stages.run(PRICES, residuals, partial(_narrowly, options), yardsticks, wide)
    return wide, stages.run(BLOCKS, blocks, partial(_exactly, options), yardsticks, wide)


def _survey(
    dataset: Dataset, basis: Basis, moments: Moments, n: float, options: ModelOptions
) -> tuple[Residuals, Standard, Floats, float]:
    """Draw the sample and settle the frame. The same pass gives least squares and counts distinct rows."""
    columns = dataset.columns(basis)
    size = max(min(moments.n_rows // 8, _SAMPLE_ROWS), *frame_rows(moments.n_rows, len(basis.mean), dataset.width))
    draw = partial(Columns.sample, size=size, seed=options["seed"]) if moments.n_rows > 2 * size else _whole
    counts = [Distinct.of] if dataset.source.origin.groups else []
    drawn, linear, *distinct = columns.totals(draw, partial(least_squares, moments.y_mean), *counts)
    sample = drawn.normalised()
    standard = standardise(sample, columns, moments.n_rows, n, options)
    return in_frame(standard.frame, sample), standard, linear, min([n, *(rows.count() for rows in distinct)])


def _whole(rows: Columns) -> Columns:
    return rows


def _is_small(n_rows: int, p: int, terms: list[Term], options: ModelOptions) -> bool:
    """Whether to finish with the data as one exact block."""
    cells, unknowns = n_rows * max(term.size for term in terms), p * max(term.dim for term in terms)
    rounded = options["standardize"] and any(bands.smooths_rounding(term, options["tol"]) for term in terms)
    if n_rows > options["block_size"] or rounded:
        return False
    return options["tol"] < _TIGHT or (cells <= _SMALL_CELLS and unknowns <= 32)


def _require_block_size(rows: int, terms: list[Term]) -> None:
    if rows * (m := max(term.size for term in terms)) > MAX_BLOCK_CELLS:
        raise InputError(
            f"A block of {rows:,} rows against {m:,} reference points is past the limit of {MAX_BLOCK_CELLS:,} "
            f"cells. Use a block size of at most {MAX_BLOCK_CELLS // m:,}."
        )


def _widely(
    options: ModelOptions, n_distinct: float, may_finish: bool, yardstick: Yardstick, start: Smooth, watch: Watch
) -> Search[Smooth]:
    """Solve under the band that the standard errors need. On large data that is the final band too."""
    band, last = bands.for_errors(yardstick.term, n_distinct), bands.final(yardstick, start, options["tol"])
    if may_finish and band.is_close_to(last):
        return share_prices(yardstick, start, last, options["max_passes"], watch)
    # The fewer the rows, the more the curvature depends on just where it is taken.
    tol = max(yardstick.tol, min(0.2, n_distinct / 1e5), 0.005)
    return share_prices(replace(yardstick, tol=tol), start, band, options["max_passes"], watch)


def _narrowly(options: ModelOptions, yardstick: Yardstick, wide: Smooth, watch: Watch) -> Search[Solution]:
    """Narrow the band until smoothing moves the slopes by less than `tol`, unless it is that narrow already."""
    band = bands.final(yardstick, wide, options["tol"])
    if wide.tol <= yardstick.tol and wide.band.is_close_to(band):
        watch(wide.solution.certificate.moment_residual)
        return wide.solution
    return (yield from narrow(yardstick, wide, band, options["max_passes"], watch)).solution


def _exactly(options: ModelOptions, yardstick: Yardstick, wide: Smooth, watch: Watch) -> Search[Solution]:
    return match_blocks(
        yardstick, wide.solution, wide.profile()[1], options["block_size"], options["max_passes"], watch
    )
