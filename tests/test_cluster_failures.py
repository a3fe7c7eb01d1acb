"""Clusters that are empty, dead, frozen or misdescribed."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

import mcqr_dist
from mcqr_dist import ClusterError, InputError, cluster
from mcqr_dist.cluster import connecting, control, records
from mcqr_dist.cluster.plan import Plan
from mcqr_dist.execution import remote
from tests.real.support import cluster_store, clusters_in, eventually, is_gone, members, succeed
from tests.support import COMMAND, run


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return cluster_store(tmp_path_factory.mktemp("store"))


@pytest.fixture(autouse=True)
def home(tmp_path):
    with clusters_in(tmp_path / "clusters") as folder:
        yield folder


def test_no_workers_is_an_error_and_removing_the_folder_stops_the_cluster(home, store):
    cluster.up("empty", workers=0)
    with pytest.raises(ClusterError, match="no workers for 1 s.*--wait"):
        mcqr_dist.fit(store, cluster="empty", wait=1)
    cluster.scale("empty", 1)
    started = members("empty")
    shutil.rmtree(home / "empty")
    eventually(lambda: all(map(is_gone, started)), 20)


def test_a_killed_scheduler_is_an_error_and_the_same_command_then_resumes(store, tmp_path):
    out = tmp_path / "fit.json"
    command = [
        "fit",
        store,
        "--method",
        "blocks",
        "--block-size",
        "256",
        "--tol",
        "0.1",
        "--cluster",
        "a",
        "--out",
        out,
    ]
    scheduler, started = cluster.up("a", workers=2)["scheduler"]["pid"], members("a")
    with subprocess.Popen([*COMMAND, *command], stderr=subprocess.PIPE, text=True) as driver:
        eventually(lambda: any(tmp_path.glob("fit.json.checkpoint/pass-*")))
        os.kill(scheduler, signal.SIGKILL)
        message = driver.communicate(timeout=60)[1]
    assert driver.returncode == 1
    assert message.splitlines()[-1].startswith("Error: Lost the scheduler")
    assert "Traceback" not in message
    assert not out.exists()
    eventually(lambda: all(map(is_gone, started)), 10)

    cluster.up("a", workers=2)
    assert "resuming" in run(*command, check=True).stderr
    assert mcqr_dist.load(out).to_dict() == mcqr_dist.fit(store, method="blocks", block_size=256, tol=0.1).to_dict()
    started = members("a")
    cluster.down("a")
    assert all(map(is_gone, started))


def test_a_frozen_scheduler_is_an_error_and_down_still_ends_everything(store, monkeypatch):
    scheduler = psutil.Process(cluster.up("cold", workers=1)["scheduler"]["pid"])
    started = members("cold")

    def freeze(progress):
        scheduler.suspend()
        for module, name in ((remote, "_ANSWER_SECONDS"), (connecting, "CONNECT_SECONDS"), (control, "_STOP_SECONDS")):
            monkeypatch.setattr(module, name, 1)

    with pytest.raises(ClusterError, match="Lost the scheduler.*does not answer"):
        mcqr_dist.fit(store, cluster="cold", progress=freeze)
    assert cluster.overview()[0]["state"] == "unreachable"
    cluster.down("cold")
    eventually(lambda: all(map(is_gone, started)), 10)


def test_a_stale_record_is_named_and_its_pid_is_left_alone(home, store):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        (home / "old" / "logs").mkdir(parents=True)
        record = records.Record("old", Plan.of({}), "mcqr-0", os.uname().nodename, bystander.pid, "tls://127.0.0.1:1")
        record.save(home / "old")
        done = run("cluster", "status", "old")
        assert (done.returncode, "no longer running" in done.stderr) == (1, True)
        assert json.loads(succeed("cluster", "list", "--json"))[0]["state"] == "dead"
        replace(record, host="login2").save(home / "old")
        with pytest.raises(ClusterError, match="local to login2"):
            mcqr_dist.fit(store, cluster="old")
        cluster.down("old")
        assert bystander.poll() is None
        bystander.kill()
    assert list(home.iterdir()) == []


def test_a_damaged_or_absent_record_is_bad_input(home, store):
    (home / "torn").mkdir(parents=True)
    (home / "torn" / "cluster.json").write_text('{"format_version": 1}')
    assert cluster.overview()[0]["state"] == "damaged"
    with pytest.raises(InputError, match="cannot be used.*Remove"):
        cluster.status("torn")
    with pytest.raises(InputError, match="no cluster named tron. There are: torn"):
        mcqr_dist.fit(store, cluster="tron")
    shutil.rmtree(home / "torn")


def test_local_workers_need_no_main_guard_and_die_with_their_driver(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os\n"
        "from mcqr_dist.cluster.temporary import local_workers\n"
        "before = dict(os.environ)\n"
        "with local_workers(1) as client:\n"
        "    print(client.submit(os.getenv, 'MALLOC_MMAP_THRESHOLD_').result(), before == os.environ, flush=True)\n"
        "    input()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], text=True, **pipes) as driver:
        assert driver.stdout.readline().split() == [str(32 * 2**20), "True"]
        (worker,) = psutil.Process(driver.pid).children()
        (scratch,) = tmp_path.glob("mcqr-worker-*")
        for spilled in range(2000):  # removing these takes longer than noticing that the scheduler is gone
            (scratch / str(spilled)).touch()
        driver.kill()
    eventually(lambda: is_gone(worker), 10)
    assert not scratch.exists()
