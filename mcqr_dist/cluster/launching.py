"""What the ways of launching workers have in common, and launching them on this machine or on SSH hosts."""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from mcqr_dist.cluster.plan import Plan
from mcqr_dist.cluster.records import LOGS, ClusterRecord
from mcqr_dist.cluster.settings import CONNECT_SECONDS
from mcqr_dist.cluster.supervisor import send
from mcqr_dist.errors import ClusterError

SUPERVISOR = "mcqr_dist.cluster.supervisor"

_COMMAND_SECONDS = 45
# On the command line, these override any configuration file.
_SSH_OPTIONS = (
    "StrictHostKeyChecking=yes",
    "BatchMode=yes",
    f"ConnectTimeout={CONNECT_SECONDS}",
    "ServerAliveInterval=15",
    "ControlMaster=no",  # a master that we started would outlive `down`
    "ClearAllForwardings=yes",
    "RemoteCommand=none",  # ssh refuses to run a command beside a configured one
)
_STOP_SECONDS = 10


class Census(NamedTuple):
    launched: int  # workers whose host connection or job has not ended
    queued: int = 0  # those of them that wait in a batch queue


class Launcher(Protocol):
    census_seconds: float  # how long to leave between two counts

    def scale(self, workers: int) -> None:
        """Launch what is missing and end what is too much."""

    def census(self) -> Census: ...

    def stop(self) -> None:
        """End everything that was launched, and wait for it."""


class Hosts:
    """Each host has one worker supervisor, which lives as long as its pipe from here."""

    census_seconds = 0.0

    def __init__(self, record: ClusterRecord) -> None:
        self.record = record
        self.hosts: list[str] = record.plan.hosts or ["local"]
        self.supervisors: dict[int, psutil.Popen] = {}
        self.shares = [0] * len(self.hosts)

    def scale(self, workers: int) -> None:
        self.shares = [len(range(number, workers, len(self.hosts))) for number in range(len(self.hosts))]
        for number, share in enumerate(self.shares):
            if share and not self._is_alive(number):
                self.supervisors[number] = self._launch(self.hosts[number])
            if self._is_alive(number):
                send(self.supervisors[number].stdin, b"%d\n" % share)

    def census(self) -> Census:
        return Census(sum(share for number, share in enumerate(self.shares) if self._is_alive(number)))

    def stop(self) -> None:
        for supervisor in self.supervisors.values():
            supervisor.stdin.close()
        for supervisor in psutil.wait_procs(self.supervisors.values(), _STOP_SECONDS)[1]:
            supervisor.kill()

    def _is_alive(self, number: int) -> bool:
        return number in self.supervisors and self.supervisors[number].poll() is None

    def _launch(self, host: str) -> psutil.Popen:
        plan = self.record.plan
        command = [plan.python, "-P", "-m", SUPERVISOR, str(self.record.address)]
        command += ["--memory-limit", plan.memory or "auto"]
        if plan.kind == "ssh":
            command = [*_ssh(plan), "-T", "--", host, "exec " + shlex.join(command)]
        name = re.sub(r"[^\w.@-]", "_", host)
        with (self.record.folder / LOGS / f"workers-{name}.log").open("ab") as log:
            supervisor = psutil.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0)
        # The keys travel inside the connection, so they need no shared folder and show in no process list.
        send(supervisor.stdin, json.dumps(self.record.keys()).encode() + b"\n")
        return supervisor


def host_name(plan: Plan, host: str) -> str:
    """The machine behind an SSH destination, which may be an alias."""
    settings = output_of([*_ssh(plan), "-G", "--", host]).splitlines()
    return next(line.removeprefix("hostname ") for line in settings if line.startswith("hostname "))


def _ssh(plan: Plan) -> list[str]:
    return ["ssh", *(["-F", plan.ssh_config] if plan.ssh_config else []), *(f"-o{option}" for option in _SSH_OPTIONS)]


def output_of(command: Sequence[str], given: str = "", folder: Path | None = None) -> str:
    # A user's default filters for these commands would hide our jobs from them.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command,
            input=given,
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise ClusterError(f"{command[0]} gave no answer in {_COMMAND_SECONDS} s.") from error
    except OSError as error:
        raise ClusterError(f"Cannot run {command[0]}: {error.strerror}.") from error
    if done.returncode:
        raise ClusterError(f"{command[0]} failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout
