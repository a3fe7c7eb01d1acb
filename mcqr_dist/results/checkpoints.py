"""A bootstrap's finished replicates, kept on disk until its result is saved."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from mcqr_dist.errors import InputError
from mcqr_dist.files import plain, write_text
from mcqr_dist.inference.bootstrap import Draws

CHECKPOINT_VERSION = 1


def identity(fit: dict[str, Any], kind: str, seed: int) -> dict[str, Any]:
    """What two runs must share for their replicates to belong together, from the fields of their fits."""
    options = {name: value for name, value in fit["options"].items() if name not in ("level", "allow_missing_chunks")}
    model = {"formula": fit["encoding"] and fit["encoding"]["formula"], "data": fit["digest"]}
    return options | model | {"kind": kind, "bootstrap seed": int(seed)}


def differences(one: dict[str, Any], other: dict[str, Any]) -> str:
    """The settings that both have and that differ, in words."""
    return ", ".join(
        name if name in ("data", "reference") else f"{name} ({one[name]!r} and {other[name]!r})"
        for name in one
        if name in other and one[name] != other[name]
    )


class Checkpoint:
    """JSON lines: a header, then one line for each replicate. Lines are only ever appended."""

    def __init__(self, folder: Path, wanted: dict[str, Any]) -> None:
        self.path, self.header = folder / "replicates.jsonl", {"format_version": CHECKPOINT_VERSION, **wanted}

    def read(self) -> Draws:
        if not self.path.exists():
            return {}
        first, *lines = self.path.read_bytes().split(b"\n")
        if not isinstance(header := _parsed(first), dict) or header.get("format_version") != CHECKPOINT_VERSION:
            raise InputError(f"{self.path} is not a checkpoint that this release reads. It is left as it is.")
        if different := differences(header, self.header):
            raise InputError(
                f"The checkpoint {self.path} is for another run: it differs in {different}. "
                "It is left as it is; choose another --out, or remove it."
            )
        # A kill can tear a line, and its replicate is then solved again.
        entries = (entry for entry in map(_parsed, lines) if isinstance(entry, dict))
        return {entry["replicate"]: entry["draw"] and np.array(entry["draw"], float) for entry in entries}

    def append(self, draws: Draws) -> None:
        if not self.path.exists():
            self.path.parent.mkdir(exist_ok=True)
            write_text(self.path, json.dumps(self.header))
        with self.path.open("a", encoding="utf-8") as file:
            file.write("".join(f"\n{json.dumps({'replicate': n, 'draw': plain(draw)})}" for n, draw in draws.items()))
            file.flush()
            os.fsync(file.fileno())

    def discard(self, saved: Draws) -> None:
        """Remove the file, unless it holds replicates that the saved result does not."""
        if self.read().keys() <= saved.keys():
            self.path.unlink(missing_ok=True)


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None
