"""Keeping a long fit's passes on disk. The solver is deterministic, so a rerun replays them and goes on."""

import dataclasses
import hashlib
import json
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mcqr_dist.files import staged
from mcqr_dist.passes.blocks import BlockSums
from mcqr_dist.passes.location import LocationSums
from mcqr_dist.passes.prices import PriceSums
from mcqr_dist.progress import Listener, Progress
from mcqr_dist.transport.curvature import Curvature

QUIET_SECONDS = 1.0  # a fit that is over sooner leaves nothing on disk

_KINDS = {kind.__name__: kind for kind in (BlockSums, LocationSums, PriceSums, Curvature)}


class Journal:
    """A file for each pass, named by a hash of all that decides its result. It is only a cache."""

    def __init__(self, folder: Path, listener: Listener) -> None:
        self.folder, self.listener = folder, listener
        self._setting = hashlib.blake2b(digest_size=16)
        self._start, self._replayed = time.monotonic(), 0
        self._unwritten: dict[Path, Any] = {}
        self._written: set[Path] = set()

    def depend_on(self, *facts: Any) -> None:
        """Add to what identifies the rows."""
        _absorb(self._setting, facts)

    def answer(self, query: Any, compute: Callable[[Any], Any]) -> Any:
        key = self._setting.copy()
        _absorb(key, query)
        path = self.folder / f"pass-{key.hexdigest()}.npz"
        try:
            with np.load(path, allow_pickle=False) as saved:
                answer = _rebuild(json.loads(saved["outline"].item()), saved)
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            self._unwritten[path] = answer = compute(query)
            if time.monotonic() - self._start > QUIET_SECONDS:
                self._write()
        else:
            self._written.add(path)
            self._replayed += 1
            self.listener(Progress("resuming from the checkpoint", self._replayed))
        return answer

    def discard(self) -> None:
        """Remove this fit's files, and the folder if nothing else is in it."""
        for path in self._written:
            path.unlink(missing_ok=True)
        if self.folder.is_dir() and not any(self.folder.iterdir()):
            self.folder.rmdir()

    def _write(self) -> None:
        self.folder.mkdir(exist_ok=True)
        while self._unwritten:
            path, answer = self._unwritten.popitem()
            arrays: dict[str, Any] = {}
            outline = json.dumps(_outline(answer, arrays))
            with staged(path) as draft:
                np.savez(draft, outline=outline, **arrays)
            self._written.add(path)


def _absorb(digest: Any, value: Any) -> None:
    if dataclasses.is_dataclass(value):
        value = (type(value).__name__, *(getattr(value, field.name) for field in dataclasses.fields(value)))
    if isinstance(value, tuple | list):
        for item in value:
            _absorb(digest, item)
    else:
        digest.update(np.asarray(value).tobytes() if isinstance(value, np.ndarray | float) else repr(value).encode())


def _outline(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, tuple | list):
        return [type(value).__name__, *(_outline(item, arrays) for item in value)]
    arrays[name := f"a{len(arrays)}"] = value
    return name


def _rebuild(outline: Any, arrays: Any) -> Any:
    if isinstance(outline, str):
        return arrays[outline][()]
    items = [_rebuild(item, arrays) for item in outline[1:]]
    return items if outline[0] == "list" else _KINDS[outline[0]](*items)
