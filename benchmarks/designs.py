"""The designs that people publish. Each gives X, Y and the options of the fit.

All true slopes are zero. The first covariate is the one that the design makes hard, and the second is an ordinary one.
"""

import numpy as np

RESPONSES = 2


def _noise(rng, n):
    return rng.standard_t(4, (n, RESPONSES)) / np.sqrt(2)


def _dummies(codes):
    return codes[:, None] == np.arange(1, codes.max() + 1)


def unequal_groups(rng, count, treated):
    """The largest group is 25 to 50 times the smallest, and a fifth of the noise's variance is the group's."""
    sizes = np.exp(4 * np.arange(count) / count)
    groups = np.repeat(np.arange(count), np.ceil(sizes / sizes.sum() * max(300, 12 * count)).astype(int))
    x = [rng.permutation(count)[groups] < treated, rng.normal(size=len(groups)) + rng.normal(size=count)[groups] / 2]
    y = _noise(rng, len(groups)) + rng.normal(size=(count, RESPONSES))[groups] / 2
    return np.column_stack(x), y, {"groups": groups}


def panel(rng, periods, units=40):
    """A difference in differences with unit and period dummies, and noise that wanders within each unit."""
    unit, period = np.divmod(np.arange(units * periods), periods)
    x = [(unit < units / 2) & (period >= periods / 2), rng.normal(size=len(unit)), _dummies(period), _dummies(unit)]
    walks = rng.normal(size=(units, periods, RESPONSES)).cumsum(axis=1).reshape(-1, RESPONSES)
    y = _noise(rng, len(unit)) + walks / 3 + 2 * rng.normal(size=(units, RESPONSES))[unit]
    return np.column_stack(x), y, {"groups": unit}


def two_way(rng, firms, years):
    """Firms and years each add to the noise and to the first covariate. The second varies by firm and by row."""
    firm, year = np.divmod(np.arange(firms * years), years)
    values = rng.normal(size=(firms, 2 + RESPONSES))[firm]
    values += rng.normal(size=(years, 2 + RESPONSES))[year] * [1, 0, *[1] * RESPONSES]
    x, y = values[:, :2] + rng.normal(size=(len(firm), 2)), values[:, 2:] / 2 + _noise(rng, len(firm))
    return x, y, {"groups": (firm, year)}


def rare_level(rng, rows, dependence="rows", n=300):
    x = np.column_stack([rng.permutation(n) < rows, rng.normal(size=n)])
    return x, _noise(rng, n), {"rows": {}, "groups": {"groups": np.arange(n) // 5}, "serial": {"serial": 4}}[dependence]


def uneven_weights(rng, spread, n=400):
    """The weights are lognormal, and unrelated to the noise."""
    x = np.column_stack([rng.random(n) < 0.2, rng.normal(size=n)])
    return x, _noise(rng, n), {"weights": np.exp(spread * rng.normal(size=n))}


DESIGNS = [
    *((unequal_groups, count, treated) for count in (5, 10, 50) for treated in sorted({1, 2, 3, count // 2})),
    *((panel, periods) for periods in (2, 4, 8)),
    *((two_way, *shape) for shape in ((30, 10), (30, 30))),
    *((rare_level, rows) for rows in (1, 2, 5)),
    *((rare_level, rows, dependence) for dependence in ("groups", "serial") for rows in (1, 5)),
    *((uneven_weights, spread) for spread in (1, 1.5)),
]
