"""The private folder that holds each named cluster's plan, keys and logs."""

import json
import os
import re
import socket
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from mcqr_dist.cluster.plan import Plan
from mcqr_dist.errors import InputError
from mcqr_dist.files import read_json, write_text

HOME_VARIABLE = "MCQR_DIST_CLUSTERS"
RECORD, KEYS, LOGS = "cluster.json", "tls.pem", "logs"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_VERSION = 1


@dataclass(frozen=True)
class Record:
    name: str
    plan: Plan
    token: str  # marks the scheduler's command line and names the batch jobs, so nothing else is taken for ours
    host: str
    pid: int
    address: str | None = None  # once the scheduler listens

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
        except (psutil.NoSuchProcess, psutil.AccessDenied):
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


def load(name: str) -> Record:
    folder = folder_of(name)
    if not (folder / RECORD).exists():
        others = f"There are: {', '.join(names())}." if names() else f"Start it with `mcqr-dist cluster up {name}`."
        raise InputError(f"There is no cluster named {name}. {others}")
    if folder.stat().st_uid != os.getuid():
        raise InputError(f"{folder} belongs to another user, so its address and keys are not used.")
    try:
        saved = read_json(folder / RECORD, "a cluster record", _VERSION)
        del saved["format_version"]
        saved.update(name=name, plan=Plan(**saved["plan"]))
        return Record(**saved)
    except (InputError, KeyError, TypeError) as error:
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
