"""The problem that the solvers are given, with every decision that went into it."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.errors import InputError
from mcqr_dist.execution.passes import Passes
from mcqr_dist.model.dataset import Dataset
from mcqr_dist.model.design import Basis, Columns, Moments, least_squares, make_basis, whiten
from mcqr_dist.model.pilot import PilotFit, Residuals, rescaled, residuals_under
from mcqr_dist.model.smoothing import smooths_rounding
from mcqr_dist.model.standardisation import Standardisation, pilot_rows, standardise
from mcqr_dist.model.terms import Term, make_terms
from mcqr_dist.options import MAX_BLOCK_CELLS, ModelOptions, completed
from mcqr_dist.progress import Progress
from mcqr_dist.randomness import mix

_SAMPLE_ROWS = 40_000  # the driver holds a subsample of up to this many rows, or as many as the pilot needs
# Up to this many rows times reference points, and coefficients in a term, exact matching is the faster way to finish.
_SMALL_CELLS, _FEW_COEFFICIENTS = 2**14, 32
_TIGHT = 0.005  # with a smaller tol, any data that fits in one block is finished by exact matching
_SOFTENING = 1e-3  # whitened; gives the median of one response a second derivative
_SKETCH = 4096


@dataclass(frozen=True)
class Problem:
    """Minimise the sum of the terms' losses over `rows`, whose responses are the pilot's whitened residuals."""

    options: ModelOptions
    moments: Moments
    basis: Basis
    standardisation: Standardisation
    terms: list[Term]
    rows: Passes[Residuals]
    sample: Residuals  # held here; all the rows if they are few
    blocks: Passes[Residuals] | None  # the rows in the order to cut blocks from, if exact matching finishes the fit
    n_effective: float  # the number of equally weighted rows that would be as informative
    n_distinct: float  # the same, counting copies of a row within a group once
    least_squares: Floats  # (d, 1 + p), in the data's units

    @property
    def pilot(self) -> PilotFit:
        return self.standardisation.pilot

    @property
    def softening(self) -> float:
        """How far the tip of the intercept's loss is rounded."""
        return float(np.hypot(_SOFTENING, max(term.step for term in self.terms) / 2))

    def in_data_units(self, slopes: Floats, centre: Floats) -> Floats:
        """The intercepts and then the coefficients (d, 1 + p), for a whitened move away from the pilot."""
        colour = self.pilot.colour()
        coef = (self.pilot.slopes + colour @ slopes) @ self.basis.whitener
        return np.column_stack([self.pilot.centre + colour @ centre - coef @ self.basis.mean, coef])

    def scaled_by(self, scales: Floats) -> "Problem":
        """The same problem with each response only divided by its scale."""
        pilot, move = rescaled(self.pilot, scales)
        standardisation = self.standardisation._replace(pilot=pilot)
        return replace(
            self,
            standardisation=standardisation,
            terms=make_terms(self.options, standardisation.steps, standardisation.separate),
            rows=self.rows.map(move),
            sample=move(self.sample),
            blocks=self.blocks and self.blocks.map(move),
        )


def prepare(dataset: Dataset, given: ModelOptions) -> Problem:
    """Whiten the covariates, standardise the responses, and choose the terms of the loss."""
    options, moments = completed(ModelOptions, given), dataset.moments
    n_rows, n, seed = moments.n_rows, moments.weight**2 / moments.squared_weight, options["seed"]
    if (serial := options["serial"]) is not None and serial > n_rows / 2:
        raise InputError(f"serial is {serial:,}, but standard errors need it to be under half the {n_rows:,} rows.")
    basis = make_basis(moments, dataset.source.covariates)
    p = len(basis.mean)

    dataset.report(Progress("standardising"))
    whitened = dataset.kept(dataset.rows.map(partial(whiten, basis)))
    columns = dataset.passes(whitened)
    size = max(min(n_rows // 8, _SAMPLE_ROWS), *pilot_rows(n_rows, p, dataset.width))
    size = size if n_rows > 2 * size else 0
    drawn, linear, distinct = columns.total(partial(_survey, size, seed, moments.y_mean))
    sample = drawn.normalised()
    standardisation = standardise(sample, columns, n_rows, n, options)
    pilot, terms = standardisation.pilot, make_terms(options, standardisation.steps, standardisation.separate)

    blocks = None
    if options["method"] == "blocks":
        _require_block_size(min(options["block_size"], n_rows), terms)
        blocks = dataset.blocks(whitened, pilot, standardisation.steps * options["standardize"], seed)
    rows = dataset.passes(dataset.kept(whitened.map(partial(residuals_under, pilot))), pilot)
    if blocks is None and _is_small(n_rows, p, terms, options):
        blocks = Passes(rows.total(Residuals.whole))
    linear = linear @ basis.whitener
    return Problem(
        options=options,
        moments=moments,
        basis=basis,
        standardisation=standardisation,
        terms=terms,
        rows=rows,
        sample=residuals_under(pilot, sample),
        blocks=blocks,
        n_effective=n,
        n_distinct=n if distinct is None else min(n, distinct.count()),
        least_squares=np.column_stack([moments.y_mean - linear @ moments.x_mean, linear]),
    )


def _survey(size: int, seed: int, y_mean: Floats, rows: Columns) -> tuple[Columns, Floats, "_Distinct | None"]:
    """The rows' part of a sample of `size` (0 for all), of least squares, and of the count of distinct rows."""
    distinct = None if rows.groups is None else _Distinct.of(rows, rows.groups)
    return rows.sample(size, seed) if size else rows, least_squares(y_mean, rows), distinct


@dataclass(frozen=True)
class _Distinct:
    """Counts different rows from their smallest hashes: exactly up to 4,096, and to 2% beyond."""

    smallest: Integers

    @classmethod
    def of(cls, rows: Columns, groups: Integers) -> "_Distinct":
        marks = np.floor(rows.marks() * 2**24 + 0.37).astype(np.int64)
        return cls(np.unique(mix(marks, *rows.y.view(np.uint64), groups))[:_SKETCH])

    def __add__(self, other: "_Distinct") -> "_Distinct":
        return _Distinct(np.union1d(self.smallest, other.smallest)[:_SKETCH])

    def count(self) -> float:
        if len(self.smallest) < _SKETCH:
            return len(self.smallest)
        return (_SKETCH - 1) * 2.0**64 / float(self.smallest[-1])


def _is_small(n_rows: int, p: int, terms: list[Term], options: ModelOptions) -> bool:
    """Whether to finish with the data as one exact block."""
    cells, unknowns = n_rows * max(term.size for term in terms), p * max(term.dim for term in terms)
    rounded = options["standardize"] and any(smooths_rounding(term, options["tol"]) for term in terms)
    if n_rows > options["block_size"] or rounded:
        return False
    return options["tol"] < _TIGHT or (cells <= _SMALL_CELLS and unknowns <= _FEW_COEFFICIENTS)


def _require_block_size(rows: int, terms: list[Term]) -> None:
    if rows * (m := max(term.size for term in terms)) > MAX_BLOCK_CELLS:
        raise InputError(
            f"A block of {rows:,} rows against {m:,} reference points is past the limit of {MAX_BLOCK_CELLS:,} "
            f"cells. Use a block size of at most {MAX_BLOCK_CELLS // m:,}."
        )
