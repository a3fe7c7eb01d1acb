"""Keeping a long fit's passes on disk. The solver is deterministic, so a rerun replays them and goes on."""

import dataclasses
import hashlib
import json
import time
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from mcqr_dist.errors import InputError
from mcqr_dist.files import staged
from mcqr_dist.progress import Listener, Progress

QUIET_SECONDS = 1.0  # a fit that is over sooner leaves nothing on disk

_KINDS: dict[str, type] = {}


def journalled[Kind: type](kind: Kind) -> Kind:
    """Mark a named tuple that a search's query may answer with, so that it can be read back without a pickle."""
    _KINDS[kind.__name__] = kind
    return kind


class Journal:
    """A file for each pass, named by a hash of all that decides its result. It is only a cache."""

    def __init__(self, folder: Path, listener: Listener) -> None:
        self.folder, self.listener = folder, listener
        self._setting = hashlib.blake2b(digest_size=16)
        self._start = time.monotonic()
        self._unwritten: dict[Path, object] = {}
        self._written: set[Path] = set()
        self._replayed: set[Path] = set()

    def of(self, *facts: object) -> Self:
        """The same journal, for the rows that these facts identify."""
        narrower = copy(self)
        narrower._setting = self._setting.copy()
        _absorb(narrower._setting, (version("mcqr-dist"), facts))
        return narrower

    def answer[Q](self, query: Q, compute: Callable[[Q], object]) -> object:
        key = self._setting.copy()
        _absorb(key, query)
        path = self.folder / f"pass-{key.hexdigest()}.npz"
        try:
            with np.load(path, allow_pickle=False) as saved:
                answer = _rebuild(json.loads(saved["outline"].item()), saved)
        except OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile:
            self._unwritten[path] = answer = compute(query)
            if time.monotonic() - self._start > QUIET_SECONDS:
                with suppress(OSError, InputError):  # a full disk costs the cache, and not the fit
                    self._write()
                self._unwritten.clear()
        else:
            self._replayed.add(path)
            self.listener(Progress("resuming from the checkpoint", len(self._replayed)))
        return answer

    def discard(self) -> None:
        """Remove this fit's files."""
        for path in self._written | self._replayed:
            path.unlink(missing_ok=True)

    def _write(self) -> None:
        while self._unwritten:
            path, answer = self._unwritten.popitem()
            arrays: dict[str, Any] = {}
            outline = json.dumps(_outline(answer, arrays))
            with staged(path) as draft:
                np.savez(draft, outline=outline, **arrays)
            self._written.add(path)


def _absorb(digest: hashlib.blake2b, value: object) -> None:
    if dataclasses.is_dataclass(value):
        value = (type(value).__name__, *(getattr(value, field.name) for field in dataclasses.fields(value)))
    if isinstance(value, tuple | list):
        for item in value:
            _absorb(digest, item)
    else:
        digest.update(np.asarray(value).tobytes() if isinstance(value, np.ndarray | float) else repr(value).encode())


def _outline(value: object, arrays: dict[str, object]) -> object:
    if isinstance(value, tuple | list):
        return [type(value).__name__, *(_outline(item, arrays) for item in value)]
    arrays[name := f"a{len(arrays)}"] = value
    return name


def _rebuild(outline: str | list, arrays: Mapping[str, np.ndarray]) -> object:
    if isinstance(outline, str):
        return arrays[outline][()]
    items = [_rebuild(item, arrays) for item in outline[1:]]
    return items if outline[0] == "list" else _KINDS[outline[0]](*items)
