"""The wide pass: every column's score under one fit, and what those scores would be under random signs.

With u_i the reference point that row i is matched to, column j's score is Σ w_i·u_i·x_ij. If the column does not
matter, giving each row or group a random sign leaves the score's distribution as it is, whatever the noise and however
its spread depends on x. The largest score under such signs sets the penalty.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.rows import Rows
from mcqr_dist.execution.partitions import add_all
from mcqr_dist.model.design import Basis, as_columns
from mcqr_dist.model.pilot import PilotFit, Residuals
from mcqr_dist.products import whiten
from mcqr_dist.randomness import mix
from mcqr_dist.selection.candidates import Candidate, RowKeys, cut_down
from mcqr_dist.selection.scaling import Matrix, Scaling, dense
from mcqr_dist.solvers.lasso import Part

LEVEL = 0.1  # the chance that luck alone carries some term over the penalty
DRAWS = 128  # the penalty is then known to about 2%

# A row's weight falls from 1 at this whitened residual to 0 at twice that. Gaussian noise loses under 0.1%,
# and a fifth of the rows shifted far off would otherwise cost a third of each score (benchmarks/selection.py).
_FAR = 3.0
_FAR_IN_X = 10.0  # times the mean ‖z‖²
_COLLINEAR = 1e-4  # of a column's mean square; sums in single precision cannot resolve much less
_EMPTY = 1e-9  # the variance of a chosen direction whose rows have all been trimmed
_SLAB_CELLS = 2**22


@dataclass(frozen=True)
class View:
    """The rows as one round sees them: the pilot's residuals on the chosen columns, with far rows tamed."""

    chosen: list[int]
    targets: list[int] | None
    basis: Basis
    pilot: PilotFit
    trims: bool  # whether far rows lose their weight; otherwise their residuals are drawn in

    def __call__(self, rows: Rows) -> Residuals:
        return self.of_chosen(cut_down(self.chosen, self.targets, rows))

    def of_chosen(self, rows: Rows) -> Residuals:
        own = as_columns(self.basis.mean, self.basis.weight, rows)
        (z, squares), (y, _, stretch) = whiten(self.basis.whitener, own.z), self.pilot.residuals(own.z, own.y)
        return self.tamed(Residuals(z, y, own.weights, squares, own.index, None, stretch))

    def tamed(self, rows: Residuals) -> Residuals:
        size = np.sqrt(np.mean(rows.y**2, axis=0))
        kept = np.clip(2 - size / _FAR, 0, 1)
        if not self.trims:  # a row that is far in a chosen column too would still carry the fit away
            kept = np.maximum(kept, np.clip(2 - rows.squares / (_FAR_IN_X * max(len(rows.z), 1)), 0, 1))
        y, present = rows.y / np.maximum(size / (2 * _FAR), 1), kept > 0
        return Residuals(
            rows.z * present, y, rows.weights * kept, rows.squares * present, rows.index, None, np.zeros(len(size))
        )


@dataclass(frozen=True)
class WorkingSet:
    """Candidates that join the chosen columns, as `mixing` times (1, the chosen, their own clipped columns)."""

    view: View
    columns: list[int]
    scaling: Scaling  # of those columns
    mixing: Floats

    def __call__(self, rows: Rows) -> Residuals:
        seen = self.view(rows)
        own = dense(self.scaling.clipped(rows.x[:, self.columns])).T
        return replace(seen, z=np.vstack([seen.z, self.mixing @ np.vstack([np.ones(len(seen)), seen.z, own])]))


class Signs(NamedTuple):
    """Random signs that dependent rows share."""

    keys: RowKeys | None
    run: int | None  # of neighbouring rows
    seed: int

    def __call__(self, rows: Rows, draws: range) -> Floats:
        if rows.groups is not None:  # with two groupings the two variances add, which errs on the safe side
            units = [codes for codes in (rows.groups, rows.crossed) if codes is not None]
        elif self.run is not None:
            units = [rows.index // self.run]
        else:
            units = [rows.index if self.keys is None else self.keys(rows)]
        return add_all(*(self._of(keys, salt)[draws.start : draws.stop] for salt, keys in enumerate(units)))

    def _of(self, keys: Integers, salt: int) -> Floats:
        words = np.column_stack([mix(keys, self.seed, salt, word) for word in range(DRAWS // 64)])
        return 2 * np.unpackbits(words.astype("<u8").view(np.uint8), axis=1).T.astype(np.float32) - 1


class Products(NamedTuple):
    """Weighted sums of some vectors over the rows, times the free columns (1, chosen) and times all the clipped."""

    free: Floats
    wide: Floats


class WideSums(NamedTuple):
    scores: Products  # the d scores, and then those of each draw
    design: Products | None  # of the free columns
    squares: Floats | None  # of each column
    grams: list[Floats] | None  # of each term with several columns


@dataclass(frozen=True)
class WideQuery:
    """Match the rows under `parts`, and multiply by every column. With `blocks`, also measure the columns."""

    residuals: View | WorkingSet
    parts: list[Part]
    scaling: Scaling
    signs: Signs
    draws: range
    blocks: list[range] | None

    def __call__(self, rows: Rows) -> WideSums | None:
        size = _SLAB_CELLS // max(max(part.term.size for part in self.parts), (1 + len(self.draws)) * self._d)
        total = None
        for start in range(0, len(rows.index), size):
            total = add_all(total, self._sums(rows if size >= len(rows.index) else _slab(rows, start, size)))
        return total

    @property
    def _d(self) -> int:
        return sum(part.term.dim for part in self.parts)

    def _sums(self, rows: Rows) -> WideSums:
        seen, x = self.residuals(rows), self.scaling.clipped(rows.x)
        view = self.residuals if isinstance(self.residuals, View) else self.residuals.view
        free = np.vstack([np.ones(len(seen)), seen.z[: len(view.chosen)]])
        scores = np.vstack([part.gain * part.query().couple(seen)[1].weighted for part in self.parts])
        if self.draws:
            drawn = self.signs(rows, self.draws)[:, None] * scores.astype(np.float32)
            scores = np.vstack([scores, drawn.reshape(-1, len(seen))], dtype=np.float32)
        if self.blocks is None:
            return WideSums(_products(scores, free, x), None, None, None)
        weights = seen.weights.astype(np.float32)
        terms = (dense(x[:, block.start : block.stop]) for block in self.blocks)
        grams: list[Floats] = [(own.T * seen.weights) @ own for own in terms]
        design = _products(free * seen.weights, free, x)
        return WideSums(_products(scores, free, x), design, np.asarray(weights @ (x * x), float), grams)


def _slab(rows: Rows, start: int, size: int) -> Rows:
    arrays = {name: values for name, values in vars(rows).items() if hasattr(values, "shape")}
    return replace(rows, **{name: values[start : start + size] for name, values in arrays.items()})


def _products(vectors: Floats, free: Floats, x: Matrix) -> Products:
    return Products(vectors @ free.T, vectors.astype(np.float32, copy=False) @ x)


def inverse_root(gram: Floats, least: float) -> Floats:
    """R (rank, size) with R·gram·Rᵀ = I, without the directions whose variance is below `least`."""
    values, vectors = np.linalg.eigh(gram)
    return (vectors[:, values > least] / np.sqrt(values[values > least])).T


class Geometry:
    """Each term's columns less what the chosen ones explain of them, and scaled to be orthonormal."""

    def __init__(self, sums: WideSums, terms: list[Candidate], closed: list[int], d: int) -> None:
        """The terms that are `closed` get no score."""
        assert sums.design is not None
        assert sums.squares is not None
        self.terms, self.d, self.gram = terms, d, sums.design.free
        self.root = inverse_root(self.gram, _EMPTY)
        explained = self.root @ sums.design.wide
        self.regression = self.root.T @ explained  # (1 + chosen, p)
        left = sums.squares - np.einsum("ij,ij->j", explained, explained)
        self.factors = 1 / np.sqrt(np.where(left > _COLLINEAR * sums.squares, left, np.inf))
        self.starts = np.array([term.columns.start for term in terms], int)
        ranks, self.roots = (self.factors[self.starts] > 0).astype(int), dict[int, Floats]()
        several = (at for at, term in enumerate(terms) if len(term.columns) > 1)
        for at, gram in zip(several, sums.grams or [], strict=True):
            own, units = explained[:, terms[at].columns], np.sqrt(np.maximum(np.diag(gram), 1e-300))
            self.roots[at] = inverse_root((gram - own.T @ own) / np.outer(units, units), _COLLINEAR) / units
            ranks[at] = len(self.roots[at])
        self.open = ranks > 0
        self.open[closed] = False
        self.allowances = self.allowance(ranks)

    def allowance(self, ranks: Integers) -> Floats:
        """How much larger than one column's the norm of so many columns' scores gets by chance."""
        tail, (sizes, places) = LEVEL / len(self.terms), np.unique(np.maximum(ranks, 1), return_inverse=True)
        return np.sqrt(chdtri(self.d * sizes, tail) / chdtri(self.d, tail))[places]

    def sizes(self, scores: Products) -> Floats:
        """The norm of each term's scores over its allowance (1 + draws, terms)."""
        wide = scores.wide - scores.free.astype(np.float32) @ self.regression.astype(np.float32)
        wide = wide.reshape(-1, self.d, wide.shape[1])
        norms = np.sqrt(np.einsum("bap,bap->bp", wide, wide)[:, self.starts]) * self.factors[self.starts]
        for at, root in self.roots.items():
            norms[:, at] = np.linalg.norm(wide[:, :, self.terms[at].columns] @ root.T, axis=(1, 2))
        return norms * (self.open / self.allowances)

    def mixing(self, at: int) -> tuple[Floats, Floats]:
        """A term's orthonormal columns, as multiples of the free columns and of its own."""
        columns = self.terms[at].columns
        root = self.roots.get(at, self.factors[None, columns])
        return -root @ self.regression[:, columns].T, root
