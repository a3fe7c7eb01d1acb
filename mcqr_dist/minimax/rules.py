"""The classification rules that a solution gives."""

import numpy as np
from numpy.typing import ArrayLike

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.errors import InputError
from mcqr_dist.minimax.cuts import Point, Support
from mcqr_dist.minimax.features import Features, Patterns
from mcqr_dist.randomness import uniform


def probabilities(features: Features, point: Point, patterns: Patterns) -> Floats:
    """h(y|x) (n, classes): proportional to (Φ(x, y)ᵀμ + ν + 1)₊, and uniform where all of those are zero."""
    # Many terms are zero or tied in exact arithmetic. Rounding stops the solver's last digits from deciding them.
    terms = np.maximum(features.scores(patterns, point.mu) + (point.nu + 1), 0).round(10)
    terms[~terms.any(axis=1)] = 1
    return terms / terms.sum(axis=1, keepdims=True)


def draw(rule: Floats, index: Integers, seed: int) -> Integers:
    """One class for each row from its probabilities, as a function of the seed and the row's position."""
    cumulative = rule.cumsum(axis=1)
    return (cumulative < uniform(index, seed)[:, None] * cumulative[:, -1:]).sum(axis=1)


def with_rule(features: Features, point: Point, argmax: bool, support: Support) -> Support:
    rule = probabilities(features, point, support.patterns)
    return support._replace(rule=np.eye(rule.shape[1])[rule.argmax(axis=1)] if argmax else rule)


def as_rule(given: ArrayLike, classes: np.ndarray, n_rows: int) -> Floats:
    """A user's rule, given as a class or as probabilities for each row, as probabilities (n, classes)."""
    values = np.asarray(given)
    if values.shape == (n_rows,):
        rule = values.astype(object)[:, None] == classes.astype(object)
        if not (known := rule.any(axis=1)).all():
            raise InputError(f"The rule gives {values.tolist()[known.argmin()]!r}, which is none of the classes.")
        return rule.astype(float)
    if values.shape != (n_rows, len(classes)):
        raise InputError(f"The rule has shape {values.shape}, but needs ({n_rows},) or ({n_rows}, {len(classes)}).")
    if values.dtype.kind not in "fiub" or not ((values >= 0).all() and np.allclose(values.sum(axis=1), 1, atol=1e-5)):
        raise InputError("Each row of the rule must hold probabilities that add up to 1.")
    return values / values.sum(axis=1, keepdims=True, dtype=float)
