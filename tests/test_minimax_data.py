"""The classifier on tables, stores and clusters, its saved form, its commands and its refusals."""

import json

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from click.testing import CliRunner
from mcqr_dist_cli.classifying import classify

import mcqr_dist
from mcqr_dist import InputError, MinimaxRiskClassifier
from mcqr_dist.data import converting
from mcqr_dist.execution import runner
from tests.support import run, write_store
from tests.test_minimax_oracles import draw_classes


def small(**options):
    return MinimaxRiskClassifier(max_features=40, **options)


def learnt(fit):
    saved = json.loads(fit.to_json())
    return {key: saved[key] for key in ("lower_bound", "upper_bound", "features", "point", "medians", "class_counts")}


@pytest.fixture
def table():
    x, y = draw_classes(300, p=2, classes=3)
    g = np.array(["east", "north", "west"])[(y + (np.arange(300) % 4 == 0)) % 3]
    return pd.DataFrame({"u": x[:, 0].round(3), "v": x[:, 1].round(3), "g": g, "label": np.array(["a", "b", "c"])[y]})


def test_every_kind_of_data_gives_the_same_classifier(tmp_path, monkeypatch):
    x, y = draw_classes(20_000)
    x[::7, 1] = np.nan
    frame = pd.DataFrame(x, columns=["x1", "x2", "x3"]).assign(label=y)
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    store, expected = write_store(tmp_path / "s.zarr", x, y, chunks=3000), small().fit(x, y)
    dataset = xr.Dataset({"X": (("column", "row"), x.T), "Y": ("row", y)})
    for data in (frame, tmp_path / "t.csv", tmp_path / "t.parquet", store, dataset):
        fit = small().fit(data)
        assert learnt(fit) == learnt(expected)
        assert (fit.predict(data) == expected.predict(x)).all()
    lazy = da.from_array(x, chunks=(7000, 2))
    assert learnt(small().fit(lazy, da.from_array(y))) == learnt(expected)
    assert (expected.predict(lazy) == expected.predict(x)).all()
    assert learnt(small().fit(x[::-1], y[::-1])) == learnt(expected)
    monkeypatch.setattr(converting, "MEMORY_BYTES", 1000)
    monkeypatch.setattr(runner, "STREAMING_CACHE", 1000)
    assert learnt(small().fit(tmp_path / "t.csv")) == learnt(expected)


@pytest.mark.parametrize("features", ["thresholds", "linear", "gaussian"])
def test_workers_change_nothing(features, client, tmp_path):
    store = write_store(tmp_path / "s.zarr", *draw_classes(80_000, classes=3), chunks=10_000)
    assert small(features=features).fit(store, client=client).to_json() == small(features=features).fit(store).to_json()


def test_missing_covariates_take_the_training_medians():
    x, y = draw_classes(301)
    x[np.random.default_rng(0).random(x.shape) < 0.2] = np.nan
    filled = np.where(np.isnan(x), np.nanmedian(x, axis=0), x)
    fit = small().fit(x, y)
    assert learnt(fit) == learnt(small().fit(filled, y))
    assert learnt(fit) == learnt(small().fit(np.ma.array(np.nan_to_num(x, nan=99), mask=np.isnan(x)), y))
    assert (fit.predict_proba(x[:50]) == fit.predict_proba(filled[:50])).all()
    assert f"{np.isnan(x).sum()} missing values" in fit.summary()


def test_a_formula_encodes_as_by_hand_and_a_missing_category_spoils_no_other_column(table):
    table.loc[::10, "g"] = None
    x = np.column_stack([np.exp(table.u), table.v, *((table.g == g).where(table.g.notna()) for g in ("north", "west"))])
    fit, by_hand = small().fit(table, formula="label ~ exp(u) + v + g"), small().fit(x.astype(float), table.label)
    assert learnt(fit) == learnt(by_hand)
    assert (fit.predict(table[["g", "v", "u"]]) == by_hand.predict(x.astype(float))).all()


def test_labels_keep_their_type_and_order(table, tmp_path):
    numbers = table.assign(label=table.label.map({"a": 10, "b": 9, "c": -1}))
    assert small().fit(numbers).classes_.tolist() == [-1, 9, 10]
    assert small().fit(numbers).score(numbers, numbers.label) > 0.7
    assert small().fit(table.assign(label=table.u > 0)).classes_.tolist() == [False, True]
    assert small().fit(table, formula="I(u > 0) ~ v").classes_.tolist() == [0, 1]
    texts = table.label.to_numpy(str).astype(np.dtypes.StringDType())
    store = write_store(tmp_path / "s.zarr", table[["u", "v"]].to_numpy(), texts)
    assert small().fit(store).classes_.tolist() == ["a", "b", "c"]


def test_a_converted_store_predicts_its_table(table, tmp_path):
    table["label"] = table.label.map({"a": 1, "b": 2, "c": 3})
    mcqr_dist.convert(table, tmp_path / "s.zarr", "label ~ scale(u) + g")
    fit = small().fit(tmp_path / "s.zarr")
    assert (fit.predict(table) == fit.predict(tmp_path / "s.zarr")).all()
    mcqr_dist.convert(table[:100], tmp_path / "other.zarr", "label ~ scale(u) + g")
    with pytest.raises(InputError, match="other levels or other constants"):
        fit.predict(tmp_path / "other.zarr")


@pytest.mark.parametrize("features", ["thresholds", "linear", "gaussian"])
def test_a_saved_classifier_is_the_same_classifier(features, table, tmp_path):
    fit = small(features=features, seed=np.int64(3)).fit(table)
    fit.save(tmp_path / "m.json")
    loaded = MinimaxRiskClassifier.load(tmp_path / "m.json")
    assert loaded.to_json() == fit.to_json()
    assert loaded.get_params() == fit.get_params()
    assert (loaded.predict_proba(table) == fit.predict_proba(table)).all()
    assert loaded.error_bounds(table, fit.predict) == pytest.approx((fit.argmax_lower_bound_, fit.argmax_upper_bound_))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved.pop("medians"), "missing required field medians"),
        (lambda saved: saved.pop("kind"), "not a saved classifier"),
        (lambda saved: saved.update(format_version=99), "Upgrade"),
        (lambda saved: saved["point"]["mu"].pop(), "mu must be finite"),
        (lambda saved: saved["features"]["thresholds"][0].reverse(), "rising"),
        (lambda saved: saved["encoding"]["variables"][1].update(kind="expression", text="print(1)"), "not allowed"),
    ],
)
def test_a_damaged_file_is_refused(damage, message, table, tmp_path):
    damage(saved := json.loads(small().fit(table).to_json()))
    (tmp_path / "m.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match=message):
        MinimaxRiskClassifier.load(tmp_path / "m.json").predict(table)


@pytest.mark.parametrize(
    ("change", "formula", "message"),
    [
        (lambda t: t.assign(label="a"), None, "only one class, 'a'"),
        (lambda t: t.assign(label=t.label.mask(t.index == 7)), None, "label is missing in row 7"),
        (lambda t: t.assign(label=t.u), None, "the limit is 50 classes"),
        (lambda t: t.assign(label=t.label.mask(t.index == 7, "A")), None, "both 'A' and 'a'"),
        (lambda t: t.assign(u=t.u.astype(object).mask(t.index == 5, "high")), None, "u must hold numbers.*row 5"),
        (lambda t: t.assign(u=t.u.mask(t.index == 5, np.inf)), None, "u is inf in row 5"),
        (lambda t: t.assign(u=np.nan), None, "u is missing in every row"),
        (lambda t: t.rename(columns={"label": "kind"}), None, "needs a formula"),
        (lambda t: t, "label + g ~ u", "one label"),
        (lambda t: t, "label ~ label + u", "both sides"),
        (lambda t: t, "label ~ w", "no column 'w'"),
    ],
)
def test_a_bad_table_is_refused(change, formula, message, table, tmp_path):
    change(table).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match=message):
        small().fit(tmp_path / "t.csv", formula=formula)


def test_bad_arrays_and_options_are_refused(table, tmp_path):
    x, y = draw_classes(50)
    for options, data, message in [
        ({}, (x, [None, *"ab" * 24, "a"]), "missing in row 0"),
        ({}, (x, np.where(np.arange(50) == 3, np.nan, y)), "missing in row 3"),
        ({}, (table[["u", "g"]], table.label), "use a formula|with a formula"),
        ({}, (write_store(tmp_path / "two.zarr", x, x[:, :2]),), "one column of labels"),
        ({}, (write_store(tmp_path / "gap.zarr", x, np.where(y, np.nan, 1)),), "Y is missing in row"),
        ({"width": -1}, (x, y), "width must be"),
        ({"width": 1, "confidence": 0.9}, (x, y), "Give one of them"),
        ({"max_features": 10**6}, (x, y), "max_features must be"),
        ({"max_features": 4}, (x, np.arange(50) % 3), "at least 6"),
        ({"features": "linear"}, (np.tile(x, 300), np.arange(50) % 3), "the limit is 2,048"),
    ]:
        with pytest.raises(InputError, match=message):
            MinimaxRiskClassifier(**options).fit(*data)


def test_a_stores_columns_are_matched_by_name(table, tmp_path):
    fit = small().fit(table[["u", "v"]], table.label)
    store = write_store(tmp_path / "s.zarr", table[["v", "u"]].to_numpy(), np.ones(300))
    zarr.open_group(store)["X"].attrs["columns"] = ["v", "u"]
    assert (fit.predict_proba(store) == fit.predict_proba(table[["u", "v"]])).all()
    with pytest.raises(InputError, match="X has the columns v, u"):
        small().fit(table).predict(store)


def test_the_commands_fit_on_workers_and_predict(table, tmp_path):
    data, model, out = tmp_path / "t.csv", tmp_path / "m.json", tmp_path / "p.csv"
    table.to_csv(data, index=False)
    fitted, expected = run("classify", "fit", data, "--workers", 2, "--json", "--out", model), MinimaxRiskClassifier()
    assert fitted.returncode == 0, fitted.stderr
    assert fitted.stdout == model.read_text() == expected.fit(table).to_json()

    assert CliRunner().invoke(classify, ["predict", str(model), str(data), "--out", str(out)]).exit_code == 0
    written = pd.read_csv(out)
    assert written.columns.tolist() == ["row", "prediction", "probability_a", "probability_b", "probability_c"]
    assert (written.prediction == expected.predict(table)).all()
    np.testing.assert_allclose(written.iloc[:, 2:], expected.predict_proba(table))

    table.assign(g=table.g.mask(table.index == 9, "south")).to_csv(data, index=False)
    refused = run("classify", "predict", model, data, "--out", out)
    assert refused.returncode == 2
    assert "Row 9 has the level 'south'" in refused.stderr
    assert pd.read_csv(out).equals(written)


def test_the_reading_options_reach_the_classifiers_fit_and_predictions(table, tmp_path):
    table["g"] = table.g.replace("east", "côte")
    table.loc[::9, "u"] = np.nan
    data, model, out = (str(tmp_path / name) for name in ("t.txt", "m.json", "p.csv"))
    table.to_csv(data, sep="!", decimal=",", encoding="latin-1", na_rep="***", header=False, index=False)
    reading = {"separator": "!", "decimal": ",", "encoding": "latin-1", "missing": "***", "columns": "u,v,g,label"}
    expected = small().fit(table)
    assert small().fit(data, **reading).to_json() == expected.to_json()
    assert (expected.predict_proba(data, **reading) == expected.predict_proba(table)).all()

    flags = [word for name, value in reading.items() for word in (f"--{name}", value)]
    fitted = CliRunner().invoke(classify, ["fit", data, "--max-features", "40", "--json", "--out", model, *flags])
    assert fitted.stdout == expected.to_json()
    assert CliRunner().invoke(classify, ["predict", model, data, "--out", out, *flags]).exit_code == 0
    assert (pd.read_csv(out).prediction == expected.predict(table)).all()
    with pytest.raises(InputError, match="Unknown option 'sep'"):
        expected.predict(data, sep="!")


def test_the_command_states_its_assumptions_and_exits_3_if_unfinished(table, tmp_path):
    table.to_csv(data := tmp_path / "t.csv", index=False)
    result = CliRunner().invoke(classify, ["fit", str(data), "--max-passes", "2", "--out", str(tmp_path / "m.json")])
    assert result.exit_code == 3
    assert all(words in result.stdout for words in ("patterns seen in training", "no stated confidence", "Not conv"))
    assert not MinimaxRiskClassifier.load(tmp_path / "m.json").converged_
