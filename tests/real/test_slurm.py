import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import mcqr_dist
from mcqr_dist import ClusterError, cluster
from tests.real.support import (
    JOBS,
    assert_commands_match_in_process,
    assert_only_tls_leaves_loopback,
    eventually,
    in_process,
    is_gone,
    members,
    succeed,
)
from tests.support import run

pytestmark = pytest.mark.usefixtures("slurm", "home")

EXAMPLES = Path(__file__).parents[2] / "deploy" / "slurm"


def squeue(*options, show="%i"):
    return subprocess.check_output(["squeue", "--noheader", f"--format={show}", *options], text=True).splitlines()


def sbatch(*arguments, **keywords):
    return subprocess.check_output(["sbatch", "--parsable", *arguments], text=True, timeout=300, **keywords).strip()


def test_jobs_give_the_in_process_numbers_and_down_cancels_only_them(home, store):
    other = sbatch("--partition=closed", "--wrap=true")
    options = ["--queue", "work", "--account", "lab", "--walltime", "00:20:00", "--memory", "3GiB"]
    succeed("cluster", "up", "batch", "--kind", "slurm", "--workers", 2, *options)
    assert squeue("--states=RUNNING", show="%P %a %l %m %C") == ["work lab 20:00 3G 1"] * 2
    assert_only_tls_leaves_loopback("batch", home)
    assert_commands_match_in_process(store, "--cluster", "batch")
    assert "slurm-" in succeed("cluster", "logs", "batch")
    assert len(cluster.scale("batch", 1)["workers"]) == 1
    started = members("batch")
    succeed("cluster", "down", "batch")
    assert squeue() == [other]
    assert all(map(is_gone, started))
    subprocess.run(["scancel", other], check=True)


def test_a_job_that_reaches_its_walltime_costs_only_time(store):
    assert len(cluster.up("batch", kind="slurm", cores=2, walltime="00:01:00")["workers"]) == 2
    (first,) = squeue()

    def outlast_the_job(progress):
        if progress.stage == "standardising":
            eventually(lambda: first not in squeue(), 180)

    assert JOBS["auto"](store, cluster="batch", progress=outlast_the_job).to_dict() == in_process("auto", store)
    assert squeue(f"--jobs={first}", "--states=all", show="%T") == ["TIMEOUT"]


def test_a_running_fit_waits_past_its_limit_for_a_queued_replacement(store):
    cluster.up("batch", kind="slurm")
    (first,) = squeue()
    reopening = []

    def close_the_queue(progress):
        if progress.stage == "standardising" and not reopening:
            subprocess.run(["scontrol", "update", "partition=work", "state=down"], check=True)
            subprocess.run(["scancel", first], check=True)
            eventually(lambda: not cluster.status("batch")["workers"])
            reopening.append(subprocess.Popen("sleep 35; scontrol update partition=work state=up", shell=True))

    with pytest.warns(mcqr_dist.MCQRWarning, match="Still waiting"):
        fit = JOBS["auto"](store, cluster="batch", wait=20, progress=close_the_queue)
    assert reopening[0].wait() == 0
    assert fit.to_dict() == in_process("auto", store)


def test_queued_jobs_are_reported_and_cancelled_even_after_the_scheduler_dies(store):
    now = cluster.up("batch", kind="slurm", queue="closed", workers=2, wait=1)
    assert (now["queued"], now["workers"]) == (2, [])
    with pytest.raises(ClusterError, match="2 wait in the batch queue.*--wait"):
        mcqr_dist.fit(store, cluster="batch", wait=1)
    os.kill(now["scheduler"]["pid"], signal.SIGKILL)
    assert len(squeue()) == 2
    cluster.down("batch")
    assert squeue() == []


def test_jobs_are_found_whatever_the_site_and_the_user_have_configured(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("DASK_JOBQUEUE__SLURM__JOB_EXTRA_DIRECTIVES", "['--job-name=site']")
        patch.setenv("SQUEUE_PARTITION", "work")
        assert cluster.up("batch", kind="slurm", queue="closed", wait=1)["queued"] == 1
        cluster.down("batch")
    assert squeue("--all") == []


def test_running_jobs_end_when_the_scheduler_dies():
    os.kill(cluster.up("batch", kind="slurm")["scheduler"]["pid"], signal.SIGKILL)
    assert eventually(lambda: not squeue(), 90)


@pytest.mark.parametrize(
    ("option", "message"), [(["--queue", "absent"], "invalid partition"), (["--python", "/absent"], "No such file")]
)
def test_a_job_that_is_refused_or_fails_is_explained(home, option, message):
    done = run("cluster", "up", "batch", "--kind", "slurm", *option)
    assert done.returncode == 1
    assert message in done.stderr
    assert list(home.iterdir()) == []


@pytest.fixture
def submitting(tmp_path):
    return {"cwd": tmp_path, "env": os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}}


def test_the_fit_example(store, tmp_path, submitting):
    sbatch("--wait", EXAMPLES / "fit.sbatch", store, "fit.json", "2", **submitting)
    assert json.loads((tmp_path / "fit.json").read_text()) == json.loads(succeed("fit", store, "--json"))
    assert squeue("--states=PENDING,RUNNING") == []


def test_the_bootstrap_array_example(store, tmp_path, submitting):
    succeed("fit", store, "--out", tmp_path / "fit.json")
    sbatch("--wait", "--array=0-1", EXAMPLES / "bootstrap.sbatch", store, "fit.json", "3", **submitting)
    succeed("merge", *sorted(tmp_path.glob("boot-*.json")), "--out", tmp_path / "merged.json")
    merged = mcqr_dist.load(tmp_path / "merged.json")
    whole = mcqr_dist.bootstrap(store, replicates=6, kind="refit")
    assert merged.replicates == 6
    assert merged.std_error.tolist() == whole.std_error.tolist()
