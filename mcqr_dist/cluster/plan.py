"""What to launch: the options of `cluster up`, declared once and checked before they reach a shell or a job script."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypedDict

from mcqr_dist.errors import InputError
from mcqr_dist.files import PathLike
from mcqr_dist.options import MAX_WORKERS, Option, completed, require_count, require_known

ClusterKind = Literal["local", "ssh", "slurm", "pbs"]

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
    # With fewer fields, 120 is minutes to SLURM and seconds to PBS, and 02:00 is two minutes to both.
    "walltime": (r"(\d{1,4}-)?\d{1,6}:\d\d:\d\d", "hours, minutes and seconds, such as 02:00:00"),
    "memory": (r"(?i)\d+(\.\d+)? ?[MGT](i?B)?", "a size such as 4GB"),
    "listen": (r"\w[\w.-]*", "a host name or IPv4 address of this machine"),
}
_HOST = r"\w[\w.:@/-]*"


class ClusterOptions(TypedDict, total=False):
    """The keywords of `up` and `job_script`. Every worker is one process with one thread."""

    kind: Annotated[ClusterKind, Option("local", "Where the workers run.")]
    workers: Annotated[
        int | None, Option(None, "Worker processes.  [default: one for each core, SSH host or core of one job]", "N")
    ]
    hosts: Annotated[
        str | Sequence[str] | None,
        Option(None, "SSH destinations, among which the workers are shared out.", "HOST[,HOST]"),
    ]
    ssh_config: Annotated[PathLike | None, Option(None, "Use this in place of ~/.ssh/config.", "FILE")]
    queue: Annotated[str | None, Option(None, "Queue or partition of the jobs.", "NAME")]
    account: Annotated[str | None, Option(None, "Account that the jobs are charged to.", "NAME")]
    walltime: Annotated[str | None, Option(None, "Time limit of a job.  [default: 00:30:00]", "HH:MM:SS")]
    cores: Annotated[int | None, Option(None, "Cores, and so workers, in a job.  [default: 1]", "N")]
    memory: Annotated[
        str | None,
        Option(None, "Memory of a job [default: 2GiB a core], or else of a worker [default: a core's share].", "SIZE"),
    ]
    python: Annotated[PathLike | None, Option(None, "The workers' Python.  [default: the path of this one]", "PATH")]
    listen: Annotated[str | None, Option(None, "Address of this machine that the workers can reach.", "ADDRESS")]


@dataclass(frozen=True)
class Plan:
    """The options with their defaults worked out, as a cluster's record holds them."""

    kind: ClusterKind
    workers: int
    hosts: list[str]
    ssh_config: str | None
    queue: str | None
    account: str | None
    walltime: str | None
    cores: int
    memory: str | None
    python: str
    listen: str | None

    def __post_init__(self) -> None:
        require_count("cores", self.cores, 1, MAX_WORKERS)

    @classmethod
    def of(cls, given: Mapping[str, object]) -> Plan:
        require_known(ClusterOptions, given, "A cluster's")
        options = completed(ClusterOptions, given)
        kind, cores = options["kind"], 1 if options["cores"] is None else options["cores"]
        _check_words(kind, options)
        require_count("cores", cores, 1, MAX_WORKERS)
        hosts = _host_list(kind, options["hosts"])
        usual = {"local": _usable_cores(), "ssh": len(hosts)}.get(kind, cores)
        workers = usual if options["workers"] is None else options["workers"]
        require_workers(kind, workers)
        config = Path(options["ssh_config"]).expanduser().absolute() if options["ssh_config"] else None
        if config and not config.is_file():
            raise InputError(f"ssh_config {options['ssh_config']} is not a file.")
        return cls(
            kind=kind,
            workers=int(workers),
            hosts=hosts,
            ssh_config=str(config) if config else None,
            queue=options["queue"],
            account=options["account"],
            walltime=options["walltime"] and _without_days(options["walltime"]),
            cores=int(cores),
            memory=options["memory"],
            python=os.fspath(options["python"] or sys.executable),
            listen=options["listen"],
        )


def require_workers(kind: ClusterKind, count: object) -> None:
    require_count("workers", count, 0, MAX_WORKERS if kind == "local" else MAX_REMOTE_WORKERS)


def _check_words(kind: ClusterKind, options: Mapping[str, object]) -> None:
    for name, kinds in _APPLIES_TO.items():
        if options[name] is not None and kind not in kinds:
            raise InputError(f"{name} goes with kind {' or '.join(kinds)}, and this cluster is {kind}.")
    for name, (form, example) in _FORMS.items():
        value = options[name]
        if value is not None and not (isinstance(value, str) and re.fullmatch(form, value, re.ASCII)):
            raise InputError(f"{name} must be {example}, not {value!r}.")
    if options["memory"] is not None and not re.search("[1-9]", str(options["memory"])):
        raise InputError(f"memory must be more than nothing, not {options['memory']!r}.")


def _host_list(kind: ClusterKind, given: str | Sequence[str] | None) -> list[str]:
    if kind == "ssh" and not given:
        raise InputError("An ssh cluster needs hosts, such as --hosts node1,node2.")
    hosts = [host.strip() for host in given.split(",")] if isinstance(given, str) else list(given or [])
    for host in hosts:
        if not (isinstance(host, str) and re.fullmatch(_HOST, host, re.ASCII)):
            raise InputError(f"hosts must be SSH destinations such as node1 or me@node1, not {host!r}.")
    return hosts


def _without_days(walltime: str) -> str:
    """PBS has no spelling for days."""
    days, _, clock = walltime.rpartition("-")
    hours, _, rest = clock.partition(":")
    return f"{24 * int(days or 0) + int(hours):02}:{rest}"


def _usable_cores() -> int:
    from dask.system import CPU_COUNT

    return min(int(CPU_COUNT), MAX_WORKERS)
