import io
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from zarr.codecs import BloscCodec, ShardingCodec, ZstdCodec

import mcqr_dist
from mcqr_dist import InputError
from mcqr_dist.data.members import CheckedArray
from tests.support import apart, draw, write_store

X, Y, _ = draw(3000)


@pytest.fixture(scope="module")
def expected():
    return mcqr_dist.fit((X, Y))


@pytest.mark.parametrize(
    "layout",
    [
        {"zarr_format": 2},
        {"chunks": {"X": (700, 1), "Y": (1100, 2)}},
        {"zarr_format": 2, "chunks": {"X": (5000, 2), "Y": (33, 1)}, "order": "F"},
        {"chunks": {"X": (400, 1), "Y": (400, 1)}, "shards": (1600, 2)},
        {"compressors": BloscCodec()},
    ],
)
def test_any_layout_gives_the_fit_of_the_arrays(layout, expected, tmp_path):
    assert apart(expected, mcqr_dist.fit(write_store(tmp_path / "d.zarr", X, Y, **layout)).coef) < 1e-6


def test_zips_open_groups_and_home_paths_are_stores(expected, tmp_path, monkeypatch):
    path = write_store(tmp_path / "d.zarr", X, Y)
    memory = zarr.storage.MemoryStore()
    write_store(memory, X, Y)
    monkeypatch.setenv("HOME", str(tmp_path))
    contents = shutil.make_archive(tmp_path / "contents", "zip", path)
    folder = shutil.make_archive(tmp_path / "folder", "zip", tmp_path, "d.zarr")
    for data in (
        contents,
        folder,
        zarr.open_group(path),
        zarr.open_group(memory),
        zarr.open_group(zarr.storage.ZipStore(io.BytesIO(Path(contents).read_bytes())), mode="r"),
        "~/d.zarr",
        f"file://{path}",
    ):
        assert apart(expected, mcqr_dist.fit(data).coef) < 1e-6


def test_names_come_from_the_columns_attribute_and_y_may_be_flat(tmp_path):
    group = zarr.open_group(write_store(tmp_path / "d.zarr", X, Y[:, 0]))
    group["X"].attrs["columns"], group["Y"].attrs["columns"] = ["a", "b", "c"], ["height"]
    fit = mcqr_dist.fit(group)
    assert (fit.responses, fit.covariates, fit.coef.shape) == (["height"], ["a", "b", "c"], (1, 3))


def test_rows_appended_after_consolidation_are_seen(tmp_path):
    group = zarr.open_group(write_store(tmp_path / "d.zarr", X[:2000], Y[:2000], zarr_format=2))
    zarr.consolidate_metadata(group.store)
    group["X"].append(X[2000:])
    group["Y"].append(Y[2000:])
    assert mcqr_dist.fit(tmp_path / "d.zarr").n_rows == 3000


def test_rows_with_missing_or_infinite_values_are_left_out_and_counted():
    x, y = np.vstack([X, np.ones((3, 3))]), np.vstack([Y, np.ones((3, 2))])
    x[-1, 1], y[-1, 0], y[-2, 0], y[-3, 1] = np.nan, np.nan, np.nan, np.inf
    fit = mcqr_dist.fit((x, y))
    assert (fit.n_rows, fit.n_dropped) == (3000, 3)
    assert [tuple(item.values()) for item in fit.dropped] == [
        ("x2", "missing", 1),
        ("y1", "missing", 2),
        ("y2", "infinite", 1),
    ]
    assert apart(fit, mcqr_dist.fit((X, Y)).coef) < 1e-6


@pytest.mark.parametrize("method", ["auto", "blocks"])
def test_a_partition_with_no_usable_rows_is_skipped(method):
    x, y, coef = draw(60_000)
    y[:50_000] = np.nan
    fit = mcqr_dist.fit((x, y), method=method)
    assert fit.n_rows == 10_000
    assert apart(fit, coef) < 4


LAYOUTS = [
    ({}, "Y/c/1/0"),
    ({"zarr_format": 2}, "Y/1.0"),
    ({"compressors": None}, "Y/c/1/0"),
    ({"compressors": BloscCodec()}, "Y/c/1/0"),
    ({"chunks": {"X": (500, 1), "Y": (500, 1)}, "shards": (1000, 2)}, "Y/c/1/0"),
]


@pytest.mark.parametrize(("layout", "chunk"), LAYOUTS)
def test_a_lost_chunk_is_refused(layout, chunk, tmp_path):
    (write_store(tmp_path / "d.zarr", X, Y, **layout) / chunk).unlink()
    with pytest.raises(InputError, match=f"{chunk} is missing.*--allow-missing-chunks"):
        mcqr_dist.fit(tmp_path / "d.zarr")


@pytest.mark.parametrize("cut", [8, 4000, 10**9])
@pytest.mark.parametrize(("layout", "chunk"), LAYOUTS)
def test_a_truncated_chunk_is_refused(layout, chunk, cut, tmp_path):
    path = write_store(tmp_path / "d.zarr", X, Y, **layout) / chunk
    os.truncate(path, max(0, path.stat().st_size - cut))
    with pytest.raises(InputError, match="truncated"):
        mcqr_dist.fit(tmp_path / "d.zarr", allow_missing_chunks=True)


def test_a_flipped_bit_in_a_simulated_store_is_caught(tmp_path):
    mcqr_dist.simulate(tmp_path / "d.zarr", rows=500)
    chunk = tmp_path / "d.zarr/X/c/0/0"
    damaged = bytearray(chunk.read_bytes())
    damaged[1000] ^= 1
    chunk.write_bytes(damaged)
    with pytest.raises(InputError, match="corrupt"):
        mcqr_dist.fit(tmp_path / "d.zarr")


def test_a_store_that_workers_cannot_see_is_refused(client, tmp_path, monkeypatch):
    """This URL's path is relative, and the workers started in another folder."""
    write_store(tmp_path / "d.zarr", X, Y)
    monkeypatch.chdir(tmp_path)
    assert mcqr_dist.fit("local://d.zarr").converged
    with pytest.raises(InputError, match="worker .* cannot see"):
        mcqr_dist.fit("local://d.zarr", client=client)


SMALL = {"X": (500, 1), "Y": (500, 1)}
SHARD = {"chunks": {"X": (1000, 3), "Y": (1000, 2)}, "serializer": ShardingCodec(chunk_shape=(500, 1))}
NESTED = ShardingCodec(chunk_shape=(1000, 1), codecs=[ShardingCodec(chunk_shape=(500, 1))], index_location="start")


@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed`")
@pytest.mark.parametrize(
    "layout",
    [
        {"chunks": SMALL},
        {"chunks": SMALL, "shards": (1000, 2)},
        SHARD | {"compressors": ZstdCodec()},
        SHARD | {"serializer": NESTED, "compressors": None},
    ],
)
def test_chunks_left_out_on_purpose_are_read_only_when_allowed(layout, tmp_path):
    x = X.copy()
    x[:500, 2] = 0
    path, expected = write_store(tmp_path / "d.zarr", x, Y, **layout), mcqr_dist.fit((x, Y))
    for data in (path, shutil.make_archive(tmp_path / "folder", "zip", tmp_path, "d.zarr")):
        with pytest.raises(InputError, match="is missing"):
            mcqr_dist.fit(data)
        assert apart(expected, mcqr_dist.fit(data, allow_missing_chunks=True).coef) < 1e-6


@pytest.mark.parametrize("dtype", ["f8", "f2", "i1", "u8", "bool", "M8[s]", str])
@pytest.mark.parametrize("shards", [None, (256,)])
def test_a_bare_array_gives_every_value_that_is_there_and_none_that_is_not(dtype, shards, tmp_path):
    values = (np.arange(512) % 128).astype(dtype)
    array = zarr.create_array(tmp_path / "a.zarr", shape=(512,), dtype=dtype, chunks=(64,), shards=shards)
    array[:448] = values[:448]
    checked = pickle.loads(pickle.dumps(CheckedArray.of(array, allow_missing=False)))
    assert checked[:448].tolist() == values[:448].tolist()
    with pytest.raises(InputError, match="is missing"):
        checked[440:450]
    assert CheckedArray.of(array, allow_missing=True)[:].tolist() == array[:].tolist()


def test_a_lost_chunk_in_a_pair_of_arrays_is_refused(expected, tmp_path):
    group = zarr.open_group(write_store(tmp_path / "d.zarr", X, Y))
    assert apart(expected, mcqr_dist.fit((group["X"], group["Y"])).coef) < 1e-6
    (tmp_path / "d.zarr/Y/c/1/0").unlink()
    with pytest.raises(InputError, match="Y/c/1/0 is missing"):
        mcqr_dist.fit((group["X"], group["Y"]))
