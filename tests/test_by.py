"""A fit for each group, against a loop over the groups."""

import io
import json
import os
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest

import mcqr_dist
from mcqr_dist.execution import jobs
from tests.support import draw, make_table, run

FORMULA = "y1 + y2 ~ scale(x) + bs(size, df=4) + g"


@pytest.fixture(scope="module")
def table():
    """Groups that lack a level or a value, one too small to fit, and rows in none."""
    rows = make_table(600).assign(site=np.arange(600) % 4 * 5.0, w=np.arange(600) % 7 + 1)
    rows.loc[(rows.site == 5) & (rows.g == "east"), "g"] = "west"
    rows.loc[[8, 12], "x"], rows.loc[[1, 2], "site"], rows.loc[[20, 30, 40], "site"] = np.nan, 7, np.nan
    return rows


def assert_like_a_loop(fits, table, formula, by, **options):
    for group, rows in table.groupby(by):
        if group in fits.failed:
            with pytest.raises(mcqr_dist.InputError) as raised:
                mcqr_dist.fit(rows, formula, **options)
            assert fits.failed[group] == str(raised.value)
        else:
            assert fits[group].to_dict() == mcqr_dist.fit(rows, formula, **options).to_dict()


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (FORMULA, {}),
        ("y1 ~ x + C(w > 3) + x:w + C(w)", {"weights": "w", "groups": "day"}),
        ("y1 + y2 ~ x", {"serial": 5, "reference": np.random.default_rng(0).normal(size=(9, 2))}),
    ],
)
def test_each_group_gets_the_fit_of_its_own_rows(table, formula, options):
    with pytest.warns(mcqr_dist.MCQRWarning) as said:
        fits = mcqr_dist.fit_by(table, formula, by="site", **options)
    assert (list(fits), list(fits.failed), fits.n_ungrouped) == ([0, 5, 10, 15], [7], 3)
    assert any("1 of 5 groups could not be fitted: 7" in str(warning.message) for warning in said)
    assert_like_a_loop(fits, table, formula, "site", **options)


def test_several_columns_and_dates_make_groups_across_batches(monkeypatch):
    monkeypatch.setattr("mcqr_dist.data.tables.typed.BATCH_ROWS", 50)
    rows = make_table(240).assign(day=pd.to_datetime(np.arange(240) // 120, unit="D")).sort_values("g", ascending=False)
    fits = mcqr_dist.fit_by(rows, "y1 + y2 ~ .", by=["g", "day"])
    assert len(fits) == 6
    for group, part in rows.groupby(["g", "day"]):
        assert fits[group].to_dict() == mcqr_dist.fit(part.drop(columns=["g", "day"]), "y1 + y2 ~ .").to_dict()


def test_the_table_is_tidy_in_every_format_and_names_stay_text(table, tmp_path):
    rows = table.assign(term=table.site.map({0: "=1+1", 5: "b", 7: "c"}))
    fits = mcqr_dist.fit_by(rows, "y1 + y2 ~ x", by="term")
    frame = fits.to_frame()
    assert frame.by_term.tolist() == ["=1+1"] * 4 + ["b"] * 4 + ["c"]
    pd.testing.assert_frame_equal(frame.iloc[4:8, 1:9].reset_index(drop=True), fits["b"].to_frame())
    assert frame.r_squared[4:8].tolist() == fits["b"].r_squared.repeat(2).tolist()
    assert frame.note[8].startswith("Not fitted: Too few rows")
    for name, read in (("t.csv", pd.read_csv), ("t.parquet", pd.read_parquet), ("t.json", pd.read_json)):
        fits.save(tmp_path / name)
        fits.save(tmp_path / name)
        np.testing.assert_allclose(read(tmp_path / name).estimate, frame.estimate)
    assert pd.read_csv(tmp_path / "t.csv").by_term[0] == "'=1+1"
    assert max(map(len, fits.summary().splitlines())) <= 80


def test_the_command_reads_a_file_as_people_save_it(table, tmp_path):
    table.to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    done = run("fit", tmp_path / "t.csv", "--formula", FORMULA, "--by", "Site", "--json", "--out", tmp_path / "by.json")
    assert done.returncode == 0
    assert "could not be fitted: 7" in done.stderr
    assert json.loads(done.stdout) == json.loads((tmp_path / "by.json").read_text())
    expected = mcqr_dist.fit_by(table, FORMULA, by="site").to_frame()
    np.testing.assert_allclose(pd.read_json(io.StringIO(done.stdout)).estimate, expected.estimate)


def test_bad_requests_are_refused_and_harm_no_file(table, tmp_path):
    table.to_csv(path := tmp_path / "t.csv", index=False)
    for data, keywords, cause in [
        (table, {"by": "sight"}, "no column 'sight'"),
        (table, {"by": table.site}, "must name a column"),
        (table, {"by": "y1"}, "None of the 600 groups"),
        (table.assign(site=None), {"by": "site"}, "missing in all"),
        (draw(50)[:2], {"by": "site"}, "Give the table"),
        (table, {"by": "site", "out": tmp_path / "by.txt"}, "must end in"),
        (table, {"by": "site", "out": path}, "left as it is"),
        (path, {"by": "site", "out": path}, "over or into the input"),
    ]:
        with pytest.raises(mcqr_dist.InputError, match=cause):
            mcqr_dist.fit_by(data, "y1 ~ x", **keywords)
    assert list(tmp_path.iterdir()) == [path]


def test_a_cluster_changes_nothing(table, client, monkeypatch):
    monkeypatch.setattr("mcqr_dist.api.grouping._JOB_GROUPS", 2)
    fits = mcqr_dist.fit_by(table, FORMULA, by="site", client=client)
    assert_like_a_loop(fits, table, FORMULA, "site")


@pytest.mark.parametrize("dies", [False, True])
def test_other_cores_take_jobs_and_one_that_dies_loses_none(dies, monkeypatch, tmp_path):
    parent, arrived = os.getpid(), tmp_path / "arrived"

    def job(number):
        if os.getpid() != parent:
            arrived.touch()
            if dies:
                os._exit(1)
        elif number > 1:  # however slowly the other process starts
            deadline = time.monotonic() + 60
            while not arrived.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
        time.sleep(0.02)
        return number, os.getpid()

    monkeypatch.setattr(jobs, "_START_SECONDS", 0.01)
    results = sorted(jobs._on_cores([partial(job, number) for number in range(30)], 2))
    assert [(at, number) for at, (number, _) in results] == [(at, at) for at in range(30)]
    assert arrived.exists()
    assert len({pid for _, (_, pid) in results}) == (1 if dies else 2)
