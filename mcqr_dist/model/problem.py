"""The problem that the solvers are given, with every decision that went into it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.rows import Rows
from mcqr_dist.errors import InputError, RankError
from mcqr_dist.execution.passes import Passes, Search
from mcqr_dist.kernels import kernel
from mcqr_dist.model.dataset import Dataset
from mcqr_dist.model.dealing import keyed_by_content
from mcqr_dist.model.design import Basis, Columns, Moments, as_columns
from mcqr_dist.model.pilot import PilotFit, Residuals, scales_of, turned
from mcqr_dist.model.redundancy import Covariates, independent_covariates
from mcqr_dist.model.resolution import Floors, Marginals
from mcqr_dist.model.sampling import samples
from mcqr_dist.model.screening import Screen
from mcqr_dist.model.smoothing import smooths_rounding, softening
from mcqr_dist.model.standardisation import Standardisation, standardise
from mcqr_dist.model.terms import LINEAR_STEP, Term, make_terms, splits_coarse_responses
from mcqr_dist.options import MAX_BLOCK_CELLS, ModelOptions, completed, is_adaptive
from mcqr_dist.products import whiten
from mcqr_dist.progress import Progress

# Up to this many rows times reference points, and covariates, exact matching is the faster way to finish.
_SMALL_CELLS, _FEW_COVARIATES = 2**14, 5
_TIGHT = 0.005  # with a smaller tol, any data that fits in one block is finished by exact matching
_ADAPTIVE_PRECISION = 9.0  # a learnt reference divides a variance by up to about this (benchmarks/adaptive.py)
_NO_WEIGHT = 1e-3  # a row that keeps less has none
# Two clusters: a scatter this elongated, whose long axis reaches both within this whitened distance, with this share of
# the rows in the middle half between them. Gaussian noise has 0.4 there.
_ELONGATED, _SPANNED, _HOLLOW, _ROWS_TO_SEE_A_GAP = 3, 6, 0.08, 50


class InterceptTerm(NamedTuple):
    """Whitened responses whose intercept is one spatial median, and how far its tip is rounded."""

    columns: slice
    softening: float


@dataclass(frozen=True)
class Problem:
    """Minimise the sum of the terms' losses over `rows`, whose responses are the pilot's whitened residuals."""

    options: ModelOptions
    moments: Moments  # of all rows and covariates, as they were read
    covariates: Covariates  # those that stay in the model
    standardisation: Standardisation
    screen: Screen | None  # for covariates as they were read
    basis: Basis
    pilot: PilotFit  # on x less the basis's mean. Its whitener puts the coarse responses last.
    terms: list[Term]
    locations: list[InterceptTerm]
    rows: Passes[Residuals]  # under their screened weights, which may be zero
    sample: Residuals  # of those with weight, held here; all of them if they are few
    unscreened: Residuals  # a sample of all the rows, under their own weights
    blocks: Passes[Residuals] | None  # the rows in the order to cut blocks from, if exact matching finishes the fit
    n_effective: float  # the number of equally weighted rows that would be as informative
    n_distinct: float  # the same, counting copies of a row within a group once
    relearn: Callable[[], Search[list[Term]]] | None = None  # finds learnt terms again, as refits must
    crossing_share: float = 0.0  # of the residuals' freedom, taken by absorbed effects that cross the groups

    def is_exact(self, term: Term) -> bool:
        """Whether exact blocks finish this term. They move only slopes."""
        return self.blocks is not None and term.step <= LINEAR_STEP and len(self.basis.mean) > 0

    def in_data_units(self, slopes: Floats, centre: Floats) -> Floats:
        """The intercepts and then the coefficients (d, 1 + p), for a whitened move away from the pilot."""
        colour = self.pilot.colour()
        coef = self.pilot.slopes + colour @ slopes @ self.basis.whitener
        return np.column_stack([self.pilot.centre + colour @ centre - coef @ self.basis.mean, coef])

    def spans_two_clusters(self, slopes: Floats) -> bool:
        """Whether the pilot took the gap between two clusters for correlation, going by the residuals under `slopes`.

        It breaks down with about two fifths of the rows far away, and nothing is then set aside. Whitening flattens
        both clusters along the gap, so that their ranks say little about that direction.
        """
        sample, whitener = self.sample, self.pilot.whitener
        _, lengths, axes = np.linalg.svd(self.pilot.colour() / scales_of(whitener)[:, None])
        if lengths[0] < _ELONGATED * lengths[-1] or len(sample) < _ROWS_TO_SEE_A_GAP:
            return False
        along = axes[0] @ sample.y - axes[0] @ slopes @ sample.z
        low, high = np.quantile(along, [0.15, 0.85], weights=sample.weights, method="inverted_cdf")
        middle = sample.weights @ (np.abs(along - (low + high) / 2) < (high - low) / 4)
        return bool(high - low < _SPANNED and middle < _HOLLOW)

    def scaled_by(self, scales: Floats, terms: list[Term]) -> Problem:
        """The same rows under other terms, with each response only divided by its scale."""
        move = partial(turned, self.pilot.colour() / scales[:, None])
        return replace(
            self,
            pilot=self.pilot._replace(whitener=np.diag(1 / scales)),
            terms=terms,
            locations=[InterceptTerm(slice(0, len(scales)), softening(0.0))],
            rows=self.rows.map(move),
            sample=move(self.sample),
            unscreened=move(self.unscreened),
            blocks=None,
        )


def prepare(dataset: Dataset, given: ModelOptions, *, correlated: bool = True, floors: Floors | None = None) -> Problem:
    """Drop redundant covariates, find the pilot and the row weights, whiten, and choose the terms of the loss.

    Without `correlated`, each response is only divided by its scale.
    """
    options, moments = completed(ModelOptions, given), dataset.moments
    n_rows, n, seed = moments.n_rows, moments.weight**2 / moments.squared_weight, options["seed"]
    if (serial := options["serial"]) is not None and serial > n_rows / 2:
        raise InputError(f"serial is {serial:,}, but standard errors need it to be under half the {n_rows:,} rows.")

    dataset.report(Progress("standardising"))
    moments.require_squares(dataset.source.covariates)
    first, refined, drawn = samples(dataset.even, dataset.rows, moments, seed)
    n_distinct = n if dataset.distinct is None else min(n, dataset.distinct.count())
    marginals = Marginals.of(first.z, first.weights)
    covariates = independent_covariates(first, marginals, dataset.source)
    if n < len(covariates.columns) + 2 - 1e-6:
        raise RankError(
            f"The weights are so uneven that the {n_rows:,} rows count as {n:.1f}, but {len(covariates.columns):,} "
            f"covariates and an intercept need at least {len(covariates.columns) + 2:,}. Trim the largest weights."
        )
    origin, source = marginals.median[covariates.columns], dataset.rows.map(covariates.select)
    moved = {id(part): part for part in (first, refined)}
    moved = {key: replace(part, z=part.z[covariates.columns] - origin[:, None]) for key, part in moved.items()}
    if floors is not None:
        marginals = marginals._replace(spread=np.maximum(marginals.spread, floors.spreads))
    marginals, least_step = marginals.about(covariates.columns, origin), floors.steps if floors else 0.0
    everything = (
        None if len(first) == n_rows else dataset.passes(source.map(partial(as_columns, origin, moments.weight)))
    )
    standardised = options["standardize"]
    screened, n_free = standardised and not options["keep_all_rows"], n_distinct * (floors.free_share if floors else 1)
    found = standardise(
        (moved[id(first)], moved[id(refined)]),
        marginals,
        everything,
        moments.gram(covariates.columns, origin),
        n_free,
        least_step,
        whiten=standardised and correlated,
        screened=screened,
        precision=_ADAPTIVE_PRECISION if is_adaptive(options) else 1.0,
    )
    basis = Basis.of(found.gram, origin, moments.weight)

    shift = basis.mean - origin
    pilot, steps, n_fine = _arranged(found, shift, options)
    terms, screen = make_terms(options, steps, n_fine), found.screen and found.screen.about(shift)
    weighed, blocks = partial(_weighed, basis, screen, pilot), None
    if options["method"] == "blocks":
        _require_block_size(min(options["block_size"], n_rows), terms)
        keyed = keyed_by_content(dataset.rows, moments, seed).map(covariates.select)
        blocks = dataset.blocks(keyed.map(weighed), steps * standardised, seed, pilot, screen)
    drawn = replace(drawn, z=drawn.z[covariates.columns] - basis.mean[:, None])
    unscreened, sample = _whitened_and_screened(basis, screen, pilot, drawn)
    if len(sample) == n_rows and dataset.is_small:
        rows = Passes(replace(sample, weights=sample.weights * (moments.weight / basis.weight)))
    else:
        rows = dataset.passes(dataset.kept(source.map(weighed)), pilot, screen)
    if blocks is None and _is_small(n_rows, len(origin), terms, options):
        blocks = Passes(rows.total(Residuals.with_weight))
    kept_share = min(1.0, found.n_kept / n) if screen else 1.0
    edges = [0] * bool(n_fine) + [*range(n_fine, len(steps) + 1)]
    return Problem(
        options=options,
        moments=moments,
        covariates=covariates,
        standardisation=found,
        screen=found.screen and found.screen.about(-origin),
        basis=basis,
        pilot=pilot,
        terms=terms,
        locations=[
            InterceptTerm(slice(start, stop), softening(max(t.step for t in terms if start <= t.columns.start < stop)))
            for start, stop in pairwise(edges)
        ],
        rows=rows,
        sample=sample.with_weight().normalised(),
        unscreened=unscreened,
        blocks=blocks,
        n_effective=n * kept_share,
        n_distinct=n_distinct * kept_share,
    )


def _arranged(found: Standardisation, shift: Floats, options: ModelOptions) -> tuple[PilotFit, Floats, int]:
    """The pilot on centred x, each response's whitened resolution, and how many responses are not split off."""
    (centre, slopes, whitener), widths = found.pilot, found.widths
    n_fine = len(centre)
    if not options["standardize"]:
        whitener, widths = np.eye(n_fine) / np.linalg.norm(found.pilot.colour(), 2), found.resolution.rounding_error
    elif splits_coarse_responses(options):
        whitener, n_fine = whitener[np.argsort(found.coarse, kind="stable")], int(np.sum(~found.coarse))
    return PilotFit(centre + slopes @ shift, slopes, whitener), whitener * widths, n_fine


def _weighed(basis: Basis, screen: Screen | None, pilot: PilotFit, rows: Rows) -> Residuals:
    columns = as_columns(basis.mean, basis.weight, rows)
    screened = _whitened_and_screened(basis, screen, pilot, columns, both=False)[1]
    return screened if rows.weights is None else replace(screened, given=columns.weights)


def _whitened_and_screened(
    basis: Basis, screen: Screen | None, pilot: PilotFit, rows: Columns, *, both: bool = True
) -> tuple[Residuals, Residuals]:
    """Whiten centred rows, and then weigh them. Without `both`, the second result is made out of the first."""
    (z, squares), (y, norms, stretch) = whiten(basis.whitener, rows.z), pilot.residuals(rows.z, rows.y)
    given: dict[str, Any] = vars(rows) | {"z": z, "y": y, "squares": squares}
    white = Residuals(**given, stretch=stretch)
    if screen is None:
        return white, white
    at, (kept, fading, _) = screen.suspects(rows.z, norms)
    z, squares = (z.copy(), squares.copy()) if both else (z, squares)
    weights, kept, fading = _fade(at, kept, fading, rows.weights, z, squares)
    return white, replace(white, z=z, squares=squares, weights=weights, kept=kept, fading=fading)


@kernel
def _fade(
    at: Integers, kept: Floats, fading: Floats, given: Floats, z: Floats, squares: Floats
) -> tuple[Floats, Floats, Floats]:
    """The weights, their shares and their logarithms' fading. A row with none moves to where it costs no digits.

    `kept` and `fading` describe the rows `at`, and the others keep all their weight.
    """
    weights, shares, relative = given.copy(), np.ones(len(given), np.float32), np.zeros(len(given), np.float32)
    for place, i in enumerate(at):
        share = kept[place] * (kept[place] >= _NO_WEIGHT)
        weights[i], shares[i], relative[i] = given[i] * share, share, fading[place] / share if share else 0.0
        if share == 0:
            squares[i] = 0
            for c in range(len(z)):
                z[c, i] = 0
    return weights, shares, relative


def _is_small(n_rows: int, p: int, terms: list[Term], options: ModelOptions) -> bool:
    """Whether to finish with the data as one exact block."""
    cells = n_rows * max(term.size for term in terms)
    rounded = options["standardize"] and any(smooths_rounding(term, options["tol"]) for term in terms)
    if n_rows > options["block_size"] or rounded:
        return False
    return options["tol"] < _TIGHT or (cells <= _SMALL_CELLS and p <= _FEW_COVARIATES)


def _require_block_size(rows: int, terms: list[Term]) -> None:
    if rows * (m := max(term.size for term in terms)) > MAX_BLOCK_CELLS:
        raise InputError(
            f"A block of {rows:,} rows against {m:,} reference points is past the limit of {MAX_BLOCK_CELLS:,} "
            f"cells. Use a block size of at most {MAX_BLOCK_CELLS // m:,}."
        )
