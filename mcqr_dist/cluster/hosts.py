"""Workers on this machine or on SSH hosts. Each host has one agent, which lives as long as its pipe from here."""

import json
import re
import shlex
import subprocess

import psutil

from mcqr_dist.cluster.crew import send
from mcqr_dist.cluster.launching import AGENT, Census, output_of
from mcqr_dist.cluster.plan import Plan
from mcqr_dist.cluster.records import LOGS, Record
from mcqr_dist.cluster.settings import CONNECT_SECONDS

# On the command line, these override any configuration file.
_SSH_OPTIONS = (
    "StrictHostKeyChecking=yes",
    "BatchMode=yes",
    f"ConnectTimeout={CONNECT_SECONDS}",
    "ServerAliveInterval=15",
    "ControlMaster=no",  # a master that we started would outlive `down`
    "ClearAllForwardings=yes",
)
_STOP_SECONDS = 10


class Hosts:
    census_seconds = 0.0

    def __init__(self, record: Record) -> None:
        self.record = record
        self.hosts: list[str] = record.plan.hosts or ["local"]
        self.agents: dict[int, psutil.Popen] = {}
        self.shares = [0] * len(self.hosts)

    def scale(self, workers: int) -> None:
        self.shares = [len(range(number, workers, len(self.hosts))) for number in range(len(self.hosts))]
        for number, share in enumerate(self.shares):
            if share and not self._is_alive(number):
                self.agents[number] = self._launch(self.hosts[number])
            if self._is_alive(number):
                send(self.agents[number], b"%d\n" % share)

    def census(self) -> Census:
        return Census(sum(share for number, share in enumerate(self.shares) if self._is_alive(number)))

    def stop(self) -> None:
        for agent in self.agents.values():
            agent.stdin.close()
        for agent in psutil.wait_procs(self.agents.values(), _STOP_SECONDS)[1]:
            agent.kill()

    def _is_alive(self, number: int) -> bool:
        return number in self.agents and self.agents[number].poll() is None

    def _launch(self, host: str) -> psutil.Popen:
        plan = self.record.plan
        command = [plan.python, "-P", "-m", AGENT, str(self.record.address), "--memory-limit", plan.memory or "auto"]
        if plan.kind == "ssh":
            command = [*_ssh(plan), "-T", "--", host, "exec " + shlex.join(command)]
        name = re.sub(r"[^\w.@-]", "_", host)
        with (self.record.folder / LOGS / f"workers-{name}.log").open("ab") as log:
            agent = psutil.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0)
        # The keys travel inside the connection, so they need no shared folder and show in no process list.
        send(agent, json.dumps(self.record.keys()).encode() + b"\n")
        return agent


def host_name(plan: Plan, host: str) -> str:
    """The machine behind an SSH destination, which may be an alias."""
    settings = output_of([*_ssh(plan), "-G", "--", host]).splitlines()
    return next(line.removeprefix("hostname ") for line in settings if line.startswith("hostname "))


def _ssh(plan: Plan) -> list[str]:
    return ["ssh", *(["-F", plan.ssh_config] if plan.ssh_config else []), *(f"-o{option}" for option in _SSH_OPTIONS)]
