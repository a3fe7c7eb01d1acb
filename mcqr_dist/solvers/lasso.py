"""The group lasso on the smoothed semi-dual: Σ_terms gain·F(b, ψ) + Σ_groups strength·‖b_group‖.

A group holds the slopes of all responses on some covariates, so the terms of the loss are solved together. Each norm's
tip is rounded as in Huber's loss. A group then lies within the tip exactly when its score is below its strength, which
is the lasso's condition for a zero.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.execution.passes import Search, together
from mcqr_dist.model.smoothing import Smoothing
from mcqr_dist.model.terms import Term
from mcqr_dist.solvers.newton import Evaluation, minimise
from mcqr_dist.solvers.semidual import PriceQuery, evaluate_semidual
from mcqr_dist.solvers.stopping import Status

_TIPS = (25.0, 5.0, 1.0)  # over the last one; a narrow tip from the start would cost a line search for each group


class GroupPenalty(NamedTuple):
    groups: Integers  # (p,): each covariate's group
    strengths: Floats  # for each group; 0 leaves it free

    def norms(self, slopes: Floats) -> Floats:
        """Of each group, for slopes (d, p)."""
        return np.sqrt(np.bincount(self.groups, np.sum(slopes**2, axis=0), len(self.strengths)))

    def rounded(self, slopes: Floats, tip: float) -> tuple[float, Floats, Floats]:
        """The penalty, quadratic within `tip` of zero, with its gradient and Hessian in the flattened slopes."""
        norms, groups = self.norms(slopes), np.tile(self.groups, len(slopes))
        reach = np.maximum(norms, tip)
        stiffness, directions = (self.strengths / reach)[groups], slopes.ravel() * ((norms > tip) / reach)[groups]
        hessian = np.diag(stiffness) - np.outer(stiffness * directions, directions) * (groups[:, None] == groups)
        return float(self.strengths @ (norms**2 / reach + reach - tip) / 2), stiffness * slopes.ravel(), hessian


class Part(NamedTuple):
    """One term of the loss, and where its search stands."""

    term: Term
    smoothing: Smoothing
    gain: float
    slopes: Floats  # (k, p)
    prices: Floats
    metric: Floats  # positive definite, in (slopes, prices)

    def query(self) -> PriceQuery:
        return PriceQuery(self.term, self.slopes, self.prices, self.smoothing)


class PenalisedSolution(NamedTuple):
    parts: list[Part]
    nonzero: np.ndarray  # a boolean for each group
    status: Status


def solve_penalised(
    parts: Sequence[Part], penalty: GroupPenalty, precision: float, max_passes: int
) -> Search[PenalisedSolution]:
    """Minimise until the gradient's norm is below `precision`, with a tip that narrow."""
    edges = np.cumsum([0, *(len(part.metric) for part in parts)])
    at = np.concatenate([start + np.arange(part.slopes.size) for start, part in zip(edges, parts, strict=False)])
    gains = np.repeat([part.gain for part in parts], np.diff(edges))
    metric = block_diag(*(part.gain * part.metric for part in parts))

    def evaluate(tip: float, point: Floats) -> Search[Evaluation[None]]:
        pieces = zip(parts, np.split(point, edges[1:-1]), strict=True)
        ends = yield from together([evaluate_semidual(part.term, part.smoothing, own) for part, own in pieces])
        value, own_gradient, own_hessian = penalty.rounded(point[at].reshape(-1, len(penalty.groups)), tip)
        gradient = gains * np.concatenate([end.gradient for end in ends])
        hessian = gains * block_diag(*(end.hessian for end in ends))
        gradient[at] += own_gradient
        hessian[np.ix_(at, at)] += own_hessian
        value += sum(part.gain * end.value for part, end in zip(parts, ends, strict=True))
        return Evaluation(point, value, gradient, hessian, None)

    def within(tip: float, here: Evaluation[None]) -> bool:
        return bool(np.linalg.norm(here.gradient) <= tip)

    point = np.concatenate([np.r_[part.slopes.ravel(), part.prices] for part in parts])
    for tip in precision * np.array(_TIPS):
        end, status = yield from minimise(partial(evaluate, tip), point, metric, partial(within, tip), max_passes)
        point = end.point
    moved = [
        part._replace(slopes=own[: part.slopes.size].reshape(part.slopes.shape), prices=own[part.slopes.size :])
        for part, own in zip(parts, np.split(point, edges[1:-1]), strict=True)
    ]
    return PenalisedSolution(moved, penalty.norms(point[at].reshape(-1, len(penalty.groups))) > precision, status)
