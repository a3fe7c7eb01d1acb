"""Two SSH hosts and a one-node SLURM, on the private network that `run` makes."""

import os
import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.real.support import cluster_store, clusters_in, eventually

if not os.environ.get("MCQR_TEST_NETWORK"):
    pytest.exit("These tests need their own network. Run them with `make test-clusters`.", 2)

SLURM = """\
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket=/run/munge/socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/node.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=head CPUs=4 RealMemory=20000
PartitionName=work Nodes=head Default=YES
PartitionName=closed Nodes=head State=DOWN
"""


@contextmanager
def daemon(*command):
    with subprocess.Popen(command) as process:
        try:
            yield
        finally:
            process.terminate()


def accepts(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return cluster_store(tmp_path_factory.mktemp("store"))


@pytest.fixture
def home(tmp_path):
    with clusters_in(tmp_path / "it's $(my) clusters") as folder:
        yield folder


@pytest.fixture(scope="session")
def ssh_config(tmp_path_factory):
    """Hosts node2 and node3, each in a network namespace. node3 cannot see /run/hidden."""
    folder = tmp_path_factory.mktemp("ssh")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known").write_text(f"node2,node3 {(folder / 'host.pub').read_text()}")
    (folder / "sshd").write_text(
        f"HostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPidFile none\n"
        "PasswordAuthentication no\nKbdInteractiveAuthentication no\nUsePAM yes\nAcceptEnv OPENBLAS_*\n"
    )
    (folder / "config").write_text(
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nUserKnownHostsFile {folder}/known\nUpdateHostKeys no\n"
        "RemoteCommand tmux attach\nRequestTTY yes\n"  # as people set them for logging in
        "SendEnv OPENBLAS_*\n"  # another BLAS kernel would round differently
    )
    Path("/run/hidden").mkdir()
    with ExitStack() as daemons:
        for host, setup in (("node2", "true"), ("node3", "mount -t tmpfs tmpfs /run/hidden")):
            sshd = f"{setup} && exec /usr/sbin/sshd -D -f {folder}/sshd -E {folder}/{host}.log"
            daemons.enter_context(daemon("ip", "netns", "exec", host, "sh", "-c", sshd))
            eventually(lambda host=host: accepts(host, 22))
        yield folder / "config"


@pytest.fixture(scope="session")
def slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SLURM.format(folder=folder))
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes(secrets.token_bytes(128))
    files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
    with ExitStack() as daemons:
        daemons.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(folder / "slurm.conf"))
        daemons.enter_context(daemon("/usr/sbin/munged", "--foreground", "--socket=/run/munge/socket", *files))
        eventually(lambda: Path("/run/munge/socket").exists())
        daemons.enter_context(daemon("/usr/sbin/slurmctld", "-D"))
        eventually(lambda: accepts("head", 6817))
        daemons.enter_context(daemon("/usr/sbin/slurmd", "-D"))
        eventually(lambda: "idle" in subprocess.check_output(["sinfo", "--noheader"], text=True))
        yield
