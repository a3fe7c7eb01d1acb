"""Absorbed effects."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import zarr
from scipy.optimize import minimize

import mcqr_dist
from mcqr_dist import InputError, MCQRWarning
from mcqr_dist.data.tables import typed
from mcqr_dist.execution import journal, runner
from mcqr_dist.execution.partitions import Partitions
from mcqr_dist.execution.placement import runner_at
from mcqr_dist.model import dataset
from mcqr_dist.options import where_options
from mcqr_dist.transport.references import make_reference
from tests.support import apart

SLOPES = np.array([[1.0, -1.0], [0.5, 2.0]])
TWO_WAY = "y1 + y2 ~ x1 + x2 | firm + year"


def panel(n_firms, size, seed=0, noise=3, n_years=6):
    """An unbalanced panel whose covariates are correlated with its effects. `true1` is y1's sum of those."""
    rng = np.random.default_rng(seed)
    firm = np.repeat(np.arange(n_firms), rng.integers(2, 2 * size - 1, n_firms))
    year, plant = rng.integers(n_years, size=len(firm)), rng.integers(4, size=len(firm))
    effects = 5 * rng.normal(size=(2, n_firms))[:, firm] + rng.normal(size=(2, n_years))[:, year]
    x = rng.normal(size=(2, len(firm))) + effects / 5
    y = SLOPES @ x + effects + rng.standard_t(noise, (2, len(firm)))
    columns = {"y1": y[0], "y2": y[1], "x1": x[0], "x2": x[1], "true1": effects[0], "w": rng.uniform(0.5, 2, len(firm))}
    return pd.DataFrame(columns | {"firm": [f"f{at}" for at in firm], "year": 2000 + year, "plant": plant})


def dense_slopes(fit, data, factors, weights):
    """Minimise the fit's smoothed loss over slopes, dummies and prices at once, by SciPy's L-BFGS."""
    x = np.column_stack([data[fit.covariates], *(pd.get_dummies(data[name]) for name in factors)]).astype(float)
    whitener, [term], d = np.array(fit.screen["pilot"]["whitener"]), fit.terms, len(fit.responses)
    y, band, m = data[fit.responses].to_numpy() @ whitener.T, term["smoothing"], term["points"]
    points, weights = make_reference("gaussian", m, d, 0), weights / weights.sum()
    basis, sizes, turn = np.linalg.svd(x, full_matrices=False)
    rank = int(np.sum(sizes > 1e-9))
    basis = basis[:, :rank] * np.sqrt(len(x))

    def objective(point):
        prices = point[-m:]
        scores = (y - basis @ point[:-m].reshape(rank, d)) @ points.T - prices
        ordered = -np.sort(-scores / band, axis=1)
        shares = np.maximum(
            scores / band - ((ordered.cumsum(axis=1) - 1) / np.arange(1, m + 1)).max(axis=1)[:, None], 0
        )
        value = weights @ (np.sum(shares * scores, axis=1) - band / 2 * np.sum(shares**2, axis=1)) + prices.mean()
        return value, np.r_[-(basis.T * weights @ shares @ points).ravel(), 1 / m - weights @ shares]

    start = np.r_[(basis.T @ y / len(x)).ravel(), np.sum(points**2, axis=1) / 2]
    end = minimize(objective, start, jac=True, method="L-BFGS-B", options={"ftol": 0, "gtol": 1e-7, "maxiter": 5000})
    assert np.abs(end.jac).max() < 1e-6
    coefficients = turn[:rank].T / sizes[:rank] @ end.x[:-m].reshape(rank, d) * np.sqrt(len(x))
    return np.linalg.solve(whitener, coefficients[: len(fit.covariates)].T)


@pytest.mark.parametrize(
    ("responses", "factors", "weights"),
    [
        ("y1", ["firm"], None),
        ("y1 + y2", ["firm", "year"], None),
        ("y1 + y2", ["year", "firm", "plant"], "w"),
    ],
)
def test_slopes_equal_a_dense_minimisers(responses, factors, weights):
    data = panel(40, 4)
    fit = mcqr_dist.fit(data, f"{responses} ~ x1 + x2 | {' + '.join(factors)}", weights=weights, groups="firm")
    assert fit.converged and fit.kept_weight == pytest.approx(1)
    shares = data[weights].to_numpy() if weights else np.ones(len(data))
    assert apart(fit, dense_slopes(fit, data, factors, shares)) < 0.05


def test_a_chain_of_firms_with_few_movers_equals_a_dense_minimiser():
    rng, data = np.random.default_rng(1), panel(120, 3, noise=5)
    worker = pd.factorize(data.firm)[0]
    data["plant"] = worker // 4 + ((worker % 4 == 3) & (rng.random(len(data)) < 0.5) & (worker < 116))
    data["y1"] += data.plant / 3
    fit = mcqr_dist.fit(data, "y1 + y2 ~ x1 + x2 | firm + plant")
    assert fit.converged and fit.n_dropped == 0 and fit.kept_weight == pytest.approx(1)
    assert apart(fit, dense_slopes(fit, data, ["firm", "plant"], np.ones(len(data)))) < 0.05


def test_least_squares_is_the_within_estimator_and_errors_agree_with_its_own_on_gaussian_noise():
    data = panel(300, 3, noise=1000)
    fit = mcqr_dist.fit(data, TWO_WAY)
    dummies = np.column_stack([pd.get_dummies(data[name]) for name in ("firm", "year")]).astype(float)
    columns = data[["x1", "x2", "y1", "y2"]].to_numpy()
    x, y = np.split(columns - dummies @ np.linalg.lstsq(dummies, columns)[0], 2, axis=1)
    slopes = np.linalg.lstsq(x, y)[0]
    np.testing.assert_allclose(fit.least_squares[:, 1:], slopes.T, rtol=1e-5)
    for response, residuals in enumerate((y - x @ slopes).T):
        moves = pd.DataFrame(x * residuals[:, None]).groupby(data.firm).sum().to_numpy() @ np.linalg.inv(x.T @ x)
        np.testing.assert_allclose(fit.std_error[response], np.linalg.norm(moves, axis=0), rtol=0.12)
    assert "300 independent groups (firm, the first absorbed factor)" in fit.errors["description"]
    assert np.isnan(fit.intercept_std_error).all() and not fit.notes


def test_errors_allow_for_effects_that_cross_the_groups():
    """With pairs of rows that fall in different groups, the residuals have lost half their variance."""
    rng, data = np.random.default_rng(0), panel(1500, 2, noise=1000)
    data["batch"] = rng.integers(1000, size=len(data))
    nested, crossing = (mcqr_dist.fit(data, "y1 ~ x1 + x2 | firm", groups=name) for name in ("firm", "batch"))
    np.testing.assert_allclose(crossing.std_error, nested.std_error, rtol=0.1)


@pytest.mark.parametrize("column", ["x1", "y2"])
def test_a_gross_error_costs_only_its_own_row(column):
    data = panel(100, 12, noise=1000)
    bad = np.flatnonzero(data.groupby("firm").firm.transform("size") > 6)[::20]
    spoiled = data.copy()
    spoiled.loc[bad, column] = -9999
    fit = mcqr_dist.fit(spoiled, TWO_WAY)
    assert fit.n_set_aside == len(bad)
    assert apart(fit, mcqr_dist.fit(data.drop(bad), TWO_WAY).coef) < 0.15
    worst = fit.outliers(spoiled, len(bad) + 1)
    assert sorted(row["row"] for row in worst if row["set_aside"]) == list(bad)


def test_a_rare_treatment_and_a_binary_response_are_not_gross_errors():
    rng, data = np.random.default_rng(0), panel(400, 6, noise=1000)
    data["treated"] = (pd.factorize(data.firm)[0] < 20) * (data.year > 2002) * 1.0
    data["y1"] += 40 * data.treated
    data["left"] = (rng.random(len(data)) < 0.02 + 0.5 * data.treated) * 1.0
    fit = mcqr_dist.fit(data, "y1 + left ~ x1 + x2 + treated | firm + year")
    assert fit.n_set_aside == 0
    assert apart(fit, fit.least_squares[:, 1:]) < 0.6


def test_order_units_and_added_effects_change_nothing():
    data = panel(3000, 6, noise=2)
    fit = mcqr_dist.fit(data, TWO_WAY)
    changed = data.sample(frac=1, random_state=0)
    changed["y1"] = (changed.y1 + 1e4 * pd.factorize(changed.firm)[0] + 100 * changed.year**2) * 1e6
    changed["x2"] /= 1000
    other = mcqr_dist.fit(changed, "y1 + y2 ~ x1 + x2 | year + firm", groups="firm")
    units = np.outer([1e6, 1], [1, 1000])
    assert apart(fit, other.coef / units) < 0.1
    np.testing.assert_allclose(other.std_error / units, fit.std_error, rtol=0.02)


def test_effects_predict_and_survive_saving(tmp_path):
    data = panel(30, 60, noise=1000)
    mcqr_dist.fit(data, TWO_WAY).save(tmp_path / "fit.json")
    fit = mcqr_dist.load(tmp_path / "fit.json")
    effects = fit.effects()
    assert list(effects.columns) == ["y1", "y2"] and len(effects) == 36
    np.testing.assert_allclose(effects.groupby("factor").median(), 0, atol=1e-12)
    summed = effects.loc["firm"].loc[data.firm].to_numpy() + effects.loc["year"].loc[data.year.astype(str)].to_numpy()
    assert np.sqrt(np.mean((fit.intercept[0] + summed[:, 0] - data.true1) ** 2)) < 0.2
    np.testing.assert_allclose(fit.predict(data), fit.intercept + data[["x1", "x2"]] @ fit.coef.T + summed)
    assert "firm (30 levels), year (6 levels)" in " ".join(fit.summary().split())

    data.loc[3, "firm"], data.loc[5, "firm"] = "new", None
    with pytest.warns(MCQRWarning, match="Row 3 has the level 'new' of firm"):
        assert list(np.flatnonzero(np.isnan(fit.predict(data)).any(axis=1))) == [3, 5]
    with pytest.raises(InputError, match="no levels"):
        fit.predict(data[["x1", "x2"]].to_numpy())


def test_regions_hold_new_rows_of_small_levels():
    data = panel(1500, 4, noise=1000)
    data = data[data.groupby("firm").firm.transform("size") > 2]
    last = ~data.duplicated("firm", keep="last")
    fit = mcqr_dist.fit(data[~last], "y1 + y2 ~ x1 + x2 | firm + year")
    assert 0.86 < fit.in_region(data[last], 0.9).mean() < 0.96


def test_rows_alone_in_their_level_are_left_out_until_none_is():
    data = panel(40, 4)
    chain = pd.DataFrame({"firm": ["a", "b", "b", None], "year": [2000, 2000, 1990, 2000]}).assign(
        y1=1, y2=2, x1=3, x2=4
    )
    fit = mcqr_dist.fit(pd.concat([chain, data]), TWO_WAY)
    assert (fit.n_rows, fit.n_dropped) == (len(data), 4)
    assert {tuple(item.values()) for item in fit.dropped} == {
        ("firm", "missing", 1),
        ("firm", "alone in its level", 2),
        ("year", "alone in its level", 1),
    }
    assert [factor["n_levels"] for factor in fit.absorbed] == [40, 6]
    assert apart(fit, mcqr_dist.fit(data, TWO_WAY).coef) < 0.01


def test_covariates_that_the_effects_absorb_are_dropped_and_named():
    data = panel(60, 4)
    founded = pd.factorize(data.firm)[0] / 7
    data = data.assign(founded=founded, age=data.year - founded, mixed=data.x1 + founded + np.sin(data.year))
    data["sector"] = founded // 2  # a factor that the firms determine
    fit = mcqr_dist.fit(data, "y1 + y2 ~ founded + x1 + age + x2 + mixed + C(year) | firm + year + sector")
    assert fit.converged and fit.covariates == ["x1", "x2"]
    assert "founded, age, C(year). The effects of firm, year, sector absorb them" in fit.notes[0]
    assert "Dropped from the model: mixed" in fit.notes[1]
    plain = mcqr_dist.fit(data, TWO_WAY)
    assert apart(plain, fit.coef) < 0.05
    np.testing.assert_allclose(fit.predict(data), plain.predict(data), atol=0.05)


def test_integer_levels_read_in_batches_equal_their_text(monkeypatch):
    monkeypatch.setattr(typed, "BATCH_ROWS", 50)
    data = panel(80, 4).sample(frac=1, random_state=0)
    data["firm"] = 7 * data.firm.str[1:].astype(int) - 490
    numbers, text = (mcqr_dist.fit(rows, TWO_WAY) for rows in (data, data.astype({"firm": str})))
    assert numbers.absorbed == text.absorbed


def test_a_panel_with_one_row_to_spare_claims_no_exact_fit():
    assert not (mcqr_dist.fit(panel(3, 2), "y1 + y2 ~ x1 + x2 | firm").std_error < 0.1).any()


def test_a_combination_of_columns_is_one_factor():
    data = panel(60, 6)
    fit = mcqr_dist.fit(data[["y1", "x1", "x2", "firm", "year", "plant"]], "y1 ~ . | firm + year:plant")
    joined = data.assign(cell=data.year.astype(str) + ":" + data.plant.astype(str))
    other = mcqr_dist.fit(joined, "y1 ~ x1 + x2 | firm + cell")
    pd.testing.assert_frame_equal(
        fit.effects().loc["year:plant"].sort_index(), other.effects().loc["cell"].sort_index()
    )
    np.testing.assert_allclose(fit.predict(data), other.predict(joined))


@pytest.mark.parametrize("kind", ["refit", "multiplier"])
def test_bootstraps_agree_with_the_sandwich(kind):
    data = panel(150, 3)
    fit = mcqr_dist.fit(data, TWO_WAY)
    drawn = mcqr_dist.bootstrap(data, replicates=100, kind=kind, from_fit=fit)
    assert drawn.replicates == 100 and np.isnan(drawn.intercept_std_error).all()
    np.testing.assert_allclose(drawn.std_error, fit.std_error, rtol=0.25)
    assert drawn.test("y1[x1] = 1").p_value > 0.01 and drawn.test("x2").p_value < 1e-6
    with pytest.raises(InputError, match="other data"):
        mcqr_dist.bootstrap(data.assign(year=np.roll(data.year, 1)), replicates=10, from_fit=fit)


def test_a_store_gives_the_same_numbers_in_memory_on_disk_and_on_workers(tmp_path, client, monkeypatch):
    data, store = panel(14_000, 5).sample(frac=1, random_state=0), tmp_path / "panel.zarr"
    mcqr_dist.convert(data, store, TWO_WAY)
    fit, remote = mcqr_dist.fit(store), mcqr_dist.fit(store, client=client)
    monkeypatch.setattr(runner, "STREAMING_CACHE", 0)
    for other in (remote, mcqr_dist.fit(store)):
        assert np.array_equal(other.coef, fit.coef) and np.array_equal(other.std_error, fit.std_error)
        assert other.absorbed == fit.absorbed
    assert fit.n_rows == len(data) and apart(fit, SLOPES) < 3.5
    np.testing.assert_allclose(fit.predict(store), fit.predict(data))

    zarr.open_group(store)["levels"][7, 0] = 10**6
    with pytest.raises(InputError, match="damaged"):
        mcqr_dist.fit(store)


def test_an_interrupted_fit_resumes_to_the_same_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "QUIET_SECONDS", -1)
    monkeypatch.setattr(dataset, "_LOCAL_CELLS", 0)
    data, out, stages = panel(200, 4), tmp_path / "fit.json", []

    def interrupt(progress):
        if progress.stage == "intercept":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mcqr_dist.fit(data, TWO_WAY, out=out, progress=interrupt)
    resumed = mcqr_dist.fit(data, TWO_WAY, out=out, progress=lambda progress: stages.append(progress.stage))
    fit = mcqr_dist.fit(data, TWO_WAY)
    assert "resuming from the checkpoint" in stages
    assert np.array_equal(resumed.coef, fit.coef) and resumed.absorbed == fit.absorbed


def _one_piece_each(count, number):
    return [(target, 2**number) for target in range(count)]


def test_a_shuffle_on_workers_loses_no_piece(client):
    count = 33  # Dask then shuffles in two stages, into 36
    with runner_at(where_options({"client": client})) as workers:
        parts = Partitions.of(workers, [(partial(int, number), ()) for number in range(33)])
        assert parts.shuffled(partial(_one_piece_each, count), count, None).collect() == [2**33 - 1] * count


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        (TWO_WAY, {"method": "blocks"}, "--method blocks cannot"),
        (TWO_WAY, {"standardize": False}, "--no-standardize cannot"),
        (TWO_WAY, {"serial": 3}, "--serial cannot"),
        (TWO_WAY, {"reference": "adaptive"}, "--reference adaptive cannot"),
        (TWO_WAY, {"select": True}, "--select cannot"),
        ("y1 ~ x1 | firm + year + plant + w", {}, "limit is 3"),
        ("y1 ~ x1 | log(w)", {}, "cannot be absorbed"),
        ("y1 ~ x1 | firm * year", {}, "cannot be absorbed"),
        ("y1 ~ x1 | frim", {}, "Did you mean firm"),
        ("y1 ~ x1 | w", {}, "alone in their level"),
        ("y1 ~ x1 | y1", {}, "both sides"),
        ("y1 ~ year | firm + year", {}, "absorb every covariate"),
        ("y1 ~ 1 | firm", {}, "only effects"),
        ("y1 ~ x1 | name", {}, r"both 'f0' and 'F0'. Write C\(lower\(name\)\)"),
        ("y1 ~ x1 + C(w)", {}, r"after a \|"),
    ],
)
def test_what_cannot_be_absorbed_is_refused(formula, options, message):
    data = panel(300, 4)
    data["name"] = np.where(data.index == 1, "F0", data.firm)
    with pytest.raises(InputError, match=message):
        mcqr_dist.fit(data, formula, **options)


def test_rivals_and_the_classifier_refuse_effects():
    data = panel(20, 4)
    with pytest.raises(InputError, match="cannot absorb"):
        mcqr_dist.compare(data, TWO_WAY)
    with pytest.raises(InputError, match="cannot absorb"):
        mcqr_dist.MinimaxRiskClassifier().fit(data, formula="plant ~ x1 | firm")
