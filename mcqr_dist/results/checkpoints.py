"""A bootstrap's finished replicates, kept on disk until its result is saved."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.files import plain, write_text
from mcqr_dist.inference.bootstrap import Draws
from mcqr_dist.loading import checked, versioned
from mcqr_dist.options import ReadOptions, declared
from mcqr_dist.results.record import Record, Setting
from mcqr_dist.saved import Count

CHECKPOINT_VERSION = 2

_SET_ASIDE = "rows set aside"


def identity(fit: Record, kind: str, seed: int) -> dict[str, Any]:
    """What two runs must share for their replicates to belong together. Screening counts only by what it does."""
    free = ("level", "keep_all_rows", *declared(ReadOptions))
    options = {name: value for name, value in fit.options.items() if name not in free}
    model = {"formula": fit.encoding and fit.encoding["formula"], "data": fit.digest, _SET_ASIDE: fit.n_set_aside}
    return options | model | {"kind": kind, "bootstrap seed": int(seed)}


def differences(one: Mapping[str, object], other: Mapping[str, object]) -> str:
    """The settings that both have and that differ, in words."""
    return ", ".join(
        name if name in ("data", "reference") else f"{name} ({one[name]!r} and {other[name]!r})"
        for name in one
        if name in other and one[name] != other[name]
    )


class _Line(TypedDict):
    replicate: Count
    draw: Floats | None


class Checkpoint:
    """JSON lines: a header, then one line for each replicate's draw (d, 1 + p). Lines are only ever appended."""

    def __init__(self, folder: Path, wanted: Mapping[str, object], shape: tuple[int, ...]) -> None:
        self.path, self.wanted, self.shape = folder / "replicates.jsonl", wanted, shape

    def read(self) -> Draws:
        if not self.path.exists():
            return {}
        first, *lines = self.path.read_bytes().split(b"\n")
        self._require_ours(first)
        # A kill can tear a line, and its replicate is then solved again.
        whole = (entry for entry in map(_parsed, lines) if entry is not None)
        entries = (checked(entry, _Line, self.path, "a checkpoint") for entry in whole)
        draws = {entry["replicate"]: entry["draw"] for entry in entries}
        if any(d is not None and (d.shape != self.shape or np.isnan(d).any()) for d in draws.values()):
            raise InputError(f"The checkpoint {self.path} is damaged: a draw does not suit this model. Remove it.")
        return draws

    def append(self, draws: Draws) -> None:
        if not self.path.exists():
            self.path.parent.mkdir(exist_ok=True)
            write_text(self.path, json.dumps({"format_version": CHECKPOINT_VERSION, **self.wanted}))
        with self.path.open("a+b") as file:
            # A lock may not reach across machines, so the header is checked on the very file that is written.
            file.seek(0)
            self._require_ours(file.readline())
            lines = (f"\n{json.dumps({'replicate': number, 'draw': plain(draw)})}" for number, draw in draws.items())
            file.write("".join(lines).encode())
            file.flush()
            os.fsync(file.fileno())

    def discard(self, saved: Draws) -> None:
        """Remove the file, unless it holds replicates that the saved result does not."""
        if self.read().keys() <= saved.keys():
            self.path.unlink(missing_ok=True)

    def _require_ours(self, line: bytes) -> None:
        header = versioned(_parsed(line), dict[str, Setting], self.path, "a checkpoint", CHECKPOINT_VERSION)
        header |= {name: header.get(name) for name in ("data", "kind", "bootstrap seed")}
        header.setdefault(_SET_ASIDE, 0)  # format 1 kept them all
        if different := differences(header, self.wanted):
            raise InputError(
                f"The checkpoint {self.path} is for another run: it differs in {different}. "
                "It is left as it is; choose another --out, or remove it."
            )


def _parsed(line: bytes) -> object:
    try:
        return json.loads(line)
    except ValueError, RecursionError:
        return None
