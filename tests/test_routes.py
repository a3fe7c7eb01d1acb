"""An index, a column name, a mask or a lost chunk means the same on every way in."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
import zarr

import mcqr_dist
from mcqr_dist import InputError, MCQRRegressor, MinimaxRiskClassifier
from mcqr_dist.execution.remote import ClusterRunner
from mcqr_dist.execution.runner import Runner
from tests.support import apart, draw, make_table, write_store

X, Y, _ = draw(300)
KIND = np.where(X[:, 0] + X[:, 1] / 2 > 0, "up", "down")
SHUFFLE = np.random.default_rng(0).permutation(300)


def classifier():
    return MinimaxRiskClassifier(max_features=20)


@pytest.fixture(scope="module")
def expected():
    return mcqr_dist.fit((X, Y))


def named(values, names, index=None):
    return pd.DataFrame(values, columns=names, index=index)


@pytest.mark.parametrize(
    "index",
    [
        None,
        [f"r{n}" for n in range(300)],
        np.arange(300) // 3,
        pd.MultiIndex.from_product([range(30), [*"abcdefghij"]]),
    ],
    ids=["range", "text", "repeated", "two levels"],
)
def test_the_same_index_in_another_order_is_refused(index, expected):
    x, y, kind = named(X, [*"abc"], index), named(Y, None, index), pd.Series(KIND, index)
    extra = pd.Series(np.arange(300) % 30 + 1, index).iloc[SHUFFLE]
    regressor, rule = MCQRRegressor().fit(x, y), classifier().fit(x, kind)
    for call in (
        lambda: mcqr_dist.fit((x, y.iloc[SHUFFLE])),
        lambda: mcqr_dist.fit((x, y), weights=extra),
        lambda: mcqr_dist.fit((X, y), groups=extra),
        lambda: expected.ranks((x, y.iloc[SHUFFLE])),
        lambda: MCQRRegressor().fit(x, y.iloc[SHUFFLE]),
        lambda: MCQRRegressor().fit(x, y, extra),
        lambda: regressor.score(x, y.iloc[SHUFFLE]),
        lambda: classifier().fit(x, kind.iloc[SHUFFLE]),
        lambda: classifier().fit((x, kind.iloc[SHUFFLE])),
        lambda: rule.score(x, kind.iloc[SHUFFLE]),
        lambda: rule.error_bounds(x, kind.iloc[SHUFFLE]),
    ):
        with pytest.raises(InputError, match="same index in different orders"):
            call()


def test_the_indexes_of_dask_and_xarray_count_too(expected):
    x, y = named(X, [*"abc"]), named(Y, [*"uv"])
    lazy = dd.from_pandas(x, npartitions=3)
    assert apart(expected, mcqr_dist.fit((lazy, dd.from_pandas(y, npartitions=2))).coef) < 1e-6
    for pair in (
        (lazy, y[::-1]),
        (x, dd.from_pandas(y[::-1], 2, sort=False)),
        (xr.DataArray(x), xr.DataArray(y)[::-1]),
    ):
        with pytest.raises(InputError, match="same index in different orders"):
            mcqr_dist.fit(pair)


def test_an_index_with_other_labels_is_paired_by_position(expected):
    """As after a transformer that renumbers a training fold."""
    assert apart(expected, mcqr_dist.fit((named(X, None), named(Y, None, 2 * SHUFFLE))).coef) < 1e-6


@pytest.mark.parametrize("names", [[0, 1, 2], [2, 0, 1], [1990, 2000, 2010], ["a", 1, 2.5]], ids=str)
def test_columns_whose_names_are_numbers_are_matched_by_name(names, expected, tmp_path):
    x = named(X, names)
    moved, truth = x.iloc[:, [2, 0, 1]], expected.intercept + X @ expected.coef.T
    fit, rule = mcqr_dist.fit((x, Y)), classifier().fit(x, KIND) if "a" not in names else None
    for data in (moved, (moved, Y), moved.rename(columns=str), X):
        np.testing.assert_allclose(fit.predict(data), truth)
    with pytest.raises(InputError, match="the fit needs"):
        fit.predict(named(X, [7, *names[1:]]))
    if rule is not None:  # scikit-learn itself refuses names of mixed types
        for data in (moved, dd.from_pandas(moved, npartitions=2)):
            np.testing.assert_allclose(MCQRRegressor().fit(x, Y).predict(data), truth)
        assert (rule.predict_proba((moved, KIND)) == rule.predict_proba(X)).all()
        rule.save(tmp_path / "m.json")
        assert (MinimaxRiskClassifier.load(tmp_path / "m.json").predict_proba(moved) == rule.predict_proba(X)).all()


def test_responses_are_matched_by_name_and_a_bare_array_by_position(expected):
    fit = mcqr_dist.fit((named(X, ["x2", "x3", "x1"]), named(Y, None)))
    assert fit.responses == ["y1", "y2"]
    np.testing.assert_allclose(fit.ranks((X, named(Y, None)[[1, 0]])), expected.ranks((X, Y)))
    with pytest.raises(InputError, match="the fit needs x1, x2, x3"):
        expected.predict(np.c_[X, X])


def test_a_masked_value_is_missing(expected):
    hidden = np.arange(300) < 30
    x = np.ma.array(X, mask=np.outer(hidden, [0, 1, 0]))
    extra = np.ma.array(np.arange(300) % 30 + 1, mask=hidden)
    masked, filled = mcqr_dist.fit((x, Y)), mcqr_dist.fit((x.filled(np.nan), Y))
    assert (masked.n_dropped, masked.digest) == (30, filled.digest)
    assert mcqr_dist.fit((named(np.where(x.mask, pd.NA, X), None), Y)).digest == filled.digest
    assert [mcqr_dist.fit((X, Y), **{name: extra}).n_dropped for name in ("weights", "groups")] == [30, 30]
    assert (np.isnan(expected.predict(x)[:, 0]) == hidden).all()
    assert (np.isnan(expected.predict(list(x))[:, 0]) == hidden).all()
    regressor = MCQRRegressor().fit(np.ma.array(X), Y[:, 0])
    for call in (
        lambda: MCQRRegressor().fit(x, Y),
        lambda: MCQRRegressor().fit(list(x), Y),
        lambda: MCQRRegressor().fit(da.from_array(x, asarray=False), Y),
        lambda: MCQRRegressor().fit(X, extra),
        lambda: MCQRRegressor().fit(X, Y, extra),
        lambda: regressor.predict(x),
    ):
        with pytest.raises(InputError, match="masked"):
            call()
    rule = classifier().fit(x, KIND)
    assert rule.to_json() == classifier().fit(x.filled(np.nan), KIND).to_json()
    assert (rule.predict_proba(x) == rule.predict_proba(x.filled(np.nan))).all()
    for data in ((X, np.ma.array(KIND, mask=hidden)), ((X, np.ma.array(KIND, mask=hidden)),)):
        with pytest.raises(InputError, match="y is missing in row 0"):
            classifier().fit(*data)


IDS = [None, *(1_234_567_890_123_456_000 + n % 30 for n in range(1, 300))]


@pytest.mark.parametrize(
    "make",
    [
        lambda: pd.Series(IDS, dtype="Int64"),
        lambda: pd.array(IDS, dtype="UInt64"),
        lambda: pd.Series(IDS, dtype="int64[pyarrow]"),
        lambda: pd.Series(pd.Categorical.from_codes([-1, *np.arange(1, 300) % 30], IDS[30:60])),
        lambda: pd.Index(IDS, dtype="Int64"),
        lambda: dd.from_pandas(pd.Series(IDS, dtype="Int64"), npartitions=2),
        lambda: pl.Series(IDS),
        lambda: pa.array(IDS),
        lambda: [np.nan, *IDS[1:]],
    ],
)
def test_long_group_numbers_with_a_gap_stay_apart(make):
    fit, short = (mcqr_dist.fit((X, Y), groups=ids) for ids in (make(), np.r_[np.nan, np.arange(1, 300) % 30]))
    assert (fit.errors["n_groups"], fit.n_dropped) == (30, 1)
    np.testing.assert_allclose(fit.std_error, short.std_error, rtol=1e-6)


def test_a_lost_chunk_of_a_bare_zarr_array_is_refused(expected, tmp_path):
    group = zarr.open_group(write_store(tmp_path / "d.zarr", X, Y, chunks=100))
    group["X"].attrs["columns"] = [*"abc"]
    x, y, weights = group["X"], group["Y"], zarr.create_array(tmp_path / "w.zarr", data=np.ones(300), chunks=(100,))
    fit, regressor, rule = mcqr_dist.fit((x, y), weights=weights), MCQRRegressor().fit(x, y), classifier().fit(x, KIND)
    assert apart(expected, fit.coef) < 1e-6
    assert fit.covariates == regressor.result_.covariates == rule.model_.covariates == [*"abc"]
    (tmp_path / "d.zarr/X/c/1/0").unlink()
    (tmp_path / "w.zarr/c/2").unlink()
    for call in (
        lambda: mcqr_dist.fit((x, y)),
        lambda: mcqr_dist.fit((X, Y), weights=weights),
        lambda: fit.predict(x),
        lambda: MCQRRegressor().fit(x, y),
        lambda: regressor.predict(x),
        lambda: classifier().fit(x, KIND),
        lambda: rule.predict(x),
    ):
        with pytest.raises(InputError, match="is missing"):
            call()
    assert mcqr_dist.fit((X, Y), weights=weights, allow_missing_chunks=True).n_dropped == 100
    lenient = classifier().set_params(allow_missing_chunks=True).fit(x, KIND)
    assert (lenient.predict(x) == lenient.predict(named(x[:], [*"abc"]))).all()


@pytest.mark.parametrize("route", ["store", "zarr pair", "dask pair", "memory map", "workers", "classifier"])
def test_data_rewritten_between_two_passes_is_refused(route, client, tmp_path, monkeypatch):
    """Two rows of X trade places, far from the first rows, which changes no sum."""
    for kind in (Runner, ClusterRunner):
        monkeypatch.setattr(kind, "cache_bytes", lambda *_: 0)
    x, y, _ = draw(60_000)
    group = zarr.open_group(write_store(tmp_path / "d.zarr", x, y[:, 0] > 0 if route == "classifier" else y, 15_000))
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r+")

    def rewrite(progress):
        if progress.stage not in ("reading", "choosing features"):
            group["X"][-2:] = mapped[-2:] = x[:-3:-1]

    pairs = {"zarr pair": (group["X"], y), "dask pair": (da.from_zarr(group["X"]), y), "memory map": (mapped, y)}
    fit = classifier().fit if route == "classifier" else mcqr_dist.fit
    with pytest.raises(InputError, match="changed between two passes"):
        fit(pairs.get(route, group), progress=rewrite, client=client if route == "workers" else None)


def test_persisted_arrays_are_used_on_the_cluster_that_holds_them(client, expected):
    with client.as_current():
        x, y = client.persist([da.from_array(X, 100) + 0, da.from_array(Y, 100) + 0])
        frame = client.persist(dd.from_pandas(named(X, [*"abc"]), npartitions=2) + 0)
    for pair in ((x, y), (frame, y)):
        assert apart(expected, mcqr_dist.fit(pair).coef) < 1e-6
    np.testing.assert_allclose(expected.predict(x), expected.predict(X))
    assert classifier().fit(x, KIND).to_json() == classifier().fit(X, KIND).to_json()
    with pytest.raises(InputError, match="persisted on the cluster"):
        mcqr_dist.fit((x, y), workers=1)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table, lambda frame: pa.table(frame).to_reader()])
def test_polars_and_arrow_tables_are_frames_on_every_route(convert):
    table = make_table(300)
    x, y, formula = table[["x", "size"]], table[["y1", "y2"]], "y1 + y2 ~ x + g"
    by_formula, by_pair = mcqr_dist.fit(table, formula), mcqr_dist.fit((x, y))
    assert mcqr_dist.fit(convert(table), formula).digest == by_formula.digest
    assert (by_formula.ranks(convert(table)) == by_formula.ranks(table)).all()
    fit = mcqr_dist.fit((convert(x), convert(y)))
    assert (fit.digest, fit.covariates, fit.responses) == (by_pair.digest, ["x", "size"], ["y1", "y2"])
    for data in (convert(table.iloc[:, ::-1]), (convert(x[["size", "x"]]), y)):
        np.testing.assert_allclose(fit.predict(data), by_pair.predict(x))
    regressor = MCQRRegressor().fit(convert(x), convert(y))
    assert regressor.feature_names_in_.tolist() == ["x", "size"]
    np.testing.assert_allclose(regressor.predict(convert(x)), by_pair.predict(x))
    rule, labelled = classifier().fit(convert(x), pl.Series("g", table.g)), classifier().fit(x, table.g)
    assert rule.to_json() == labelled.to_json()
    assert (rule.predict(convert(x)) == labelled.predict(x)).all()
    rule = classifier().fit(convert(table), formula="g ~ x + size")
    assert (rule.predict_proba(convert(table)) == labelled.predict_proba(x)).all()


def test_a_dataset_names_its_weights_and_groups_as_a_store_does(tmp_path):
    extras = {"w": np.arange(300) % 3 + 1.0, "firm": np.arange(300) % 10, "year": np.arange(300) // 100}
    dataset = xr.Dataset({"X": (("row", "p"), X), "Y": (("row", "d"), Y)} | {k: ("row", v) for k, v in extras.items()})
    dataset.to_zarr(tmp_path / "d.zarr", consolidated=False, write_empty_chunks=True)
    by_hand = mcqr_dist.fit((X, Y), weights=extras["w"], groups=10 * extras["year"] + extras["firm"])
    for data in (dataset, tmp_path / "d.zarr"):
        fit = mcqr_dist.fit(data, weights="w", groups="firm,year")
        np.testing.assert_allclose(fit.std_error, by_hand.std_error, rtol=1e-6)


def test_options_for_reading_a_table_are_refused_with_arrays(expected):
    for call in (lambda: mcqr_dist.fit((X, Y), missing=["-99"]), lambda: expected.predict(X, missing=["-99"])):
        with pytest.raises(InputError, match="--missing .* does not apply to the arrays"):
            call()
