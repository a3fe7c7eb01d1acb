"""What the ways of launching workers have in common."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from mcqr_dist.errors import ClusterError

AGENT = "mcqr_dist.cluster.agent"

_COMMAND_SECONDS = 45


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


def output_of(command: Sequence[str], given: str = "", folder: Path | None = None) -> str:
    try:
        done = subprocess.run(
            command, input=given, cwd=folder, capture_output=True, text=True, errors="replace", timeout=_COMMAND_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise ClusterError(f"{command[0]} gave no answer in {_COMMAND_SECONDS} s.") from error
    except OSError as error:
        raise ClusterError(f"Cannot run {command[0]}: {error.strerror}.") from error
    if done.returncode:
        raise ClusterError(f"{command[0]} failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout
