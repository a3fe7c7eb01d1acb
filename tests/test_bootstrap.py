import json
import subprocess
import time

import numpy as np
import pytest

import mcqr_dist
from mcqr_dist import InputError
from mcqr_dist.execution import journal
from tests.support import COMMAND, draw, make_table, run, write_store

SMALL = draw(300)[:2]


@pytest.mark.parametrize("kind", ["refit", "multiplier"])
@pytest.mark.parametrize("dependence", [{}, {"groups": np.arange(4000) // 10}, {"serial": 30}])
def test_bootstrap_errors_agree_with_the_sandwich(kind, dependence):
    x, y, coef = draw(4000)
    if dependence:
        x, y = (np.repeat(values[:400], 10, axis=0) for values in (x, y))
        y = y + np.random.default_rng(0).normal(size=y.shape)
    fit, boot = (
        mcqr_dist.fit((x, y), **dependence),
        mcqr_dist.bootstrap((x, y), replicates=400, kind=kind, **dependence),
    )
    assert (boot.replicates, boot.draws.shape, boot.errors["method"]) == (400, (400, 2, 3), kind)
    np.testing.assert_array_equal(boot.coef, fit.coef)
    np.testing.assert_allclose(boot.all_std_errors, fit.all_std_errors, rtol=0.15)
    np.testing.assert_allclose(boot.correlation, fit.correlation, atol=0.2)
    np.testing.assert_allclose(boot.std_error, boot.draws.std(axis=0, ddof=1))


def test_a_refit_replicate_is_the_weighted_fit():
    from mcqr_dist.randomness import mix, uniform

    x, y, _ = draw(5000)
    boot = mcqr_dist.bootstrap((x, y), replicates=2, kind="refit", seed=7, standardize=False)
    weights = -np.log(uniform(np.arange(5000), mix(np.array([7]), 1)))
    direct, errors = mcqr_dist.fit((x, y), weights=weights, standardize=False), mcqr_dist.fit((x, y)).std_error
    assert np.abs((boot.draws[1] - direct.coef) / errors).max() < 0.4 < np.abs((boot.coef - direct.coef) / errors).max()


def test_the_default_kind_follows_the_size_and_is_stated():
    assert "refit bootstrap of 5" in mcqr_dist.bootstrap(SMALL, replicates=5).summary()
    assert "multiplier bootstrap" in mcqr_dist.bootstrap(draw(21_000)[:2], replicates=5).summary()


def test_kinds_of_interval():
    boot = mcqr_dist.bootstrap(draw(5000)[:2], replicates=999, kind="multiplier")
    assert boot.errors["interval"] == "percentile"
    assert np.mean((boot.ci_lower < boot.draws) & (boot.draws < boot.ci_upper)) == pytest.approx(0.95, abs=0.003)
    half = boot.with_intervals(0.5, "normal")
    np.testing.assert_allclose(half.ci_upper - boot.coef, 0.6745 * boot.std_error, rtol=1e-3)
    joint = boot.with_intervals(kind="simultaneous")
    inside = (np.abs(boot.draws - boot.coef) < joint.ci_upper - boot.coef).all(axis=(1, 2))
    inside &= (np.abs(boot.intercept_draws - boot.intercept) < joint.intercept_ci_upper - boot.intercept).all(axis=1)
    assert inside.mean() == pytest.approx(0.95, abs=0.003)
    with pytest.raises(InputError, match="1,999 replicates"):
        boot.with_intervals(0.999)


@pytest.mark.parametrize("kind", ["refit", "multiplier"])
def test_integer_responses_never_give_a_zero_width_interval(kind):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (3000, 2))
    y = rng.poisson(1, (3000, 2))
    boot = mcqr_dist.bootstrap((x, y), replicates=200, kind=kind)
    assert (boot.ci_upper - boot.ci_lower > 0.1).all()  # least squares gives 0.14
    assert (boot.intercept_ci_upper - boot.intercept_ci_lower > 0.05).all()


@pytest.mark.parametrize(("n", "kind"), [(300, "refit"), (60_000, "refit"), (300, "multiplier")])
def test_merged_parts_and_workers_equal_one_run(n, kind, client):
    data = draw(n)[:2]
    whole = mcqr_dist.bootstrap(data, replicates=11, kind=kind, seed=3)
    fit = mcqr_dist.fit(data, seed=3)
    first = mcqr_dist.bootstrap(data, replicates=3, kind=kind, from_fit=fit)
    rest = mcqr_dist.bootstrap(data, replicates=8, first_replicate=3, kind=kind, from_fit=fit, client=client)
    assert mcqr_dist.merge(rest, first).to_dict() == whole.to_dict()


def test_merge_and_from_refuse_overlaps_and_mismatches():
    def part(data=SMALL, **options):
        return mcqr_dist.bootstrap(data, replicates=3, kind="multiplier", **options)

    other = (SMALL[0], SMALL[1][::-1])
    for second, message in [
        (part(first_replicate=2), "both hold replicate 2"),
        (part(first_replicate=3, seed=1), "seed"),
        (part(first_replicate=3, serial=4), "serial"),
        (part(other, first_replicate=3), "differ in data"),
        (mcqr_dist.fit(SMALL), "without bootstrap"),
    ]:
        with pytest.raises(InputError, match=message):
            mcqr_dist.merge(part(), second)
    with pytest.raises(InputError, match="other data"):
        part(other, from_fit=mcqr_dist.fit(SMALL))
    with pytest.raises(InputError, match="differ in serial"):
        part(from_fit=mcqr_dist.fit(SMALL), serial=5)


def test_failed_replicates_are_counted():
    with pytest.warns(mcqr_dist.MCQRWarning, match="of 40 bootstrap replicates did not converge"):
        boot = mcqr_dist.bootstrap(SMALL, replicates=40, max_passes=4)
    assert 0 < len(boot.bootstrap["failed"]) == 40 - boot.replicates


def test_a_job_array_on_a_table(tmp_path):
    make_table(200).to_csv(table := tmp_path / "t.csv")
    mcqr_dist.fit(table, "y1 + y2 ~ x + g", groups="day", out=tmp_path / "fit.json")
    for first in (0, 4):
        options = ["--from", tmp_path / "fit.json", "--first-replicate", first, "--out", tmp_path / f"{first}.json"]
        assert run("bootstrap", table, "--replicates", 4, *options).returncode == 0
    assert run("merge", tmp_path / "0.json", tmp_path / "4.json", "--out", tmp_path / "all.json").returncode == 0
    whole = mcqr_dist.bootstrap(table, "y1 + y2 ~ x + g", groups="day", replicates=8)
    assert mcqr_dist.load(tmp_path / "all.json").to_dict() == whole.to_dict()


def test_a_killed_bootstrap_resumes_exactly_and_guards_its_checkpoint(tmp_path):
    store, out = write_store(tmp_path / "d.zarr", *SMALL), tmp_path / "boot.json"
    arguments, saved = (
        ["bootstrap", store, "--replicates", "400", "--out", out],
        tmp_path / "boot.json.checkpoint/replicates.jsonl",
    )
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (saved.exists() and saved.read_text().count("\n") >= 32):
            time.sleep(0.01)
        process.kill()
    finished = saved.read_text().count("}") - 1
    saved.write_text(torn := saved.read_text() + '\n{"replicate": 399, "draw": [[1.0')
    with pytest.raises(InputError, match="for another run: it differs in seed"):
        mcqr_dist.bootstrap(store, replicates=400, seed=1, out=out)
    assert (saved.read_text(), out.exists()) == (torn, False)
    done = run(*arguments)
    assert f"resuming the refit bootstrap: {finished} of 400" in done.stderr
    assert " left" in done.stderr
    assert json.loads(out.read_text()) == mcqr_dist.bootstrap(store, replicates=400).to_dict()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["boot.json", "d.zarr"]


@pytest.mark.parametrize(
    ("n", "method", "stage"), [(80_000, "auto", "shared prices"), (5000, "blocks", "exact blocks")]
)
def test_an_interrupted_fit_resumes_from_its_last_pass(n, method, stage, tmp_path, monkeypatch):
    def interrupt(progress):
        if (progress.stage, progress.done) == (stage, 3):
            raise KeyboardInterrupt

    monkeypatch.setattr(journal, "QUIET_SECONDS", 0)
    data, out, seen = draw(n)[:2], tmp_path / "fit.json", []
    with pytest.raises(KeyboardInterrupt):
        mcqr_dist.fit(data, method=method, out=out, progress=interrupt)
    other = mcqr_dist.fit((data[0], data[1][::-1]), method=method, out=out, progress=seen.append)
    resumed = mcqr_dist.fit(data, method=method, out=out, progress=seen.append)
    assert [step.done for step in seen if step.stage.startswith("resuming")] == [1, 2, 3]
    assert resumed.to_dict() == mcqr_dist.fit(data, method=method).to_dict() != other.to_dict()
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("parts", [(), (["a.json", "b.json"],)])
def test_merge_says_how_to_give_its_parts(parts):
    with pytest.raises(mcqr_dist.InputError, match="one to an argument"):
        mcqr_dist.merge(*parts)
