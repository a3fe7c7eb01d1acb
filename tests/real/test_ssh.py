import json
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

import mcqr_dist
from mcqr_dist import InputError, cluster
from tests.real.support import (
    JOBS,
    assert_commands_match_in_process,
    assert_only_tls_leaves_loopback,
    dask_ports,
    eventually,
    in_process,
    is_gone,
    members,
    succeed,
)
from tests.support import run


@pytest.fixture
def up(home, ssh_config):
    return lambda **options: cluster.up("pair", kind="ssh", hosts="node2,node3", ssh_config=ssh_config, **options)


def test_two_hosts_give_the_in_process_numbers_and_down_ends_everything(home, ssh_config, store):
    succeed("cluster", "up", "pair", "--kind", "ssh", "--hosts", "node2,node3", "--ssh-config", ssh_config)
    assert {host for host, _ in dask_ports("pair")} == {"10.77.0.1", "10.77.0.2", "10.77.0.3"}
    assert_only_tls_leaves_loopback("pair", home)
    assert_commands_match_in_process(store, "--cluster", "pair")
    assert len(json.loads(succeed("cluster", "scale", "pair", 3, "--json"))["workers"]) == 3
    started = members("pair")
    succeed("cluster", "down", "pair")
    assert [member.cmdline() for member in started if not is_gone(member)] == []


def test_an_unknown_host_key_is_refused_whatever_the_configuration_says(home, ssh_config, tmp_path):
    lax = tmp_path / "config"
    lax.write_text("StrictHostKeyChecking no\n" + ssh_config.read_text())
    done = run("cluster", "up", "pair", "--kind", "ssh", "--hosts", "node2,10.77.0.3", "--ssh-config", lax)
    assert done.returncode == 1
    assert "Host key verification failed" in done.stderr
    assert list(home.iterdir()) == []
    eventually(lambda: not [p for p in psutil.process_iter(["cmdline"]) if "mcqr_dist.cluster" in str(p.info)], 5)


def test_the_path_of_python_stays_text(up, tmp_path):
    odd = tmp_path / "a b;$(exit 1)'"
    odd.symlink_to(sys.prefix)
    assert len(up(python=odd / Path(sys.executable).relative_to(sys.prefix))["workers"]) == 2
    assert any(str(odd) in member.cmdline()[0] for member in members("pair"))


def test_a_host_without_the_package_is_named(up):
    with pytest.raises(mcqr_dist.ClusterError, match=r"workers-node\d.log: .*No such file"):
        up(python="/absent/python")


def test_a_host_that_cannot_see_the_store_or_sees_another_is_named(up, store):
    up()
    hidden = shutil.copytree(store, "/run/hidden/data.zarr")
    with pytest.raises(InputError, match="worker tls://10.77.0.3:.* cannot see"):
        mcqr_dist.fit(hidden, cluster="pair")
    pid = next(worker["pid"] for worker in cluster.status("pair")["workers"] if "10.77.0.3" in worker["address"])
    mcqr_dist.simulate(store.parent / "other.zarr", rows=24_000, covariates=10)
    shutil.copytree(store.parent / "other.zarr", f"/proc/{pid}/root{hidden}")
    with pytest.raises(InputError, match="worker tls://10.77.0.3:.* sees other data"):
        mcqr_dist.fit(hidden, cluster="pair")


def test_lost_connections_are_made_again_for_a_running_fit(up, store):
    connections = psutil.Process(up()["scheduler"]["pid"]).children()

    def cut(progress):
        while progress.stage == "standardising" and connections:
            connections.pop().kill()

    assert JOBS["auto"](store, cluster="pair", progress=cut).to_dict() == in_process("auto", store)
    assert not connections


def test_workers_do_not_outlive_a_killed_scheduler(up):
    pid = up()["scheduler"]["pid"]
    started = members("pair")
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: all(map(is_gone, started)), 10)
