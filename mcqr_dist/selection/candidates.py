"""A wide source on a runner: its terms, its columns' scales, and the data sets that are cut from it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.rows import Rows, Source, noting_checksum, require_unchanged, too_few_rows
from mcqr_dist.errors import InputError
from mcqr_dist.execution.partitions import Partitions, add_all
from mcqr_dist.execution.passes import Passes
from mcqr_dist.execution.runner import Runner
from mcqr_dist.options import covariate_limit
from mcqr_dist.progress import Listener, Progress
from mcqr_dist.randomness import mix, rounded
from mcqr_dist.selection.scaling import ColumnMoments, Scaling, dense

MAX_TERM_CELLS = 2**24  # the terms' own covariance matrices, together

_MOST_TRIMS = 4  # each removes errors of another order of magnitude
_SETTLED = 0.5  # if no column's scale falls below this share, gross errors no longer set any
_KEY_BITS = 24
_LOCAL_CELLS = 2**20  # a working set this small is solved here, without tasks


class Candidate(NamedTuple):
    """A term of the formula, or a column of X. Its covariates are chosen together."""

    name: str
    columns: range


def terms_of(source: Source) -> list[Candidate]:
    encoding = source.origin.encoding
    names = [covariate["term"] for covariate in encoding["covariates"]] if encoding else source.covariates
    runs = ((name, list(run)) for name, run in groupby(range(len(names)), names.__getitem__))
    terms = [Candidate(name, range(run[0], run[-1] + 1)) for name, run in runs]
    widths, most = np.array([len(term.columns) for term in terms]), covariate_limit(len(source.responses))
    if widths.max(initial=0) > most or widths @ widths > MAX_TERM_CELLS:
        raise InputError(
            f"The terms are too wide to select from: {terms[widths.argmax()].name} has {widths.max():,} covariates. "
            f"One may have {most:,}, and the squares of such counts may add up to {MAX_TERM_CELLS:,}. "
            "Merge levels, or leave terms out."
        )
    return terms


def find_terms(names: Sequence[str], terms: Sequence[Candidate], covariates: Sequence[str]) -> list[int]:
    """The terms that `always` names: as the formula spells them, by a covariate, or as g for C(g)."""

    def squeezed(name: str) -> str:
        return "".join(name.replace("`", "").split())

    def meaning(name: str) -> int:
        if (found := known.get(squeezed(name), known.get(f"C({squeezed(name)})"))) is not None:
            return found
        near = get_close_matches(name, [term.name for term in terms], 1)
        advice = f"Did you mean {near[0]}?" if near else f"Its terms are {', '.join(t.name for t in terms[:12])}."
        raise InputError(f"--always names {name!r}, which is not a term of the model. {advice}")

    if not names:
        return []
    known = {squeezed(covariates[column]): at for at, term in enumerate(terms) for column in term.columns}
    known |= {squeezed(term.name): at for at, term in enumerate(terms)}
    return sorted({*map(meaning, names)})


class RowKeys(NamedTuple):
    """Numbers rows by what they hold, so that their order does not change what is drawn for them."""

    x: Scaling
    y: Scaling

    def __call__(self, rows: Rows) -> Integers:
        with np.errstate(over="ignore", invalid="ignore"):
            return mix(rounded(self.x.marks(rows.x), _KEY_BITS), rounded(self.y.marks(rows.y), _KEY_BITS))


class Candidates:
    """Opening them reads the rows a few times, for each column's scale."""

    def __init__(self, source: Source, terms: list[Candidate], runner: Runner, listener: Listener) -> None:
        self.source, self.terms, self.runner, self._listener = source, terms, runner, listener
        self.report(Progress("reading"))
        if source.probe is not None:
            runner.require_same(source.probe, source.name)
        rows = Partitions[Rows].of(runner, source.pieces)
        if self._has_room(len(source.covariates)) or (source.in_memory and not runner.shares_memory):
            rows = rows.kept()
        first, seen = rows.total(partial(noting_checksum, _survey))
        self.rows = rows.map(partial(require_unchanged, source.name, seen))
        if first.n_rows < 2:
            origin = source.origin
            raise too_few_rows(first.n_rows, 0, first.n_dropped + origin.n_dropped, first.reasons + origin.reasons)
        self.scaling, keys = first.x.scaling(), RowKeys(first.x.scaling(), first.y.scaling())
        if not (usable := np.isfinite(self.scaling.scales)).all():
            name = source.covariates[int(usable.argmin())]
            raise InputError(f"The values of {name} are too large to square. Rescale, or blank them out.")
        for _ in range(_MOST_TRIMS):
            moments, copies = self.rows.total(partial(_trim, self.scaling, keys))
            before, self.scaling = self.scaling, self.scaling.refined(moments.scaling())
            if np.all(self.scaling.scales >= _SETTLED * before.scales):
                break
        self.keys = None if copies else keys  # copies of a row must each get draws of their own

    def report(self, progress: Progress) -> None:
        self._listener(progress)
        self.runner.report(self.source.name, progress)

    def columns(self, terms: Iterable[int]) -> list[int]:
        return [column for at in terms for column in self.terms[at].columns]

    def passes[R](self, function: Callable[[Rows], R], width: int) -> Passes[R]:
        """Another form of the rows, of `width` columns, for many passes."""
        rows = self.rows.map(function)
        if self.source.n_rows * width <= _LOCAL_CELLS:
            return Passes(add_all(*rows.collect()))
        return Passes(rows.kept() if self._has_room(width) else rows)

    def _has_room(self, width: int) -> bool:
        return 16 * self.source.n_rows * width <= self.runner.cache_bytes(self.source.in_memory)

    def cut(self, columns: list[int], targets: list[int] | None = None) -> tuple[Source, Partitions[Rows]]:
        """The data on these columns alone. `targets` are columns that stand in for the responses."""
        source, names = self.source, self.source.covariates
        if encoding := source.origin.encoding:
            encoding = encoding | {"covariates": [encoding["covariates"][column] for column in columns]}
        cut = replace(
            source,
            covariates=[names[column] for column in columns],
            responses=source.responses if targets is None else [names[column] for column in targets],
            origin=replace(source.origin, encoding=encoding),
            probe=None,
        )
        return cut, self.rows.map(partial(cut_down, columns, targets))


def cut_down(columns: list[int], targets: list[int] | None, rows: Rows) -> Rows:
    return replace(rows, x=dense(rows.x[:, columns]), y=rows.y if targets is None else dense(rows.x[:, targets]))


class _FirstSums(NamedTuple):
    n_rows: int
    n_dropped: int
    reasons: Counter[tuple[str, str]]
    x: ColumnMoments
    y: ColumnMoments


def _weights(rows: Rows) -> Floats:
    return np.ones(len(rows.index)) if rows.weights is None else rows.weights


def _survey(rows: Rows) -> _FirstSums:
    moments = (ColumnMoments.of(values, _weights(rows)) for values in (rows.x, rows.y))
    return _FirstSums(len(rows.index), rows.n_dropped, rows.reasons, *moments)


def _trim(scaling: Scaling, keys: RowKeys, rows: Rows) -> tuple[ColumnMoments, int]:
    """Also counts the rows that repeat another of their partition."""
    return ColumnMoments.of(rows.x, _weights(rows), scaling), len(rows.index) - len(np.unique(keys(rows)))
