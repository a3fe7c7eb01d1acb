"""What is known of a named cluster: the private folder with its plan, keys and logs, and the status that it gives."""

import json
import os
import re
import socket
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, TypedDict

import psutil

from mcqr_dist.cluster.plan import ClusterKind, Plan
from mcqr_dist.errors import InputError
from mcqr_dist.files import write_text

HOME_VARIABLE = "MCQR_DIST_CLUSTERS"
RECORD, KEYS, LOGS = "cluster.json", "tls.pem", "logs"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_VERSION = 1


class SchedulerStatus(TypedDict):
    address: str
    host: str
    pid: int


class WorkerStatus(TypedDict):
    address: str
    pid: int | None
    state: str
    cpu_percent: float
    memory: int  # bytes
    memory_limit: int
    tasks: int
    results: int


class JobStatus(TypedDict):
    """A running fit or bootstrap, and the fields of its last `Progress`."""

    name: str
    started: float  # seconds since 1970
    stage: str
    done: int
    total: int | None
    moment: float | None
    seconds_left: float | None
    unit: str


class ClusterStatus(TypedDict):
    name: str
    kind: ClusterKind
    scheduler: SchedulerStatus
    dashboard: str
    wanted: int
    launched: int | None  # None until the wanted workers have been asked for
    queued: int
    problem: str | None
    workers: list[WorkerStatus]
    tasks: int
    jobs: list[JobStatus]


class ClusterSummary(TypedDict):
    name: str
    kind: ClusterKind | None
    host: str | None
    state: Literal["running", "unreachable", "dead", "damaged"]
    workers: int | None


@dataclass(frozen=True)
class ClusterRecord:
    name: str
    plan: Plan
    token: str  # marks the scheduler's command line and names the batch jobs, so nothing else is taken for ours
    host: str
    pid: int
    address: str | None = None  # once the scheduler listens

    def __post_init__(self) -> None:
        if not re.fullmatch(r"mcqr-\w+", self.token) or not 0 <= self.pid < 2**31:
            raise ValueError("its token and pid are not those of a scheduler")
        if self.address is not None and not re.fullmatch(r"tls://\S+:\w+", self.address):
            raise ValueError(f"{self.address!r} is not a scheduler's address")

    @property
    def folder(self) -> Path:
        return folder_of(self.name)

    def keys(self) -> str:
        return (self.folder / KEYS).read_text()

    def save(self, folder: Path) -> None:
        write_text(folder / RECORD, json.dumps({"format_version": _VERSION, **asdict(self)}, indent=1))

    def process(self) -> psutil.Process | None:
        """The scheduler, if it runs on this machine. Its pid alone could have passed to another program."""
        try:
            process = psutil.Process(self.pid)
            return process if self.token in process.cmdline() else None
        except psutil.NoSuchProcess, psutil.AccessDenied:
            return None

    def is_stale(self) -> bool:
        """Whether the scheduler is known to be gone. Login nodes share a home, but not their processes."""
        return self.process() is None and self.host == socket.gethostname()


def home() -> Path:
    return Path(os.environ.get(HOME_VARIABLE) or "~/.local/state/mcqr-dist/clusters").expanduser().resolve()


def folder_of(name: str) -> Path:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InputError(
            f"A cluster's name is up to 64 letters, digits and _.- and starts with a letter or digit, not {name!r}."
        )
    return home() / name


def names() -> list[str]:
    return sorted(path.parent.name for path in home().glob(f"*/{RECORD}") if _NAME.fullmatch(path.parent.name))


def load(name: str) -> ClusterRecord:
    folder = folder_of(name)
    if not (folder / RECORD).exists():
        others = f"There are: {', '.join(names())}." if names() else f"Start it with `mcqr-dist cluster up {name}`."
        raise InputError(f"There is no cluster named {name}. {others}")
    if folder.stat().st_uid != os.getuid():
        raise InputError(f"{folder} belongs to another user, so its address and keys are not used.")
    from mcqr_dist.loading import read_saved

    try:
        return replace(read_saved(folder / RECORD, ClusterRecord, "a cluster record", _VERSION), name=name)
    except InputError as error:
        raise InputError(
            f"The record of cluster {name} cannot be used ({error}). Remove {folder}, which also stops the cluster."
        ) from error


def read_logs(folder: Path, lines: int) -> dict[str, str]:
    """The last lines of each log that holds anything."""
    tails = {}
    for path in sorted((folder / LOGS).iterdir()):
        with path.open("rb") as log:
            log.seek(max(0, path.stat().st_size - 4096 * lines))
            if text := "\n".join(log.read().decode(errors="replace").splitlines()[-lines:]):
                tails[path.name] = text
    return tails
