import json
import os
import signal
import subprocess
import sys

import numpy as np
import pexpect
import psutil
import pytest

import mcqr_dist
from tests.support import COMMAND, run


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "data.zarr"
    assert run("simulate", path, "--rows", 60_000, "--covariates", 3, "--responses", 2, "--noise", "t2").returncode == 0
    return path


def test_fit_prints_and_saves_the_same_json_as_the_library(store, tmp_path):
    done = run("fit", store, "--json", "--out", tmp_path / "fit.json")
    assert done.returncode == 0
    assert json.loads(done.stdout) == mcqr_dist.load(tmp_path / "fit.json").to_dict() == mcqr_dist.fit(store).to_dict()
    assert "shared prices: pass 1, UᵀπX" in done.stderr
    assert "\x1b" not in done.stderr


def test_a_terminal_shows_live_progress_and_a_labelled_table(store):
    screen, status = pexpect.run(
        " ".join([*COMMAND, "fit", str(store)]), withexitstatus=True, timeout=120, env=os.environ | {"TERM": "xterm"}
    )
    text = screen.decode()
    assert status == 0
    assert "\x1b[2K" in text
    assert any(line.startswith("x3 ") for line in text.partition("y2:")[2].splitlines())


def test_an_unconverged_fit_exits_3_and_is_still_written(store, tmp_path):
    done = run("fit", store, "--max-passes", 1, "--out", tmp_path / "fit.json")
    assert done.returncode == 3
    assert "did not converge" in done.stderr
    assert mcqr_dist.load(tmp_path / "fit.json").converged is False


def test_bad_input_exits_2_and_creates_nothing(store, tmp_path):
    for arguments, cause in [
        ([store.with_name("dta.zarr"), "--out", tmp_path / "fit.json"], "Did you mean data.zarr?"),
        ([store, "--out", tmp_path / "absent" / "fit.json"], "does not exist"),
        ([store, "--out", store / "zarr.json"], "into the input"),
    ]:
        done = run("fit", *arguments)
        assert (done.returncode, done.stdout) == (2, "")
        assert cause in done.stderr
        assert "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == []
    assert list(store.parent.iterdir()) == [store]


@pytest.mark.parametrize("where", [[], ["--workers", "2"]])
def test_workers_stay_on_loopback_and_ctrl_c_leaves_nothing_behind(store, tmp_path, where):
    command = [*COMMAND, "fit", store, "--method", "blocks", "--tol", "1e-6", "--out", tmp_path / "fit.json", *where]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert any("exact blocks" in line for line in process.stderr)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        listening = {c.laddr.ip for member in family for c in member.net_connections() if c.status == "LISTEN"}
        os.killpg(process.pid, signal.SIGINT)
        rest = process.communicate(timeout=60)[1]
    assert listening == ({"127.0.0.1"} if where else set())
    assert process.returncode == 1
    assert "Traceback" not in rest
    assert not (tmp_path / "fit.json").exists()
    assert all(member.status() == "zombie" for member in psutil.wait_procs(family, timeout=5)[1])


def test_help_imports_no_numerical_library():
    code = "import sys, mcqr_dist_cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "mcqr_dist_cli.main" in loaded
    assert not {"numpy", "ot", "dask", "numba", "pandas"} & set(loaded)


@pytest.mark.parametrize(("options", "imports_pot"), [([], False), (["--method", "blocks"], True)])
def test_a_fit_imports_pot_only_to_match_a_block_and_never_scikit_learn(tmp_path, options, imports_pot):
    mcqr_dist.simulate(data := tmp_path / "data.zarr", rows=3000, noise="gaussian")
    code = "import sys, mcqr_dist_cli.main as cli; cli.main(standalone_mode=False); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, "fit", data, *options], capture_output=True, text=True, check=True
    )
    loaded = done.stdout.splitlines()[-1].split()
    assert ("ot" in loaded) == imports_pot
    assert "sklearn" not in loaded


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade"),
        ({"coef": [[1.0]]}, "coef has shape"),
        ({"format_version": None}, "not a saved fit"),
    ],
)
def test_a_damaged_or_newer_fit_is_refused(store, tmp_path, change, message):
    (tmp_path / "fit.json").write_text(json.dumps(mcqr_dist.fit(store).to_dict() | change))
    with pytest.raises(mcqr_dist.InputError, match=message):
        mcqr_dist.load(tmp_path / "fit.json")


def test_the_covariance_matches_the_table(store):
    fit = mcqr_dist.fit(store)
    np.testing.assert_allclose(np.sqrt(np.diag(fit.covariance)), fit.to_frame()["std_error"])
