import dask.array as da
import numpy as np
import pytest

import mcqr_dist
from mcqr_dist.execution import runner
from tests.support import apart, draw, write_store


def sorted_design(n, kind):
    """The last covariate is constant within chunks."""
    x, y, _ = draw(n, noise="pareto" if kind == "pareto" else "t2", seed=3)
    step = np.arange(n) // (n // 10)
    x, y = np.column_stack([x, step]), y + np.outer(step, [0.5, -1])
    if kind == "likert":
        return np.column_stack([x[:, 0] > 0, step]), np.clip(np.round(y / 8), -2, 2)
    return x, y


@pytest.mark.parametrize("kind", ["t2", "pareto", "likert"])
@pytest.mark.parametrize(("n", "method"), [(200, "auto"), (3000, "auto"), (120_000, "auto"), (10_000, "blocks")])
def test_sorting_rechunking_and_units_change_nothing(n, method, kind, tmp_path):
    x, y = sorted_design(n, kind)
    fit = mcqr_dist.fit((x, y), method=method)
    order, x_units, y_units = (
        np.argsort(y[:, 0]),
        10.0 ** np.arange(-2, x.shape[1] - 2),
        np.array([1e4, 0.037]),
    )
    store = write_store(tmp_path / "d.zarr", x[order] * x_units + 3, y[order] * y_units - 40, n // 7)
    other = mcqr_dist.fit(store, method=method)
    assert fit.converged
    assert other.converged
    assert apart(fit, other.coef * x_units / y_units[:, None]) < 0.1
    if kind != "likert":
        assert np.max(np.abs(fit.coef[:, -1] - [0.5, -1]) / fit.std_error[:, -1]) < 4


@pytest.mark.parametrize(("n", "method"), [(500, "auto"), (90_000, "auto"), (18_000, "blocks")])
def test_threads_workers_and_streaming_give_identical_numbers(n, method, client, tmp_path, monkeypatch):
    store = write_store(tmp_path / "d.zarr", *draw(n)[:2], chunks=3000)
    options = {"method": method, "reference_size": 32}
    expected = mcqr_dist.fit(store, **options).to_dict()
    assert mcqr_dist.fit(store, client=client, **options).to_dict() == expected
    monkeypatch.setattr(runner, "STREAMING_CACHE", 0)
    assert mcqr_dist.fit(store, **options).to_dict() == expected


def test_one_local_worker_gives_identical_numbers():
    data = draw(70_000)[:2]
    assert mcqr_dist.fit(data, workers=1).to_dict() == mcqr_dist.fit(data).to_dict()


def test_dask_arrays_fit_as_numpy_arrays_do(client):
    x, y, _ = draw(70_000)
    lazy_x, lazy_y = da.from_array(x, (9000, 2)), da.from_array(y, (20_000, 1))
    expected = mcqr_dist.fit((x, y))
    assert apart(expected, mcqr_dist.fit((lazy_x, lazy_y), client=client).coef) < 1e-6
    unknown = lazy_x[lazy_x[:, 0] < 100]
    assert apart(expected, mcqr_dist.fit((unknown, y)).coef) < 1e-6
