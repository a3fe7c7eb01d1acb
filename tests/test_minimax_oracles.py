"""The classifier's linear programs written out in full, from the paper and the saved JSON alone."""

import json
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.optimize import linprog
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import normalize


def draw_classes(n, p=3, classes=2, seed=0):
    """Gaussian classes that overlap."""
    rng = np.random.default_rng(seed)
    y = rng.integers(0, classes, n)
    return rng.normal(size=(n, p)) + 0.6 * rng.normal(size=(classes, p))[y], y


def block(classifier, x):
    """f(x) (n, k), the block of Φ(x, y) that is not zero."""
    saved = json.loads(classifier.to_json())["features"]
    if "thresholds" in saved:
        columns = [x[:, j] <= t for j, cuts in enumerate(saved["thresholds"]) for t in cuts]
    elif "landmarks" in saved:
        z = np.tanh((x - saved["centre"]) / saved["scale"])
        u = rbf_kernel(z, saved["landmarks"], gamma=saved["bandwidth"] ** -2) @ saved["components"]
        columns = (normalize(u) * saved["gains"]).T
    else:
        columns = ((x - saved["centre"]) / saved["scale"]).T
    return np.column_stack([np.ones(len(x)), *columns])


def problem(classifier, x, y, width=0.25):
    """The distinct f(x), the first row with each, and the ends a and b of the intervals."""
    f = block(classifier, x)
    means = np.concatenate([f[y == name].sum(axis=0) for name in np.unique(y)]) / len(y)
    return *np.unique(f, axis=0, return_index=True), means - width / len(y) ** 0.5, means + width / len(y) ** 0.5


def optimum(*arguments, **keywords):
    result = linprog(*arguments, **keywords)
    assert result.status == 0, result.message
    return result.fun


def full_lp(f, a, b, method="highs"):
    """The upper bound, from the learning problem with a constraint for every pattern and every set of classes."""
    count, f = len(a) // f.shape[1], sparse.csr_array(f)
    sets = np.array([np.isin(range(count), s) for r in range(count) for s in combinations(range(count), r + 1)], float)
    phi, sizes = sparse.kron(sets, f, format="csr"), np.repeat(sets.sum(axis=1), f.shape[0])
    phi.eliminate_zeros()
    rows, signs = sparse.hstack([phi, -phi, sizes[:, None]]), [(0, None)] * (2 * len(a)) + [(None, None)]
    return optimum(np.concatenate([-a, b, [-1]]), rows, 1 - sizes, bounds=signs, method=method)


def least_expectation(f, a, b, q):
    """The least mean of q (n, classes) among the distributions on the rows of f whose features lie in [a, b]."""
    phi = sparse.kron(sparse.eye_array(q.shape[1]), f.T)
    return optimum(q.T.ravel(), sparse.vstack([phi, -phi]), np.append(b, -a), np.ones((1, q.size)), [1])


def rule_bounds(f, a, b, h):
    return least_expectation(f, a, b, 1 - h), -least_expectation(f, a, b, h - 1)


def largest_bayes_error(f, a, b):
    """The most that 1 - Σ_x max_y p(x, y) can be, among the same distributions."""
    n, count = len(f), len(a) // f.shape[1]
    phi, tops = sparse.kron(sparse.eye_array(count), f.T), sparse.kron(np.ones((count, 1)), sparse.eye_array(n))
    rows = sparse.block_array([[phi, None], [-phi, None], [sparse.eye_array(n * count), -tops]])
    is_top = np.repeat([0.0, 1.0], [n * count, n])
    return 1 - optimum(is_top, rows, np.concatenate([b, -a, np.zeros(n * count)]), [1 - is_top], [1])


def test_the_oracles_give_the_bayes_error_when_the_features_fix_the_distribution():
    f, means = np.eye(2), np.array([0.4, 0.2, 0.1, 0.3])  # p(x, y), class by class
    assert np.allclose([full_lp(f, means, means), largest_bayes_error(f, means, means)], 0.3)
    assert np.allclose(rule_bounds(f, means, means, np.array([[1.0, 0], [1, 0]])), 0.4)
