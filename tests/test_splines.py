"""bs and cr against truncated powers, which share no code with them."""

import numpy as np
import pandas as pd
import pytest

import mcqr_dist
from mcqr_dist import InputError
from mcqr_dist.data.formulas import splines
from tests.support import make_table
from tests.test_formulas import matrix

TABLE = make_table(400).assign(y=lambda table: np.sin(2 * table["x"]) + table["y2"] / 4)


def cubic(x, knots):
    return np.column_stack([x, x**2, x**3, *(np.maximum(x - knot, 0) ** 3 for knot in knots[1:-1])])


def natural(x, knots):
    """Equations 5.4 and 5.5 of The Elements of Statistical Learning."""
    d = [(np.maximum(x - knot, 0) ** 3 - np.maximum(x - knots[-1], 0) ** 3) / (knots[-1] - knot) for knot in knots[:-1]]
    return np.column_stack([x, *(one - d[-1] for one in d[:-1])])


def broken_line(x, knots):
    return np.column_stack([np.maximum(x - knot, 0) for knot in knots[:-1]])


@pytest.mark.parametrize(
    ("term", "basis", "n_knots"),
    [("bs(x, df=5)", cubic, 4), ("cr(x, df=5)", natural, 6), ("bs(x, 3, degree=1)", broken_line, 4)],
)
def test_fitted_values_are_those_of_an_independent_basis(term, basis, n_knots, tmp_path):
    x = TABLE["x"].to_numpy()
    knots, new = np.quantile(x, np.linspace(0, 1, n_knots)), np.linspace(x.min(), x.max(), 50)
    mcqr_dist.fit(TABLE, f"y ~ {term}", tol=1e-6, keep_all_rows=True, out=tmp_path / "fit.json")
    fit, other = (
        mcqr_dist.load(tmp_path / "fit.json"),
        mcqr_dist.fit((basis(x, knots), TABLE[["y"]]), tol=1e-6, keep_all_rows=True),
    )
    for at in (x, new):
        np.testing.assert_allclose(fit.predict(pd.DataFrame({"x": at})), other.predict(basis(at, knots)), atol=1e-5)
    assert fit.test("x").statistic == fit.test(term).statistic
    assert (fit.test(term).df, fit.test(term).p_value < 1e-6) == (len(other.covariates), True)


@pytest.mark.parametrize("kind", ["bs", "cr"])
def test_beyond_the_data_a_spline_follows_its_tangent(kind):
    fit = mcqr_dist.fit(TABLE, f"y ~ {kind}(x)")
    for end, outwards in ((TABLE["x"].min(), -1), (TABLE["x"].max(), 1)):
        within, at, near, far = fit.predict(pd.DataFrame({"x": end + outwards * np.array([-1e-6, 0, 1, 100])}))[:, 0]
        assert near - at == pytest.approx((far - at) / 100) == pytest.approx((at - within) / 1e-6, rel=1e-3)
    assert np.isnan(fit.predict(pd.DataFrame({"x": [np.nan, np.inf]}))).all()


def test_a_spline_interacts_and_takes_an_expression(tmp_path):
    found = matrix("y ~ g * cr(log(size), df=3)", tmp_path, TABLE).assign(one=1.0)
    logs = np.log(TABLE["size"].to_numpy())
    curve = np.column_stack([np.ones(len(logs)), natural(logs, np.quantile(logs, np.linspace(0, 1, 4)))])
    expected = np.hstack([curve * (TABLE[["g"]] == level).to_numpy() for level in TABLE["g"].unique()])
    assert found.shape[1] == np.linalg.matrix_rank(found) == np.linalg.matrix_rank(np.hstack([found, expected])) == 12


@pytest.mark.parametrize("term", ["bs(x, df=7)", "cr(x, df=7)", "bs(x, df=7, degree=1)"])
def test_ties_leave_every_column_of_use(term, tmp_path):
    table = TABLE.assign(x=np.r_[np.zeros(393), 1:8])
    assert np.linalg.matrix_rank(matrix(f"y ~ {term}", tmp_path, table).assign(one=1.0)) == 8


@pytest.mark.parametrize("offset", [0, 1e9])
def test_knots_ignore_order_and_batches_in_bounded_memory(offset, monkeypatch):
    monkeypatch.setattr(splines, "_DISTINCT_VALUES", 2000)
    values, found = offset + np.random.default_rng(0).lognormal(size=50_000) - 1, []
    for order, batches in ((values, 1), (np.sort(values), 70), (np.sort(values)[::-1], 333)):
        tally = splines.ValueCounts()
        for batch in np.array_split(order, batches):
            tally.add(batch)
            assert len(tally.values) <= 2000
        found.append(tally.knots(6))
    assert found[0] == found[1] == found[2]
    np.testing.assert_allclose([np.mean(values <= knot) for knot in found[0]], np.linspace(0, 1, 6), atol=0.01)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ bs(day % 5, df=5)", "needs 6 different values, and the table has 5"),
        ("y ~ cr(log(-size), df=2)", "the table has 0"),
        ("y ~ bs(x, df=2)", "from 3 to 100"),
        ("y ~ cr(x, df=1e9)", "from 2 to 100"),
        ("y ~ cr(x, df=4.5)", "from 2 to 100"),
        ("y ~ cr(x, knots=[0, 1])", "takes only df"),
        ("y ~ log(bs(x))", "inside no function"),
        ("bs(y) ~ x", "one column of numbers"),
    ],
)
def test_a_spline_that_cannot_be_made_is_explained(formula, message):
    with pytest.raises(InputError, match=message):
        mcqr_dist.fit(TABLE, formula)
