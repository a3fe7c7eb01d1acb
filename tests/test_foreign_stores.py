"""Stores that xarray wrote, and data in object storage."""

import json
import shutil
import threading

import numpy as np
import pytest
import s3fs
import xarray as xr
import zarr
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

import mcqr_dist
from mcqr_dist.data import storage
from mcqr_dist.errors import StorageError
from tests.support import apart, draw, make_table, write_store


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


def test_a_zero_that_may_be_a_gap_is_refused_and_both_ways_out_work(tmp_path):
    table = make_table(400)[["y1", "x", "day"]]
    group = zarr.create_group(tmp_path / "d.zarr", zarr_format=2)
    for name in table:
        group.create_array(name, data=table[name].to_numpy(), attributes={"_ARRAY_DIMENSIONS": ["row"]})
    assert mcqr_dist.fit(tmp_path / "d.zarr", "y1 ~ x").n_rows == 400
    with pytest.raises(mcqr_dist.InputError, match="day holds zeros"):
        mcqr_dist.fit(tmp_path / "d.zarr", "y1 ~ x + day")
    group["day"].attrs["missing_value"] = 0
    assert mcqr_dist.fit(tmp_path / "d.zarr", "y1 ~ x + day").n_dropped == (table.day == 0).sum() > 0
    del group["day"].attrs["missing_value"]
    metadata = tmp_path / "d.zarr/day/.zarray"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"fill_value": None}))
    assert apart(mcqr_dist.fit(table, "y1 ~ x + day"), mcqr_dist.fit(tmp_path / "d.zarr", "y1 ~ x + day").coef) < 1e-6


@pytest.mark.parametrize(
    ("of_x", "of_y", "covariates"),
    [
        (("row", "column"), ("row", "column"), 3),
        (("row", "column"), ("row", "column"), 2),
        (("sample", "feature"), ("observation", "target"), 3),
        (("row", "term"), None, 3),
        (("row", None), ("row", None), 3),
    ],
)
def test_dimension_names_that_xarray_did_not_write_change_nothing(of_x, of_y, covariates, tmp_path):
    x, y, _ = draw(500, covariates)
    group = zarr.create_group(tmp_path / "d.zarr")
    group.create_array("X", data=x, dimension_names=of_x, attributes={"columns": list("abc"[:covariates])})
    group.create_array("Y", data=y, dimension_names=of_y)
    group.create_array("notes", data=np.ones(7))
    fit = mcqr_dist.fit(tmp_path / "d.zarr")
    assert fit.covariates == list("abc"[:covariates])
    assert apart(mcqr_dist.fit((x, y)), fit.coef) < 1e-6


class FailingS3:
    """A mock of S3 that answers 503 to the next `failures` requests of one method whose address holds `target`."""

    def __init__(self):
        self.app = DomainDispatcherApplication(create_backend_app)
        self.fail("GET", "", 0)

    def fail(self, method, target, failures):
        self.method, self.target, self.failures = method, target, failures

    def __call__(self, request, start_response):
        if self.failures and request["REQUEST_METHOD"] == self.method and self.target in request["RAW_URI"]:
            self.failures -= 1
            start_response("503 Service Unavailable", [("Content-Length", "0")])
            return []
        return self.app(request, start_response)


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """The mock, a client of it, and the fit of the rows that the bucket holds in each format."""
    mock, folder, table = FailingS3(), tmp_path_factory.mktemp("bucket"), make_table(500)
    server = make_server("127.0.0.1", 0, mock, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    write_store(folder / "d.zarr", table[["x"]].to_numpy(), table[["y1", "y2"]].to_numpy(), 100)
    shutil.make_archive(folder / "d.zarr", "zip", folder, "d.zarr")
    table.to_csv(folder / "t.csv.gz")
    table.to_parquet(folder / "t.parquet")
    table.to_parquet(folder / "parts", partition_cols=["g"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_MAX_ATTEMPTS", "1")  # so that each failure reaches this package
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "test")
        patch.setattr(storage, "PAUSES", (0.01,) * len(storage.PAUSES))
        files = s3fs.S3FileSystem(skip_instance_cache=True)
        files.mkdir("bucket")
        files.put(f"{folder}/", "bucket", recursive=True)
        yield mock, files, mcqr_dist.fit(folder / "d.zarr")
    server.shutdown()
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize(
    ("name", "method", "target"),
    [
        ("d.zarr", "GET", "X/c/3/0"),
        ("d.zarr", "GET", "Y/zarr.json"),
        ("d.zarr.zip", "GET", "d.zarr.zip"),
        ("t.csv.gz", "HEAD", "t.csv.gz"),
        ("t.csv.gz", "GET", "bucket/t.csv.gz"),
        ("t.parquet", "GET", "bucket/t.parquet"),
        ("parts", "GET", "list-type"),
        ("parts", "GET", ".parquet"),
    ],
)
def test_a_passing_fault_is_retried_and_a_lasting_one_is_not_blamed_on_the_data(bucket, name, method, target):
    mock, _, expected = bucket
    formula = None if "zarr" in name else "y1 + y2 ~ x"
    mock.fail(method, target, 3)
    assert apart(expected, mcqr_dist.fit(f"s3://bucket/{name}", formula).coef) < 0.1
    assert mock.failures == 0
    mock.fail(method, target, 10**6)
    with pytest.raises(StorageError, match="failed 7 times in a row.*503"):
        mcqr_dist.fit(f"s3://bucket/{name}", formula)
    mock.fail(method, target, 0)


def test_a_folder_that_changed_between_two_fits_is_listed_afresh(bucket):
    files = bucket[1]
    for number in range(2):
        files.pipe(f"bucket/growing/{number}.parquet", make_table(200, number).to_parquet())
        assert mcqr_dist.fit("s3://bucket/growing", "y1 ~ x").n_rows == 200 * (number + 1)


def test_workers_read_from_s3_and_a_lost_chunk_is_bad_input(bucket):
    _, files, expected = bucket
    files.copy("bucket/d.zarr/", "bucket/copy.zarr/", recursive=True)
    assert apart(expected, mcqr_dist.fit("s3://bucket/copy.zarr", workers=1).coef) < 1e-6
    files.rm("bucket/copy.zarr/X/c/3/0")
    with pytest.raises(mcqr_dist.InputError, match="X/c/3/0 is missing"):
        mcqr_dist.fit("s3://bucket/copy.zarr")
