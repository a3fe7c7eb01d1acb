"""One named local cluster, used as a person would."""

import json
import signal
import subprocess
import threading
import time
import urllib.request
from contextlib import closing

import pexpect
import psutil
import pytest

import mcqr_dist
from mcqr_dist import InputError, Progress, cluster
from mcqr_dist.cluster.settings import WORKER_ENVIRONMENT, new_keys
from mcqr_dist.execution.remote import ClusterRunner
from tests.real.support import (
    JOBS,
    assert_kills_change_nothing,
    cluster_store,
    clusters_in,
    dask_ports,
    eventually,
    greets,
    in_process,
    listening,
    members,
    succeed,
)
from tests.support import COMMAND, run


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return cluster_store(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with clusters_in(tmp_path_factory.mktemp("state") / "clusters") as folder:
        succeed("cluster", "up", "pair", "--workers", 2, umask=0)
        yield folder


@pytest.fixture(autouse=True)
def both_workers(home):
    eventually(lambda: len(cluster.status("pair")["workers"]) == 2)


def test_it_listens_on_loopback_and_refuses_whoever_lacks_its_certificate(home, tmp_path):
    ports = listening(members("pair"))
    assert {host for host, _ in ports} == {"127.0.0.1"}
    assert dask_ports("pair") < ports
    (tmp_path / "other.pem").write_text(new_keys())
    for port in dask_ports("pair"):
        assert greets(port, home / "pair" / "tls.pem")
        assert not greets(port)
        assert not greets(port, tmp_path / "other.pem")


def test_its_keys_are_private_under_any_umask(home):
    assert [path.stat().st_mode & 0o777 for path in (home, home / "pair", home / "pair/tls.pem")] == [
        0o700,
        0o700,
        0o600,
    ]


def test_workers_have_one_thread_and_large_malloc_thresholds():
    with cluster.connect("pair") as client:
        assert list(client.nthreads().values()) == [1, 1]
    for worker in cluster.status("pair")["workers"]:
        assert WORKER_ENVIRONMENT.items() <= psutil.Process(worker["pid"]).environ().items()


@pytest.mark.parametrize(("job", "seed"), [("auto", 100), ("blocks", 101), ("bootstrap", 102)])
def test_results_are_those_of_this_process_even_if_a_worker_is_killed(store, job, seed):
    assert_kills_change_nothing("pair", store, job, [seed])


def test_its_address_works_with_dasks_own_tls_settings(home, store, monkeypatch):
    address = cluster.status("pair")["scheduler"]["address"]
    with pytest.raises(InputError, match="needs a certificate"):
        mcqr_dist.fit(store, scheduler=address)
    for setting in ("CA_FILE", "CLIENT__CERT"):
        monkeypatch.setenv(f"DASK_DISTRIBUTED__COMM__TLS__{setting}", str(home / "pair" / "tls.pem"))
    fit = json.loads(succeed("fit", store, "--scheduler", address, "--json"))
    assert fit["coef"] == mcqr_dist.fit(store).coef.tolist()


def test_status_shows_a_fit_while_it_runs(store):
    events, screens = [], []

    def look(progress):
        if progress.stage == "intercept":  # the cluster is told of this event only after we return
            eventually(lambda: [job["moment"] for job in cluster.status("pair")["jobs"]] == [events[-1].moment])
            screens.append((events[-1], succeed("cluster", "status", "pair")))
        events.append(progress)

    mcqr_dist.fit(store, cluster="pair", progress=look)
    ((last_pass, screen),) = screens
    assert str(last_pass) in screen
    assert "UᵀπX" in screen
    assert cluster.status("pair")["jobs"] == []


def test_watch_shows_a_bootstraps_time_left_and_the_way_to_the_dashboard():
    dashboard = cluster.status("pair")["dashboard"]
    with cluster.connect("pair") as client, closing(ClusterRunner(client, 5)) as runner:
        screen = pexpect.spawn(COMMAND[0], [*COMMAND[1:], "cluster", "status", "pair", "--watch"], encoding="utf-8")
        screen.expect_exact(dashboard)
        screen.expect_exact("ssh -N -L")
        for done, left in ((3, "0:01:30"), (4, "0:01:15")):
            runner.report("d\x1b.zarr", Progress("bootstrap", done, 9, None, 15.0 * (9 - done)))
            screen.expect(rf"d\\x1b.zarr .* bootstrap: {done} of 9, {left} left")
        screen.sendintr()
        screen.expect(pexpect.EOF)
        assert screen.wait() == 0
    assert "Dask" in urllib.request.build_opener(urllib.request.ProxyHandler({})).open(dashboard).read().decode()


def test_a_killed_drivers_job_disappears(store):
    command = [*COMMAND, "fit", store, "--cluster", "pair", "--method", "blocks", "--tol", "1e-6"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as driver:
        try:
            assert eventually(lambda: cluster.status("pair")["jobs"])[0]["name"] == str(store)
        finally:
            driver.send_signal(signal.SIGKILL)
    eventually(lambda: not cluster.status("pair")["jobs"], 10)


def test_reports_never_wait_for_the_scheduler():
    scheduler = psutil.Process(cluster.status("pair")["scheduler"]["pid"])
    with cluster.connect("pair") as client, closing(ClusterRunner(client, 5)) as runner:
        scheduler.suspend()
        wake = threading.Timer(5, scheduler.resume)
        wake.start()
        start = time.monotonic()
        for done in range(1000):
            runner.report("job", Progress("stage", done))
        seconds = time.monotonic() - start
        wake.cancel()
        scheduler.resume()
        eventually(lambda: [job["done"] for job in cluster.status("pair")["jobs"]] == [999])
    assert seconds < 4


def test_a_worker_with_another_version_is_refused_even_if_it_joins_late(store, tmp_path):
    (tmp_path / "mcqr_dist-0.0.1.dist-info").mkdir()
    (tmp_path / "mcqr_dist-0.0.1.dist-info" / "METADATA").write_text("Name: mcqr-dist\nVersion: 0.0.1\n")

    def join_with_the_old_version(progress):
        if progress.stage == "standardising":
            old = {worker["address"] for worker in cluster.status("pair")["workers"]}
            new = {worker["address"] for worker in cluster.scale("pair", 3)["workers"]} - old
            with cluster.connect("pair") as client:
                client.run(exec, f"import sys; sys.path.insert(0, {str(tmp_path)!r})", {}, workers=list(new))

    with pytest.raises(InputError, match="worker tls://.* has mcqr-dist 0.0.1"):
        mcqr_dist.fit(store, cluster="pair", progress=join_with_the_old_version)
    with pytest.raises(InputError, match="has mcqr-dist 0.0.1"):
        mcqr_dist.fit(store, cluster="pair", progress=pytest.fail)
    succeed("cluster", "scale", "pair", 2)
    assert JOBS["auto"](store, cluster="pair").to_dict() == in_process("auto", store)


def test_list_logs_and_a_second_up():
    assert succeed("cluster", "list").splitlines()[1].split()[::3] == ["pair", "running"]
    logs = succeed("cluster", "logs", "pair", "--lines", 1000)
    assert "Register worker" in logs
    assert "Start worker at" in logs
    assert "PRIVATE KEY" not in logs
    again = run("cluster", "up", "pair")
    assert (again.returncode, "already up" in again.stderr) == (2, True)
