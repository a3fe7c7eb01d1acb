import numpy as np
import pytest
import zarr

import mcqr_dist
from mcqr_dist import InputError
from tests.support import draw

X, Y, _ = draw(200)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y[:150]), "Y has 150 rows but X has 200"),
        ((np.c_[X, np.full(200, 0.1)], Y), "Constant covariates: x4"),
        ((np.c_[X, X[:, 0] - 2 * X[:, 2] + 5], Y), "x4 is a linear function of x1, x3 and"),
        ((X[:4], Y[:4]), "Too few rows: 4 are usable"),
        ((X[:0], Y[:0]), "Too few rows: 0"),
        ((X, Y * [1, np.nan]), "y2 is missing in 200"),
        ((X * [1, 1e200, 1], Y), "x2 are too large"),
        ((X.astype(complex), Y), "real numbers"),
        ((X.astype(str), Y), "real numbers"),
        ((X[:, :, None], Y), "shape"),
        (X, "Expected a path"),
    ],
)
def test_unusable_data_is_named(data, message):
    with pytest.raises(InputError, match=message):
        mcqr_dist.fit(data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tol": 0}, "tol must be"),
        ({"tol": float("nan")}, "tol must be"),
        ({"level": 95}, "level must"),
        ({"method": "fast"}, "auto, blocks"),
        ({"block_size": 10**6}, "to 16,384"),
        ({"reference": "normal"}, "reference must be"),
        ({"reference": "absent.npy"}, "cannot be read"),
        ({"reference": np.ones((9, 3))}, "one column for each of 2"),
        ({"reference": np.arange(18.0).reshape(9, 2)}, "does not spread"),
        ({"reference": np.eye(3, 2), "reference_size": 8}, "used whole"),
        ({"reference_size": 3}, "at least 4 points"),
        ({"reference_size": 10**6}, "to 4,096"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "Give one of them"),
        ({"tolerance": 1}, "Unknown option 'tolerance'"),
    ],
)
def test_unusable_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        mcqr_dist.fit((X, Y), **options)


@pytest.mark.parametrize(("p", "d", "limit"), [(10**6, 2, "1,000"), (3, 65, "64"), (900, 5, "4,096"), (600, 4, "512")])
def test_a_model_past_the_limits_is_refused_from_its_metadata(p, d, limit, tmp_path):
    group = zarr.create_group(tmp_path / "d.zarr")
    group.create_array("X", shape=(10**9, p), dtype="f8")
    group.create_array("Y", shape=(10**9, d), dtype="f8")
    with pytest.raises(InputError, match=f"limit is {limit}"):
        mcqr_dist.fit(group)


def test_a_block_past_the_limit_is_refused():
    with pytest.raises(InputError, match="at most 4,096"):
        mcqr_dist.fit(draw(9000)[:2], method="blocks", block_size=8192, reference_size=4096)
