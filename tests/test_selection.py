import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.optimize import linprog

import mcqr_dist
from mcqr_dist.execution.passes import Passes
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.smoothing import Smoothing
from mcqr_dist.model.terms import Term
from mcqr_dist.selection import rounds
from mcqr_dist.solvers.lasso import GroupPenalty, Part, solve_penalised
from mcqr_dist.transport.references import make_reference
from tests.oracles import exact_loss
from tests.support import make_table, run, write_store

TRUE = ["x1", "x8", "x31"]


def wide(n=120, p=300, d=2, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n, p))
    return x, x[:, [0, 7, 30]] @ rng.choice([-1.5, 1.5], (3, d)) + rng.standard_t(3, (n, d))


def assert_finds(fit, true=TRUE):
    """By design one fit in ten has a false covariate."""
    assert set(true) <= set(fit.selected)
    assert len(fit.selected) <= len(true) + 1


def slopes_of(solution):
    return np.vstack([part.slopes for part in solution.parts])


def penalised(x, y, terms, penalty):
    n, p = x.shape
    rows = Passes(Residuals(x.T.copy(), y.T.copy(), np.full(n, 1 / n), np.zeros(n), np.arange(n), None, np.zeros(n)))
    parts = [
        Part(t, Smoothing(1.0), 1.0, np.zeros((t.dim, p)), np.sum(t.points**2, 1) / 2, np.eye(t.dim * p + t.size))
        for t in terms
    ]
    for width in np.geomspace(1, 1e-5, 8):
        parts = [part._replace(smoothing=Smoothing(width)) for part in parts]
        [solution] = rows.run([solve_penalised(parts, penalty, width / 100, 5000)])
        parts = solution.parts
    assert solution.status == "converged"
    return solution


def lasso_lp(x, y, u, strengths):
    """Minimise mean φ + mean ψ + Σ λ·|b| subject to φ_i + ψ_j ≥ u_j·(y_i - b·x_i)."""
    (n, p), m = x.shape, len(u)
    moved = np.kron(x, u)
    sides = np.hstack([moved, -moved, np.kron(np.eye(n), np.ones((m, 1))), np.kron(np.ones((n, 1)), np.eye(m))])
    costs = np.r_[strengths, strengths, np.full(n, 1 / n), np.full(m, 1 / m)]
    bounds = [(0, None)] * (2 * p) + [(None, None)] * (n + m)
    result = linprog(costs, A_ub=-sides, b_ub=-np.kron(y, u).ravel(), bounds=bounds)
    return result.fun, result.x[:p] - result.x[p : 2 * p]


@pytest.mark.parametrize("seed", range(3))
def test_the_penalised_optimum_of_one_response_is_that_of_a_linear_program(seed):
    x, y = wide(30, 40, 1, seed)
    x, u, strengths = x - x.mean(axis=0), make_reference("gaussian", 8, 1, 0), np.r_[0, np.full(39, 0.25)]
    solution = penalised(x, y, [Term(slice(0, 1), u)], GroupPenalty(np.arange(40), strengths))
    least, slopes = lasso_lp(x, y, u, strengths)
    assert exact_loss(x, y, slopes_of(solution), u) + strengths @ np.abs(slopes_of(solution)[0]) == pytest.approx(
        least, 1e-5
    )
    np.testing.assert_allclose(slopes_of(solution)[0], slopes, atol=1e-3)
    assert solution.nonzero.tolist() == (np.abs(slopes) > 1e-9).tolist()


def test_the_penalised_optimum_of_several_terms_and_groups_is_that_of_cutting_planes():
    x, y = wide(24, 32, 3)
    x, groups = x[:, [0, 7, 30, 1]] - x[:, [0, 7, 30, 1]].mean(axis=0), np.array([0, 1, 1, 2])
    terms = [Term(slice(a, b), make_reference("gaussian", 8, b - a, 0)) for a, b in ((0, 2), (2, 3))]
    solution = penalised(x, y, terms, penalty := GroupPenalty(groups, np.array([0.3, 0.4, 0.6])))

    # Kelley's method: the loss is exact as linear constraints, and each norm is bounded below by its tangents.
    n, slopes, potentials = 24, 12, 2 * (24 + 8)
    sides, limits = np.zeros((2, n, 8, slopes + potentials + 3)), np.zeros((2, n, 8))
    for t, term in enumerate(terms):
        for i, j in np.ndindex(n, 8):
            own = slice(4 * term.columns.start, 4 * term.columns.stop)
            sides[t, i, j, own], limits[t, i, j] = -np.kron(term.points[j], x[i]), -term.points[j] @ y[i, term.columns]
            sides[t, i, j, [slopes + 32 * t + i, slopes + 32 * t + n + j]] = -1
    sides, limits = list(sides.reshape(-1, sides.shape[-1])), list(limits.ravel())
    costs = np.r_[np.zeros(slopes), np.tile(np.r_[np.full(n, 1 / n), np.full(8, 1 / 8)], 2), penalty.strengths]
    bounds = [(-9, 9)] * slopes + [(None, None)] * potentials + [(0, None)] * 3
    for _ in range(40):
        result = linprog(costs, A_ub=sparse.csr_array(np.array(sides)), b_ub=limits, bounds=bounds)
        for group in range(3):
            own = result.x[:slopes] * (np.tile(groups, 3) == group)
            sides.append(np.r_[own / max(np.linalg.norm(own), 1e-12), np.zeros(potentials), -np.eye(3)[group]])
            limits.append(0)
    loss = sum(exact_loss(x, y[:, t.columns], slopes_of(solution)[t.columns], t.points) for t in terms)
    norms = [np.linalg.norm(slopes_of(solution)[:, groups == group]) for group in range(3)]
    assert loss + penalty.strengths @ norms == pytest.approx(result.fun, 1e-4)
    assert solution.nonzero.tolist() == [True, True, False]


def test_a_selected_fit_is_the_ordinary_fit_of_its_columns_and_claims_no_errors():
    x, y = wide()
    fit = mcqr_dist.fit((x, y), select=True)
    assert_finds(fit)
    chosen = np.isin(fit.covariates, fit.selected)
    plain = mcqr_dist.fit((x[:, chosen], y))
    np.testing.assert_allclose(fit.coef[:, chosen], plain.coef, atol=1e-9)
    assert not fit.coef[:, ~chosen].any()
    assert np.isnan([fit.std_error, fit.ci_lower, fit.ci_upper]).all()
    assert fit.to_frame()["p_value"].isna().all()
    assert "x31" in fit.summary()
    assert "x32" not in fit.summary()
    with pytest.raises(mcqr_dist.InputError, match="cannot be tested"):
        fit.test("x8")


def test_a_selected_fit_is_saved_and_applied(tmp_path):
    x, y = wide()
    y[5] += 200
    mcqr_dist.fit((x, y), select=True, always="x2", out=tmp_path / "fit.json")
    fit = mcqr_dist.load(tmp_path / "fit.json")
    assert len(json.loads(fit.to_json())["correlation"]) == 2 * (1 + len(fit.selected))
    expected = fit.intercept + x @ fit.coef.T
    only_chosen = pd.DataFrame(x, columns=fit.covariates)[fit.selected]
    for data in (x, sparse.csr_matrix(x), only_chosen):
        np.testing.assert_allclose(fit.predict(data), expected)
    with pytest.raises(mcqr_dist.InputError, match="the fit needs"):
        fit.predict(x[:, 1:])
    assert fit.outliers((x, y), 1)[0]["row"] == 5
    assert fit.test("x2").df == 2
    narrower = fit.with_intervals(0.5)
    assert np.all(narrower.ci_lower[:, 1] > fit.ci_lower[:, 1])
    assert np.isnan(narrower.ci_lower[:, 0]).all()
    fit.report((x, y), tmp_path / "report.html")
    assert "x31" in (tmp_path / "report.html").read_text()


def test_choosing_nothing_leaves_the_fit_of_an_intercept(tmp_path):
    x, y = wide()
    fit = mcqr_dist.fit((x, y), select=True, penalty=5, out=tmp_path / "fit.json")
    assert mcqr_dist.load(tmp_path / "fit.json").selected == []
    np.testing.assert_allclose(fit.predict(x)[0], mcqr_dist.fit((x[:, :0], y)).intercept)


def test_order_units_sparsity_and_chunks_change_no_choice(tmp_path, monkeypatch):
    x, y = wide()
    x[np.abs(x) < 0.5] = 0
    options = {"select": True, "penalty": 0.7}  # so that many covariates are close to the penalty
    fit = mcqr_dist.fit((x, y), **options)
    assert len(fit.selected) > 3
    order, units = np.random.default_rng(0).permutation(len(x)), np.geomspace(1e-6, 1e6, x.shape[1])
    monkeypatch.setattr("mcqr_dist.data.matrices.row_ranges", lambda *_: [(0, 50), (50, 100), (100, 120)])
    monkeypatch.setattr(rounds, "_DRAWN_CELLS", 30_000)
    store = write_store(tmp_path / "wide.zarr", x, y, 50)
    for data in ((x[order], y[order]), ((x + 7) * units, y * [1e-3, 50] + 9), (sparse.csc_matrix(x), y), store):
        assert mcqr_dist.fit(data, **options).selected == fit.selected


def test_the_check_on_all_columns_brings_in_what_the_working_set_lacks(monkeypatch):
    entered, entering = [], rounds.Round.entering
    monkeypatch.setattr(rounds, "_FIRST_WORKING_SET", 1)
    monkeypatch.setattr(rounds.Round, "entering", lambda self: entered.append(entering(self)) or entered[-1])
    mcqr_dist.fit(wide(), select=True)
    assert {0, 7, 30} <= {*entered[0]}


def test_a_factor_enters_whole_whichever_level_differs():
    table = make_table(200)
    table = table.join(pd.DataFrame(wide(200, 40)[0]).add_prefix("noise").iloc[::-1].reset_index(drop=True))
    table["h"] = np.array(list("abcdefgh"))[np.arange(200) % 8]
    table["y2"] += 3 * (table["h"] == "a")
    fit = mcqr_dist.fit(table, "y1 + y2 ~ .", select=True, always=["day"])
    levels = [name for name in fit.covariates if name[:2] in ("g[", "h[")]
    assert_finds(fit, ["x", "size", "day", *levels])
    np.testing.assert_allclose(
        fit.predict(table), fit.predict(table[[*"xgh", "size", "day", *table.filter(like="noise")]])
    )


@pytest.mark.parametrize("fault", ["codes in x", "shifted rows", "rare huge effect", "copies", "binary response"])
def test_hard_data_does_not_hide_the_true_covariates(fault):
    (x, y), true = wide(200), TRUE
    if fault == "codes in x":
        x[:6, 7] = -9999
    elif fault == "shifted rows":
        y[:40] += 100
    elif fault == "rare huge effect":
        x[:, 50] = np.arange(200) < 20
        y, true = y + 1000 * x[:, [50]], [*TRUE, "x51"]
    elif fault == "copies":
        x[:, 100], x[:, 101] = 2 * x[:, 7], 3.0
    else:
        y = (y > 0).astype(float)
    fit = mcqr_dist.fit((x, y), select=True)
    if fault == "copies" and "x101" in fit.selected:
        assert "x8" not in fit.selected
        true = ["x1", "x101", "x31"]
    assert_finds(fit, true)


def test_rows_that_repeat_by_chance_count_one_by_one():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (3000, 3)).astype(float)
    assert_finds(mcqr_dist.fit((x, rng.random(3000) < 0.4 + 0.2 * x[:, 1]), select=True), ["x2"])


def test_groups_raise_the_penalty_where_rows_are_dependent():
    rng, groups = np.random.default_rng(0), np.arange(200) // 10
    counts = np.zeros(2)
    for _ in range(8):
        x, y = (rng.normal(size=(20, k))[groups] + 0.5 * rng.normal(size=(200, k)) for k in (40, 1))
        counts += [bool(mcqr_dist.fit((x, y), select=True, groups=given).selected) for given in (groups, None)]
    assert counts[0] <= 3 < 7 <= counts[1]


def test_always_brings_in_what_predicts_its_term():
    x, y = wide(200)
    x[:, 1] = x[:, 40] + 0.3 * x[:, 1]
    y += 0.3 * x[:, [40]]
    fit = mcqr_dist.fit((x, y), select=True, always=["x2"])
    assert {"x2", "x41"} <= {*fit.selected}
    assert np.isfinite(fit.std_error).all(axis=0).nonzero()[0].tolist() == [1]
    plain = mcqr_dist.fit((x[:, np.isin(fit.covariates, fit.selected)], y))
    np.testing.assert_allclose(fit.std_error[:, 1], plain.std_error[:, 1])


def test_a_sparse_matrix_of_the_most_columns_is_never_made_dense():
    rng = np.random.default_rng(0)
    x = sparse.hstack([rng.normal(size=(2000, 1)), sparse.random(2000, 99_999, 0.001, rng=rng)], format="coo")
    y = x.tocsc()[:, [0]].toarray() + rng.standard_t(3, (2000, 1))
    x.data[3] = np.nan
    fit = mcqr_dist.fit((x, y), select=True)
    assert_finds(fit, ["x1"])
    assert fit.dropped == [{"column": "x1", "reason": "missing", "rows": 1}]


def test_the_command_selects_on_workers_as_the_function_does_here(tmp_path):
    store = write_store(tmp_path / "wide.zarr", *wide(), 50)
    done = run("fit", store, "--select", "--always", "x2", "--workers", 1, "--out", tmp_path / "fit.json")
    assert done.returncode == 0, done.stderr
    here = mcqr_dist.fit(store, select=True, always=["x2"])
    np.testing.assert_allclose(mcqr_dist.load(tmp_path / "fit.json").coef, here.coef, atol=1e-9)


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        (mcqr_dist.fit, {}, "Too few rows.*--select"),
        (mcqr_dist.fit, {"always": ["x1"]}, "Add --select"),
        (mcqr_dist.fit, {"select": True, "always": ["x301"]}, "not a term"),
        (mcqr_dist.fit, {"select": True, "penalty": 0}, "penalty must be"),
        (mcqr_dist.fit, {"select": True, "penalty": 0.1}, "Raise --penalty"),
        (mcqr_dist.compare, {"select": True}, "cannot select"),
        (mcqr_dist.bootstrap, {"select": True, "replicates": 10}, "ignore the selection"),
    ],
)
def test_what_cannot_be_done_is_refused(call, options, message):
    with pytest.raises(mcqr_dist.InputError, match=message):
        call(wide(40, 60), **options)


def test_absorbed_effects_are_refused_and_a_kept_factor_stands_in():
    table = make_table(100)
    with pytest.raises(mcqr_dist.InputError, match="cannot absorb"):
        mcqr_dist.fit(table, "y1 ~ x + size | g", select=True)
    fit = mcqr_dist.fit(table, "y2 ~ x + size + day + C(g)", select=True, always=["g", "day"])
    assert_finds(fit, ["x", "day", "C(g)[T.north]", "C(g)[T.west]"])
    assert fit.test("g").df == 2


def test_input_past_the_limits_is_refused():
    with pytest.raises(mcqr_dist.InputError, match="limit is 100,000"):
        mcqr_dist.fit((sparse.csr_array((9, 100_001)), np.zeros(9)), select=True)
    with pytest.raises(mcqr_dist.InputError, match=r"limit is 1,000\. `fit --select`"):
        mcqr_dist.fit((np.zeros((9, 1001)), np.zeros(9)))
    table = pd.DataFrame({"y": 0.0, "a": np.arange(1600) % 40, "b": np.arange(1600) // 40})
    with pytest.raises(mcqr_dist.InputError, match="too wide"):
        mcqr_dist.fit(table, "y ~ C(a) * C(b)", select=True)
