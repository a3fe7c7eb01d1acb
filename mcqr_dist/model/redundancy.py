"""Covariates that the others already determine. A formula's are dropped and named, and an array's are refused."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from mcqr_dist.arrays import Floats
from mcqr_dist.data.rows import Rows, Source
from mcqr_dist.errors import RankError
from mcqr_dist.model.design import Columns, design_gram
from mcqr_dist.model.resolution import Marginals
from mcqr_dist.saved import SavedEncoding
from mcqr_dist.text import listed

_COLLINEAR = 1e-12  # the share of a covariate's variance that the earlier ones must leave unexplained
_PART = 1e-5  # of the largest, for a covariate to count among those that determine another


class Covariates(NamedTuple):
    """Those of a source that stay in the model."""

    columns: list[int]
    names: list[str]
    encoding: SavedEncoding | None
    notes: list[str]

    def select(self, rows: Rows) -> Rows:
        return rows if len(self.columns) == rows.x.shape[1] else replace(rows, x=rows.x[:, self.columns])


def independent_covariates(sample: Columns, marginals: Marginals, source: Source) -> Covariates:
    """The sample holds every rare direction. Its rows are scaled to one length, so that none can swamp the others."""
    names, encoding = source.covariates, source.origin.encoding
    z = (sample.z - marginals.median[:, None]) / marginals.spread[:, None]
    z[np.ptp(sample.z, axis=1) <= 16 * np.finfo(float).eps * np.abs(marginals.median)] = 0
    design = design_gram(z, 1 / (1 + np.abs(z).max(axis=0, initial=0.0)) ** 2)
    terms = [covariate["term"] for covariate in encoding["covariates"]] if encoding else names
    factors = _factors(encoding, terms)
    # The factor with most levels goes first, so that what is constant within it goes, and not some of its levels.
    order = sorted(range(len(names)), key=lambda column: -factors[terms[column]])
    places = [0, *(1 + column for column in order)]
    causes = {
        order[at - 1]: [terms[column] for column in sorted(order[other - 1] for other in others if other)]
        for at, others in _dependent(design[np.ix_(places, places)]).items()
    }
    columns = [column for column in range(len(names)) if column not in causes]
    if causes and not (encoding and columns):
        raise _refusal({names[column]: others for column, others in causes.items()})
    dropped: dict[tuple[str, bool], list[int]] = defaultdict(list)
    for column, others in sorted(causes.items()):
        dropped[terms[column], bool(others)].append(column)
    notes = []
    for (term, _), gone in dropped.items():
        whole = len(gone) == terms.count(term)
        others = [*dict.fromkeys(other for column in gone for other in causes[column])]
        what = term if whole else listed([names[column] for column in gone])
        notes.append(f"Dropped from the model: {what}. {_reason(others, factors, whole or len(gone) == 1)}")
    if encoding:
        encoding = encoding | {"covariates": [encoding["covariates"][column] for column in columns]}
    return Covariates(columns, [names[column] for column in columns], encoding, notes)


def _factors(encoding: SavedEncoding | None, terms: list[str]) -> Counter[str]:
    """The columns of each term that is one category."""
    categories = {variable["text"] for variable in encoding["variables"] if variable["levels"]} if encoding else set()
    return Counter(term for term in terms if term in categories)


def _dependent(design: Floats) -> dict[int, list[int]]:
    """Each column of a Gram matrix that earlier ones determine, with those: Cholesky's method, skipping null pivots."""
    units = np.sqrt(np.diag(design))
    units[units == 0] = 1
    design = design / units / units[:, None]
    factor, failed = lapack.dpotrf(design, lower=True)
    if not failed and np.diag(factor).min() ** 2 >= _COLLINEAR:
        return {}
    factor, kept, found = np.zeros_like(design), list[int](), {}
    for at in range(len(design)):
        rest = design[at:, at] - factor[at:, : len(kept)] @ factor[at, : len(kept)]
        if rest[0] >= _COLLINEAR:
            factor[at:, len(kept)] = rest / np.sqrt(rest[0])
            kept.append(at)
        else:
            parts = np.abs(solve_triangular(factor[kept, : len(kept)], factor[at, : len(kept)], lower=True, trans="T"))
            found[at] = [other for other, part in zip(kept, parts, strict=True) if part > _PART * parts.max()]
    return found


def _reason(others: list[str], factors: Counter[str], singular: bool) -> str:
    subject = "It is" if singular else "Each is"
    if not others:
        return f"{subject} the same in every row, as an empty cell of an interaction is."
    if len(others) == 1 and factors[others[0]]:
        return f"{subject} constant within {others[0]}."
    return f"{subject} a linear function of {listed(others)}."


def _refusal(causes: dict[str, list[str]]) -> RankError:
    if constant := [name for name, others in causes.items() if not others]:
        return RankError(f"Constant covariates: {listed(constant)}. The intercept is always fitted, so leave them out.")
    name, others = next(iter(causes.items()))
    return RankError(
        f"Collinear covariates: {name} is a linear function of {listed(others)} and the intercept. "
        "Leave one of them out."
    )
