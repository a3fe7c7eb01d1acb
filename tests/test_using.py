import csv
import json

import numpy as np
import pandas as pd
import pytest
import zarr
from matplotlib.path import Path

import mcqr_dist
from mcqr_dist import InputError
from tests.support import draw, make_table, run, write_store

FORMULA = "y1 + y2 ~ scale(x) + log(size) + g"
TABLE, NEW = make_table(1000), make_table(300, seed=1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    mcqr_dist.fit(TABLE, FORMULA, out=(path := tmp_path_factory.mktemp("using") / "fit.json"))
    return path


def by_hand(fit, table):
    scaled = (table["x"] - TABLE["x"].mean()) / TABLE["x"].std()
    return (
        fit.intercept + np.c_[scaled, np.log(table["size"]), table["g"] == "north", table["g"] == "west"] @ fit.coef.T
    )


def test_predictions_use_the_saved_levels_and_constants(saved):
    fit, west = mcqr_dist.load(saved), NEW[NEW["g"] == "west"].drop(columns=["y1", "y2"])
    np.testing.assert_allclose(fit.predict(west), by_hand(fit, west))
    with pytest.raises(InputError, match="Row 0 has the level 'south' of g, which the fit never saw"):
        fit.predict(west.assign(g="south"))
    with pytest.raises(InputError, match="no column 'y1'"):
        fit.in_region(west)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "zarr"])
def test_predict_streams_every_row_to_each_format(saved, suffix, tmp_path):
    new, fit, out = NEW.copy(), mcqr_dist.load(saved), tmp_path / f"out.{suffix}"
    new.loc[4, "x"], new.loc[9, "y2"] = np.nan, np.nan
    new.to_csv(tmp_path / "new.csv", sep=";", decimal=",")
    assert run("predict", saved, tmp_path / "new.csv", "--out", out).returncode == 0
    read = {"csv": pd.read_csv, "parquet": pd.read_parquet}.get(suffix)
    found = read(out) if read else pd.DataFrame({name: array[:] for name, array in zarr.open_group(out).arrays()})
    assert found["row"].tolist() == list(range(300))
    np.testing.assert_allclose(found[["y1_predicted", "y2_predicted"]], by_hand(fit, new))
    np.testing.assert_allclose(found[["y1_residual", "y2_residual"]], new[["y1", "y2"]] - by_hand(fit, new))
    assert np.flatnonzero(found["rank"].isna()).tolist() == [4, 9]
    np.testing.assert_array_equal(found["rank"] <= 0.9, fit.in_region(new))


def test_arrays_and_stores_are_matched_to_the_fit_by_name(tmp_path):
    x, y, _ = draw(500)
    frame = pd.DataFrame(x, columns=["a", "b", "c"])
    fit = mcqr_dist.fit((frame, y))
    group = zarr.open_group(write_store(tmp_path / "d.zarr", x[:, ::-1], y))
    group["X"].attrs["columns"] = ["c", "b", "a"]
    for data in (x, x.tolist(), (x, y), frame[["b", "c", "a"]], group):
        np.testing.assert_allclose(fit.predict(data), fit.intercept + x @ fit.coef.T)
    group["X"].attrs["columns"] = ["c", "b", "z"]
    with pytest.raises(InputError, match="the fit needs a, b, c"):
        fit.predict(group)


def test_a_store_converted_with_other_constants_is_refused(saved, tmp_path):
    mcqr_dist.convert(NEW, tmp_path / "new.zarr", FORMULA)
    with pytest.raises(InputError, match="other constants"):
        mcqr_dist.load(saved).predict(tmp_path / "new.zarr")


@pytest.mark.parametrize(("noise", "d"), [("banana", 2), ("t2", 2), ("pareto", 1), ("t2", 7)])
def test_regions_hold_their_share_of_new_rows_and_are_bounded(noise, d):
    x, y, coef = draw(60_000, d=d, noise=noise)
    fit = mcqr_dist.fit((x[:20_000], y[:20_000]))
    for level in (0.5, 0.9):
        assert fit.in_region((x[20_000:], y[20_000:]), level).mean() == pytest.approx(level, abs=0.015)
    directions = np.random.default_rng(0).normal(size=(500, d))
    far = x[:500] @ coef.T + 1e6 * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    assert not fit.in_region((x[:500], far), 1 - 1e-9).any()


def test_a_banana_region_is_smaller_than_the_ellipse_and_its_contour_outlines_it():
    x, y, _ = draw(20_000, noise="banana")
    fit = mcqr_dist.fit((x, y))
    residuals, box = y - fit.predict(x), np.random.default_rng(0).uniform(-2, 2, (100_000, 2))
    inside = fit.in_region((np.zeros((len(box), 3)), fit.intercept + box))
    centred, covariance = residuals - residuals.mean(axis=0), np.cov(residuals.T)
    reach = np.quantile(np.sum(centred @ np.linalg.inv(covariance) * centred, axis=1), fit.in_region((x, y)).mean())
    assert 16 * inside.mean() < 0.8 * np.pi * reach * np.sqrt(np.linalg.det(covariance))
    assert np.mean(Path(fit.contours(0.9)[0]).contains_points(box) == inside) > 0.995


def test_outliers_come_worst_first_with_their_rows_values_and_response(tmp_path):
    table = make_table(150_000)
    table.loc[5, "x"] = np.nan
    table.loc[[140_000, 17], "y2"], table.loc[70_001, "y1"] = [1e9, -2000], 5e4
    table.to_parquet(tmp_path / "t.parquet")
    mcqr_dist.convert(table, tmp_path / "t.zarr", FORMULA)
    fit = mcqr_dist.fit(tmp_path / "t.zarr", out=tmp_path / "fit.json")
    worst = json.loads(run("outliers", tmp_path / "fit.json", tmp_path / "t.parquet", "--top", 3, "--json").stdout)
    assert [(item["row"], item["response"]) for item in worst] == [(140_000, "y2"), (70_001, "y1"), (17, "y2")]
    assert worst[2]["values"] == table.drop(columns="day").loc[17].to_dict()
    assert [item["row"] for item in fit.outliers(tmp_path / "t.zarr", 3)] == [140_000, 70_001, 17]


def test_names_stay_text_in_every_format():
    x, y, _ = draw(100)
    fit = mcqr_dist.fit((pd.DataFrame(x, columns=["=1+1", "<b>|*", "\\input{x}_%\x1b"]), y))
    rows = list(csv.DictReader(fit.summary("csv").splitlines()))
    assert (rows[1]["term"], float(rows[1]["estimate"])) == ("'=1+1", fit.coef[0, 0])
    assert "| &lt;b&gt;\\|\\* |" in fit.summary("markdown")
    assert r"\textbackslash{}input\{x\}\_\%" in fit.summary("latex")
    assert "\x1b" not in fit.summary()
    assert "&lt;b&gt;" in fit._repr_html_()


def test_summary_restates_a_saved_fit(saved):
    printed = run("summary", saved, "--format", "csv", "--level", 0.5).stdout
    row = next(csv.DictReader(printed.splitlines()))
    assert (float(row["ci_upper"]) - float(row["estimate"])) / float(row["std_error"]) == pytest.approx(
        0.675, abs=0.001
    )
