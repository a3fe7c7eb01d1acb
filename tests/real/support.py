"""What the tests of every kind of cluster share. The default suite uses it too."""

import json
import os
import signal
import socket
import ssl
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

import mcqr_dist
from mcqr_dist import cluster
from mcqr_dist.cluster.records import HOME_VARIABLE, names
from mcqr_dist.execution.remote import ClusterRunner
from tests.support import draw, run, write_store

JOBS = {
    "auto": lambda store, **where: mcqr_dist.fit(store, **where),
    "blocks": lambda store, **where: mcqr_dist.fit(store, method="blocks", block_size=256, tol=0.5, **where),
    "bootstrap": lambda store, **where: mcqr_dist.bootstrap(store, replicates=4, kind="refit", **where),
}


def cluster_store(folder):
    """Just large enough that its passes run as tasks, and not on the driver."""
    x, y, _ = draw(24_000, p=10)
    return write_store(folder / "data.zarr", x, y)


@cache
def in_process(job, store):
    return JOBS[job](store).to_dict()


@contextmanager
def clusters_in(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(HOME_VARIABLE, str(folder))
        try:
            yield folder
        finally:
            for name in names():
                cluster.down(name)


def succeed(*arguments, **keywords):
    done = run(*arguments, **keywords)
    assert done.returncode == 0, done.stderr
    return done.stdout


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def members(name):
    """The scheduler, the workers, and the processes between them."""
    now = cluster.status(name)
    daemon, workers = psutil.Process(now["scheduler"]["pid"]), [psutil.Process(w["pid"]) for w in now["workers"]]
    return {daemon, *daemon.children(recursive=True), *workers, *(worker.parent() for worker in workers)}


def listening(processes):
    """Read from /proc, because psutil does not see into another network namespace."""
    found = set()
    for process in processes:
        folder, owned = Path(f"/proc/{process.pid}"), set()
        for link in (folder / "fd").iterdir():
            with suppress(FileNotFoundError):
                owned.add(str(link.readlink()))
        for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
            for cells in map(str.split, (folder / "net" / table).read_text().splitlines()[1:]):
                if cells[3] == "0A" and f"socket:[{cells[9]}]" in owned:
                    host, port = cells[1].split(":")
                    packed = np.frombuffer(bytes.fromhex(host), ">u4").astype("=u4").tobytes()
                    found.add((socket.inet_ntop(family, packed), int(port, 16)))
    return found


def dask_ports(name):
    now = cluster.status(name)
    addresses = [now["scheduler"]["address"], *(worker["address"] for worker in now["workers"])]
    return {(urlsplit(address).hostname, urlsplit(address).port) for address in addresses}


def greets(port, keys=None):
    """Whether a Dask server starts its handshake with a TLS client that holds the PEM file `keys`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if keys is not None:
        context.load_cert_chain(keys)
    with socket.create_connection(port, timeout=20) as plain:
        try:
            with context.wrap_socket(plain) as secured:
                return bool(secured.recv(1))
        except ssl.SSLError, ConnectionError:
            return False


def assert_only_tls_leaves_loopback(name, home):
    ports = dask_ports(name)
    assert {port for port in listening(members(name)) if port[0] != "127.0.0.1"} == ports
    for port in ports:
        assert greets(port, home / name / "tls.pem")
        assert not greets(port)


def assert_commands_match_in_process(store, *where):
    for command in (["fit"], ["bootstrap", "--replicates", 4, "--kind", "refit"]):
        assert json.loads(succeed(*command, store, "--json", *where)) == _printed(*command, store)


@cache
def _printed(*arguments):
    return json.loads(succeed(*arguments, "--json"))


def assert_kills_change_nothing(name, store, job, seeds):
    """A seed picks a round of tasks, a delay after it is sent, and the worker that then gets SIGKILL."""
    submit, rounds, moment = ClusterRunner._submit, [], None

    def submit_and_kill(runner, *arguments):
        futures = submit(runner, *arguments)
        if moment is not None and len(rounds) == moment[0]:
            time.sleep(moment[1])
            os.kill(victim.pid, signal.SIGKILL)
        rounds.append(None)
        return futures

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ClusterRunner, "_submit", submit_and_kill)
        assert JOBS[job](store, cluster=name).to_dict() == in_process(job, store)
        count = len(rounds)
        for random in map(np.random.default_rng, seeds):
            eventually(lambda: len(cluster.status(name)["workers"]) == 2)
            victim = psutil.Process(cluster.status(name)["workers"][random.integers(2)]["pid"])
            moment = random.integers(count), random.uniform(0, 0.05)
            rounds.clear()
            assert JOBS[job](store, cluster=name).to_dict() == in_process(job, store), moment
            assert is_gone(victim), moment
