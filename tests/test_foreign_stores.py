"""Stores that xarray wrote, and data in object storage."""

import json
import os

import numpy as np
import pytest
import s3fs
import xarray as xr
from moto.server import ThreadedMotoServer

import mcqr_dist
from tests.support import apart, draw, make_table, run, write_store


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_decodes_scale_offset_fill_and_transposed_dimensions(zarr_format, tmp_path):
    x, y, _ = draw(2000, noise="gaussian")
    y = y.round(2)
    y[5, 1] = np.nan
    dataset = xr.Dataset({"X": (("term", "row"), x.T), "Y": (("row", "response"), y)}, {"term": ["a", "b", "c"]})
    packed = {"dtype": "int32", "scale_factor": 0.01, "add_offset": 11.8, "_FillValue": -99999, "chunks": (300, 1)}
    dataset.to_zarr(tmp_path / "d.zarr", zarr_format=zarr_format, encoding={"Y": packed}, consolidated=False)
    expected = mcqr_dist.fit((x, y))
    for data in (tmp_path / "d.zarr", dataset, xr.open_zarr(tmp_path / "d.zarr", consolidated=False)):
        fit = mcqr_dist.fit(data)
        assert (fit.covariates, fit.n_dropped) == (["a", "b", "c"], 1)
        assert apart(expected, fit.coef) < 0.05
    (tmp_path / "d.zarr" / ("Y/2.0" if zarr_format == 2 else "Y/c/2/0")).unlink()
    with pytest.raises(mcqr_dist.InputError, match="is missing"):
        mcqr_dist.fit(tmp_path / "d.zarr")


def test_variables_on_a_grid_give_a_row_for_each_cell():
    rng = np.random.default_rng(0)
    x, height = rng.normal(size=(40, 30)), rng.normal(size=30)
    y = 2 * x - height + rng.normal(size=x.shape)
    dataset = xr.Dataset({"y": (("t", "site"), y), "x": (("site", "t"), x.T), "height": ("site", height)})
    expected = mcqr_dist.fit((np.c_[x.ravel(), np.tile(height, 40)], y.ravel()))
    assert apart(expected, mcqr_dist.fit(dataset, "y ~ x + height").coef) < 1e-6


def test_stores_and_tables_are_read_from_s3(tmp_path):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
        environment = os.environ | keys | {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
        table = make_table(500)
        write_store(tmp_path / "d.zarr", table[["x"]].to_numpy(), table[["y1", "y2"]].to_numpy(), 100)
        table.to_csv(tmp_path / "t.csv.gz")
        table.to_parquet(tmp_path / "t.parquet")
        bucket = s3fs.S3FileSystem(key="test", secret="test", endpoint_url=endpoint, skip_instance_cache=True)
        bucket.mkdir("bucket")
        bucket.put(f"{tmp_path}/", "bucket", recursive=True)
        expected, formula = mcqr_dist.fit(tmp_path / "d.zarr"), ["--formula", "y1 + y2 ~ x"]
        for name, options in (("d.zarr", ["--workers", 1]), ("t.csv.gz", formula), ("t.parquet", formula)):
            done = run("fit", f"s3://bucket/{name}", "--json", *options, env=environment)
            assert done.returncode == 0, done.stderr
            assert apart(expected, json.loads(done.stdout)["coef"]) < 1e-6
        bucket.rm("bucket/d.zarr/X/c/3/0")
        done = run("fit", "s3://bucket/d.zarr", env=environment)
        assert done.returncode == 2
        assert "X/c/3/0 is missing" in done.stderr
    finally:
        server.stop()
