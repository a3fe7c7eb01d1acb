"""What to launch: the options of `cluster up`, declared once and checked before they reach a shell or a job script."""

import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mcqr_dist.errors import InputError
from mcqr_dist.options import MAX_WORKERS, documented, require_choice, require_count, require_known

KINDS = ("local", "ssh", "slurm", "pbs")
BATCH_KINDS = ("slurm", "pbs")
MAX_REMOTE_WORKERS = 10_000

_APPLIES_TO = {
    **dict.fromkeys(("hosts", "ssh_config"), ("ssh",)),
    **dict.fromkeys(("queue", "account", "walltime", "cores"), BATCH_KINDS),
    **dict.fromkeys(("python", "listen"), ("ssh", *BATCH_KINDS)),
}
# Batch directives have no quoting to rely on, so a value that could be read as anything but one word is refused.
_WORD = r"\w[\w.,:@/+-]*"
_FORMS = {
    "queue": (_WORD, "a name such as normal"),
    "account": (_WORD, "a name such as stats-lab"),
    "walltime": (r"(\d+-)?\d+(:\d\d){0,2}", "a time such as 02:00:00"),
    "memory": (r"(?i)\d+(\.\d+)? ?[MGT](i?B)?", "a size such as 4GB"),
    "listen": (r"\w[\w.-]*", "a host name or IPv4 address of this machine"),
}
_HOST = r"\w[\w.:@/-]*"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Every worker is one process with one thread."""

    kind: str = documented("local", "Where the workers run.", choices=KINDS)
    workers: Any = documented(
        None, "Worker processes.  [default: one for each core, SSH host or core of one job]", metavar="N", type=int
    )
    hosts: Any = documented(None, "SSH destinations, among which the workers are shared out.", metavar="HOST[,HOST]")
    ssh_config: Any = documented(None, "Use this in place of ~/.ssh/config.", metavar="FILE")
    queue: str | None = documented(None, "Queue or partition of the jobs.", metavar="NAME")
    account: str | None = documented(None, "Account that the jobs are charged to.", metavar="NAME")
    walltime: str | None = documented(None, "Time limit of a job.  [default: 00:30:00]", metavar="HH:MM:SS")
    cores: Any = documented(None, "Cores, and so workers, in a job.  [default: 1]", metavar="N", type=int)
    memory: str | None = documented(
        None, "Memory of a job [default: 2GiB a core], or else of a worker [default: a core's share].", metavar="SIZE"
    )
    python: Any = documented(None, "The workers' Python.  [default: the path of this one]", metavar="PATH")
    listen: str | None = documented(None, "Address of this machine that the workers can reach.", metavar="ADDRESS")

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Plan":
        """Check keyword arguments and fill in the defaults."""
        require_known(cls, given, "A cluster's")
        plan = cls(**given)
        plan._check_words()
        hosts, cores = plan._host_list(), 1 if plan.cores is None else plan.cores
        require_count("cores", cores, 1, MAX_WORKERS)
        usual = {"local": _usable_cores(), "ssh": len(hosts)}.get(plan.kind, cores)
        workers = usual if plan.workers is None else plan.workers
        plan.require_workers(workers)
        config = plan.ssh_config and Path(plan.ssh_config).expanduser().absolute()
        if config and not config.is_file():
            raise InputError(f"ssh_config {plan.ssh_config} is not a file.")
        return replace(
            plan,
            workers=int(workers),
            hosts=hosts,
            cores=int(cores),
            ssh_config=config and str(config),
            python=os.fspath(plan.python or sys.executable),
        )

    def require_workers(self, count: Any) -> None:
        require_count("workers", count, 0, MAX_WORKERS if self.kind == "local" else MAX_REMOTE_WORKERS)

    def _check_words(self) -> None:
        require_choice("kind", self.kind, KINDS)
        for name, kinds in _APPLIES_TO.items():
            if getattr(self, name) is not None and self.kind not in kinds:
                raise InputError(f"{name} goes with kind {' or '.join(kinds)}, and this cluster is {self.kind}.")
        for name, (form, example) in _FORMS.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, str) and re.fullmatch(form, value, re.ASCII)):
                raise InputError(f"{name} must be {example}, not {value!r}.")
        if self.memory is not None and not re.search("[1-9]", self.memory):
            raise InputError(f"memory must be more than nothing, not {self.memory!r}.")

    def _host_list(self) -> list[str]:
        if self.kind == "ssh" and not self.hosts:
            raise InputError("An ssh cluster needs hosts, such as --hosts node1,node2.")
        hosts = [host.strip() for host in self.hosts.split(",")] if isinstance(self.hosts, str) else self.hosts or []
        for host in hosts:
            if not (isinstance(host, str) and re.fullmatch(_HOST, host, re.ASCII)):
                raise InputError(f"hosts must be SSH destinations such as node1 or me@node1, not {host!r}.")
        return list(hosts)


def _usable_cores() -> int:
    from dask.system import CPU_COUNT

    return min(int(CPU_COUNT), MAX_WORKERS)
