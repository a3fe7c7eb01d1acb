import asyncio
import signal
import threading

import numpy as np
import pytest
import zarr
from scipy import stats

import mcqr_dist
from tests.support import draw, make_table


def noise_of(name, **options):
    x, y, coef = draw(20_000, 3, 2, name, **options)
    return y - x @ coef.T


@pytest.mark.parametrize(
    ("name", "options", "law"),
    [
        ("gaussian", {}, stats.norm()),
        ("t2", {}, stats.t(2)),
        ("pareto", {}, stats.pareto(2, -2, 1)),
        ("pareto-mix", {"contamination": 0}, stats.pareto(10, -10 / 9, 1)),
        ("pareto-mix", {"contamination": 1}, stats.pareto(2, 10, 10)),
        ("gaussian-mix", {"contamination": 1}, stats.norm(100)),
    ],
)
def test_noise_has_the_papers_marginals(name, options, law):
    assert stats.kstest(noise_of(name, **options)[:, 1], law.cdf).pvalue > 1e-3


def test_noise_has_the_papers_dependence():
    assert stats.kendalltau(*noise_of("pareto").T).statistic == pytest.approx(2 / np.pi * np.arcsin(0.9), abs=0.02)
    assert np.mean(noise_of("gaussian-mix", contamination=0.3).min(axis=1) > 50) == pytest.approx(0.3, abs=0.02)
    first, second = noise_of("banana").T
    assert second.mean() == pytest.approx(1 / 3 - 1 / 2, abs=0.02)
    assert np.corrcoef(first**2, second)[0, 1] > 0.6


def test_a_store_holds_the_design_and_its_slopes(tmp_path):
    coef = mcqr_dist.simulate(tmp_path / "d.zarr", rows=40_001, covariates=3, responses=2, noise="gaussian")
    group = zarr.open_group(tmp_path / "d.zarr")
    x, y = group["X"][:], group["Y"][:]
    assert len(np.unique(x[:, 0])) == 40_001
    np.testing.assert_allclose(np.cov(x.T), [[1, 0.5, 0.25], [0.5, 1, 0.5], [0.25, 0.5, 1]], atol=0.03)
    np.testing.assert_allclose(np.linalg.lstsq(x, y)[0].T, coef, atol=0.03)
    assert group.attrs["coef"] == coef.tolist()


def test_an_existing_folder_is_left_alone(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(mcqr_dist.InputError, match="already exists"):
        mcqr_dist.simulate(tmp_path, rows=10)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


@pytest.mark.parametrize("job", ["simulate", "convert"])
@pytest.mark.parametrize("key", ["zarr.json", "X/zarr.json", "X/c/0/0"])
def test_ctrl_c_during_a_slow_write_leaves_nothing(job, key, tmp_path, monkeypatch):
    write, written = zarr.storage.LocalStore.set, threading.Event()

    async def interrupted(store, name, value):
        if name == key and not written.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.sleep(0.2)
        await write(store, name, value)
        if name == key:
            written.set()

    monkeypatch.setattr(zarr.storage.LocalStore, "set", interrupted)
    with pytest.raises(KeyboardInterrupt):
        if job == "simulate":
            mcqr_dist.simulate(tmp_path / "d.zarr", rows=50_000)
        else:
            mcqr_dist.convert(make_table(100), tmp_path / "d.zarr", "y1 ~ x")
    assert written.wait(10)
    assert list(tmp_path.iterdir()) == []
