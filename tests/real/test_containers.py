"""The containers' commands, with the image's environment, on two hosts. No container engine takes part."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.real.conftest import accepts, daemon
from tests.real.containers import DEPLOY, containers, image_environment
from tests.real.support import eventually, greets, listening, succeed


def network_of(process):
    return Path(f"/proc/{process.pid}/ns/net").readlink()


@pytest.mark.parametrize("system", ["compose", "kubernetes"])
def test_the_commands_fit_over_tls(system, store, tmp_path):
    subprocess.run([DEPLOY / "make-keys", tmp_path / "tls"], check=True)
    shutil.copytree(store, tmp_path / "data" / "data.zarr")
    mounts = {"/tls": tmp_path / "tls", "/data": tmp_path / "data", "/tmp": tmp_path / "tmp"}

    def mounted(word):
        return next((f"{ours}{word[len(path) :]}" for path, ours in mounts.items() if word.startswith(path)), word)

    environment = [f"{name}={mounted(value)}" for name, value in image_environment().items()]
    environment.append(f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}")
    command = {name: ["env", *environment, *map(mounted, item["command"])] for name, item in containers(system).items()}
    others = set(psutil.Process().children(recursive=True))
    with ExitStack() as running:
        running.enter_context(daemon(*command["scheduler"]))
        eventually(lambda: accepts("scheduler", 8786))
        running.enter_context(daemon("ip", "netns", "exec", "node2", *command["worker"]))
        subprocess.run(["ip", "netns", "exec", "node3", *command["fit"]], check=True, timeout=300)
        reachable = {
            ("head" if network_of(process) == network_of(psutil.Process()) else "node2", port)
            for process in set(psutil.Process().children(recursive=True)) - others
            for host, port in listening([process])
            if host != "127.0.0.1"
        }
        assert {host for host, _ in reachable} == {"head", "node2"}
        for port in reachable:
            assert greets(port, tmp_path / "tls" / "tls.pem")
            assert not greets(port)
    expected = json.loads(succeed("fit", tmp_path / "data" / "data.zarr", "--json"))
    assert json.loads((tmp_path / "data" / "fit.json").read_text()) == expected
