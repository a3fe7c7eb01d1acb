"""Parquet, workbooks, Stata files, frames and Arrow streams mean what the pandas frame means."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mcqr_dist
from mcqr_dist import InputError
from mcqr_dist.data.tables import batches
from tests.support import make_table
from tests.test_text_files import FORMULA, GAPPED, TABLE, assert_same


def test_workbooks_stata_files_and_arrow_streams_give_the_frames_fit(tmp_path):
    GAPPED.to_excel(tmp_path / "t.xlsx")
    GAPPED.to_excel(tmp_path / "lower.XLSX", index=False, startrow=3, startcol=1, engine="openpyxl")
    GAPPED.to_stata(tmp_path / "t.dta", write_index=False)
    table = pa.table(GAPPED)
    views = table.set_column(2, "g", table["g"].cast(pa.string_view()))
    pq.write_table(views, tmp_path / "views.parquet")
    frame = pl.from_arrow(table)
    expected = mcqr_dist.fit(GAPPED, FORMULA)
    for data in (*tmp_path.iterdir(), views, table.to_reader(50), frame, frame.cast({"g": pl.Categorical})):
        assert_same(mcqr_dist.fit(data, "y1 ~ ."), expected)


def test_one_of_several_sheets_must_be_named(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        TABLE[:50].to_excel(book, sheet_name="pilot")
        TABLE.to_excel(book, sheet_name="Main", header=False, index=False)
    for sheet in (None, "other"):
        with pytest.raises(InputError, match="--sheet one of pilot, Main"):
            mcqr_dist.fit(path, FORMULA, sheet=sheet)
    assert_same(mcqr_dist.fit(path, FORMULA, sheet="main", columns="y1,x,g"), mcqr_dist.fit(TABLE, FORMULA))


@pytest.mark.parametrize("name", [None, "id"])
def test_a_stored_row_index_is_no_covariate(name, tmp_path):
    table = TABLE[TABLE["x"] > -1].rename_axis(name)
    table.to_parquet(tmp_path / "t.parquet")
    dd.from_pandas(table, npartitions=2).to_parquet(tmp_path / "dask")
    dataset = table.astype({"g": object}).to_xarray()
    dataset.to_zarr(tmp_path / "t.zarr", consolidated=False)
    expected = mcqr_dist.fit(table, FORMULA)
    for data in (*tmp_path.iterdir(), dataset, pa.table(table), table, dd.from_pandas(table, npartitions=2)):
        fit = mcqr_dist.fit(data, "y1 ~ .")
        assert sorted(fit.covariates) == sorted(expected.covariates)
        if name:
            assert_same(mcqr_dist.fit(data, "y1 ~ id"), mcqr_dist.fit(table.reset_index(), "y1 ~ id"))


def test_an_ordered_category_keeps_its_order(tmp_path):
    order = ["unused", "west", "east", "north"]
    table = TABLE.assign(g=pd.Categorical(TABLE["g"], order, ordered=True)).sort_values("g", ascending=False)
    table.to_parquet(tmp_path / "t.parquet", row_group_size=30)
    table.to_stata(tmp_path / "t.dta")
    enum = pl.from_arrow(pa.table(TABLE)).cast({"g": pl.Enum(order)})
    for data in (*tmp_path.iterdir(), table, dd.from_pandas(table, npartitions=3), table.to_xarray(), enum):
        assert mcqr_dist.fit(data, "y1 ~ g").covariates == ["g[T.east]", "g[T.north]"]


def test_intervals_are_levels_in_their_own_order(tmp_path):
    table = TABLE.assign(band=pd.cut(TABLE["x"] * 10, [-100, -5, 2, 10, 100]))
    table.astype({"band": "interval[int64]"}).to_parquet(tmp_path / "t.parquet")
    for data in (table, tmp_path / "t.parquet"):
        assert mcqr_dist.fit(data, "y1 ~ band").covariates == [
            "band[T.(-5, 2]]",
            "band[T.(2, 10]]",
            "band[T.(10, 100]]",
        ]


def test_days_counts_durations_and_periods(tmp_path):
    hours, months = np.arange(120) * 7 - 100, pd.period_range("1970-01", periods=120, freq="M")
    table = TABLE.assign(wait=pd.to_timedelta(hours, unit="h"), month=months)
    table.to_parquet(tmp_path / "t.parquet")
    table.to_csv(tmp_path / "t.csv")
    starts = np.arange("1970-01", "1980-01", dtype="datetime64[M]").astype("datetime64[D]").astype(float)
    for column, days in (("wait", hours / 24), ("month", starts)):
        expected = mcqr_dist.fit((days[:, None], TABLE["y1"].to_numpy()))
        for data in (table, *tmp_path.iterdir()):
            np.testing.assert_allclose(mcqr_dist.fit(data, f"y1 ~ days({column})").coef, expected.coef, rtol=1e-6)


def test_a_parquet_page_that_fails_its_checksum_is_refused(tmp_path):
    table = make_table(500)
    table.to_parquet(path := tmp_path / "t.parquet", compression=None, write_page_checksum=True)
    content = bytearray(path.read_bytes())
    content[content.index(table["x"].to_numpy()[250].tobytes()) + 6] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="checksum"):
        mcqr_dist.fit(path, FORMULA)


@pytest.mark.parametrize("held", [False, True])
def test_hive_folders_give_their_column_whether_or_not_the_files_hold_it(held, tmp_path):
    table = TABLE.assign(g=TABLE["g"].replace("west", "west/south"), year=2020 + TABLE.index % 2)
    table = table.sort_values(["g", "year"], kind="stable")
    for (g, year), part in table.groupby(["g", "year"]):
        (folder := tmp_path / f"g={g.replace('/', '%2F')}" / f"year={year}").mkdir(parents=True)
        (part if held else part[["y1", "x"]]).to_parquet(folder / "0.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert_same(mcqr_dist.fit(tmp_path, "y1 ~ ."), mcqr_dist.fit(table, "y1 ~ ."))


def test_a_linked_folder_of_parquet_files_is_read(tmp_path):
    for name, part in (("data", TABLE[:50]), ("elsewhere", TABLE[50:])):
        (tmp_path / name).mkdir()
        part.to_parquet(tmp_path / name / "0.parquet")
    (tmp_path / "data" / "later").symlink_to(tmp_path / "elsewhere")
    assert_same(mcqr_dist.fit(tmp_path / "data", FORMULA), mcqr_dist.fit(TABLE, FORMULA))


def test_a_missing_mark_applies_to_typed_columns_and_other_options_do_not(tmp_path):
    marked = GAPPED.fillna({"x": -999.9, "g": "unknown"}).astype({"x": "float32"})
    expected = mcqr_dist.fit(GAPPED.astype({"x": "float32"}), FORMULA)
    marked.to_parquet(path := tmp_path / "t.parquet")
    for data in (marked, path):
        assert_same(mcqr_dist.fit(data, FORMULA, missing=["-999.9", "unknown"]), expected)
        for option, value in {"separator": ";", "decimal": ",", "encoding": "latin-1", "columns": "a,b"}.items():
            with pytest.raises(InputError, match=f"--{option} is for text files"):
                mcqr_dist.fit(data, FORMULA, **{option: value})


def test_a_table_rewritten_between_two_passes_is_refused(tmp_path, monkeypatch):
    TABLE.to_parquet(path := tmp_path / "t.parquet")
    scan = batches.scan

    def scan_then_rewrite(table, uses):
        yield from scan(table, uses)
        TABLE.replace("west", "south").to_parquet(path)

    monkeypatch.setattr(batches, "scan", scan_then_rewrite)
    with pytest.raises(InputError, match="changed between two passes"):
        mcqr_dist.fit(path, FORMULA)
