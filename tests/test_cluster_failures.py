"""Clusters that are empty, dead, frozen or misdescribed."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import dask
import psutil
import pytest
from distributed import Client, LocalCluster

import mcqr_dist
from mcqr_dist import ClusterError, InputError, cluster
from mcqr_dist.cluster import connecting, control, records
from mcqr_dist.cluster.plan import Plan
from mcqr_dist.execution import remote
from mcqr_dist.execution.partitions import Partitions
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
        record = records.ClusterRecord(
            "old", Plan.of({}), "mcqr-0", os.uname().nodename, bystander.pid, "tls://127.0.0.1:1"
        )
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


FIRST_RECORD = {
    "format_version": 1,
    "name": "old",
    "plan": {"kind": "local", "workers": 1, "hosts": [], "cores": 1, "python": "/usr/bin/python3"}
    | dict.fromkeys(["ssh_config", "queue", "account", "walltime", "memory", "listen"]),
    "token": "mcqr-0123456789",
    "host": os.uname().nodename,
    "pid": 1,
    "address": "tls://127.0.0.1:1",
}


def test_down_finds_the_scheduler_of_a_record_of_format_1(home):
    with subprocess.Popen([sys.executable, "-c", "input()", FIRST_RECORD["token"]], stdin=subprocess.PIPE) as scheduler:
        (home / "old").mkdir(parents=True)
        (home / "old" / "cluster.json").write_text(json.dumps(FIRST_RECORD | {"pid": scheduler.pid}))
        eventually(lambda: records.load("old").process())
        cluster.down("old")
        assert scheduler.wait(10) == -signal.SIGTERM


def test_a_wrong_value_in_any_field_of_a_record_is_bad_input(home):
    plan = FIRST_RECORD["plan"]
    changes = [{"pid": 2**40}, {"pid": -1}, {"token": "python"}, {"address": "x"}, {"plan": plan | {"cores": 0}}]
    for wrong in ({}, [1], 1.5, True):
        changes += [{name: wrong} for name in FIRST_RECORD] + [{"plan": plan | {name: wrong}} for name in plan]
    (home / "old").mkdir(parents=True)
    for change in changes:
        (home / "old" / "cluster.json").write_text(json.dumps(FIRST_RECORD | change))
        with pytest.raises(InputError, match="cannot be used.*Remove"):
            cluster.down("old")
    shutil.rmtree(home / "old")


@pytest.mark.parametrize("wait_for", [Partitions.kept, Partitions.collect])
def test_a_tasks_own_error_is_not_blamed_on_the_scheduler(client, wait_for, tmp_path):
    def lose():
        raise FileNotFoundError("bucket/key")

    runner = remote.ClusterRunner(client, 5)
    with pytest.raises(ClusterError, match="task failed.*FileNotFoundError: bucket/key"):
        wait_for(Partitions.of(runner, [(lose, ())]))
    with pytest.raises(FileNotFoundError, match="absent"):
        wait_for(Partitions.of(runner, [((tmp_path / "absent").read_text, ())]))


@pytest.mark.parametrize("wait_for", [Partitions.kept, Partitions.collect])
def test_a_scheduler_lost_while_tasks_are_awaited_is_named(wait_for):
    settings = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "1s"}),  # closing the cluster looks for its scheduler
        LocalCluster(n_workers=0, **settings) as empty,
        Client(empty.scheduler_address, timeout=1, set_as_default=False) as client,
    ):
        empty.loop.add_callback(empty.loop.call_later, 0.5, empty.scheduler.close)
        with pytest.raises(ClusterError, match="Lost the scheduler"):
            wait_for(Partitions.of(remote.ClusterRunner(client, 5), [(partial(time.sleep, 1), ())]))


@pytest.mark.parametrize("package", ["dask", "distributed"])
def test_a_worker_with_another_dask_is_refused(client, store, package, tmp_path):
    (tmp_path / f"{package}-2025.1.0.dist-info").mkdir()
    (tmp_path / f"{package}-2025.1.0.dist-info" / "METADATA").write_text(f"Name: {package}\nVersion: 2025.1.0\n")
    client.run(exec, f"import sys; sys.path.insert(0, {str(tmp_path)!r})", {})
    try:
        with pytest.raises(InputError, match=f"worker .* has {package} 2025.1.0"):
            mcqr_dist.fit(store, client=client)
    finally:
        client.run(exec, f"import sys; sys.path.remove({str(tmp_path)!r})", {})


def test_local_workers_need_no_main_guard_and_die_with_their_driver(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os\n"
        "from mcqr_dist.cluster.connecting import local_workers\n"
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
