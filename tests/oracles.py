"""Answers worked out without the package."""

import numpy as np
import ot
from scipy import sparse
from scipy.optimize import linprog


def paper_lp(x, y, u):
    """The optimum of section 2.3: the largest Tr(UᵀπY) over couplings with UᵀπX = 0, for centred X."""
    n, m = len(x), len(u)
    constraints = sparse.vstack(
        [
            sparse.kron(sparse.eye(m), np.ones((1, n))),
            sparse.kron(np.ones((1, m)), sparse.eye(n)),
            sparse.csr_array(np.kron(u.T, (x - x.mean(axis=0)).T)),
        ]
    )
    targets = np.r_[np.full(m, 1 / m), np.full(n, 1 / n), np.zeros(u.shape[1] * x.shape[1])]
    result = linprog(-(u @ y.T).ravel(), A_eq=constraints, b_eq=targets, method="highs")
    assert result.status == 0
    return -result.fun


def exact_coupling(residuals, u):
    costs = -residuals @ u.T
    plan, log = ot.emd([], [], costs - costs.min(axis=1, keepdims=True), numItermax=10**9, log=True)
    assert log["result_code"] == 1
    return plan


def exact_loss(x, y, coef, u):
    residuals = y - (x - x.mean(axis=0)) @ coef.T
    return np.sum(exact_coupling(residuals, u) * (residuals @ u.T))


def moment_in_standard_errors(x, residuals, u):
    """Each entry of UᵀπX from one transport over all rows, divided by its sampling noise."""
    scores = (len(x) * exact_coupling(residuals, u) @ u)[:, :, None] * (x - x.mean(axis=0))[:, None, :]
    return np.abs(scores.mean(axis=0)) / scores.std(axis=0) * np.sqrt(len(x))


def simplex_projection(values):
    ordered = -np.sort(-values, axis=1)
    levels = (np.cumsum(ordered, axis=1) - 1) / np.arange(1, values.shape[1] + 1)
    return np.maximum(values - levels.max(axis=1, keepdims=True), 0)
