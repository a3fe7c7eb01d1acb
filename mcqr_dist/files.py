"""Writing outputs so that they appear whole or not at all, and harm nothing that is already there."""

import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from mcqr_dist.errors import InputError

PathLike = str | os.PathLike[str]
OutputKind = Literal["fit", "classifier", "predictions", "report", "store", "table of groups"]
_TABLES = ("predictions", "table of groups")

# How each kind of file begins. A store is a folder, and folders are never replaced.
_OPENINGS = {
    "fit": rb'\s*\{\s*"format_version": ?\d+,\s*"responses":',
    "classifier": rb'\s*\{\s*"format_version": ?\d+,\s*"kind": ?"minimax risk classifier"',
    "predictions": rb'"row","(prediction|([^"]|"")*_predicted)"',
    "table of groups": rb'"[^\n]*","response","term","estimate"|\[\n\{[^\n]*"response": [^\n]*"term": ',
    "report": rb"(?s)<!DOCTYPE html>.*<title>MCQR: ",
}


def guard_output(path: PathLike, kind: OutputKind, *inputs: object) -> Path:
    """Refuse, before any work, an output that would land on or in an input, or replace a file of another kind.

    `inputs` are whatever the job was given to read. Those that are not on this file system are passed over.
    """
    target = output_path(path, replace=kind != "store")
    for source in (place for given in inputs for place in _places(given)):
        linked = source.rglob(f"*{target.suffix}") if target.exists() and kind in _TABLES else ()
        if any(_same(source, place) for place in (target, *target.parents)) or any(_same(target, f) for f in linked):
            raise InputError(f"The output {path} would write over or into the input {source}. Choose another name.")
    if target.exists() and target.stat().st_size and not re.match(_OPENINGS[kind], _opening(target)):
        raise InputError(
            f"{path} already exists, and is left as it is: it holds no {kind} from mcqr-dist. "
            "Remove it or choose another name."
        )
    return target


def _places(given: object) -> Iterator[Path]:
    """The local files and folders behind a path, a URL, a zarr group or array, a Dataset, or a pair of those."""
    if isinstance(given, str | os.PathLike):
        yield Path(os.path.expanduser(re.sub(r"^(.*::)?((file|local):(//)?)?", "", os.fspath(given))))  # noqa: PTH111
    elif isinstance(given, tuple | list) and len(given) == 2:
        for part in given:
            yield from _places(part)
    elif hasattr(type(given), "data_vars"):
        yield from _places(getattr(given, "encoding", {}).get("source"))
    elif store := hasattr(type(given), "store_path") and getattr(given, "store", None):
        yield from _places(getattr(store, "root", None) or getattr(store, "path", None))


def _same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError, ValueError:
        return False


def _opening(path: Path) -> bytes:
    """A file's first bytes or, for Parquet, the header that it would have as CSV."""
    with path.open("rb") as file:
        head = file.read(4096)
    if head.startswith(b"PAR1"):
        from pyarrow import ArrowException, parquet

        with suppress(ArrowException, OSError):
            return ",".join('"' + name.replace('"', "") + '"' for name in parquet.read_schema(path).names).encode()
    return head


def output_path(path: PathLike, *, replace: bool = True) -> Path:
    """Check, before any work, that an output can be written at `path`. Only a file is ever replaced."""
    if "://" in os.fspath(path):
        raise InputError(f"Cannot write to {path}: outputs go to a local or shared file system.")
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: the folder {target.parent} is not writable.")
    if target.exists() and not (replace and target.is_file()):
        raise InputError(f"{path} already exists, and is left as it is. Remove it or choose another name.")
    return target


@contextmanager
def staged(path: PathLike, *, replace: bool = True) -> Iterator[Path]:
    """Yield a sibling path to write a file or folder at, and move it to `path` on success."""
    target = output_path(path, replace=replace)
    draft = target.with_name(f".partial-{secrets.token_hex(4)}-{target.name}")
    try:
        yield draft
        if draft.is_file():
            with draft.open("r+b") as written:
                os.fsync(written.fileno())
        draft.replace(output_path(path, replace=replace))
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def checkpoint_folder(out: Path) -> Iterator[Path]:
    """The folder for an output's checkpoint, which one run holds at a time. It is removed if it ends up empty."""
    from filelock import FileLock, Timeout

    folder = Path(f"{out}.checkpoint")
    if folder.is_file():
        raise InputError(f"{folder} is in the way of the folder that would hold this run's checkpoint.")
    lock = FileLock(folder / "lock")  # the system frees it when its process dies
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing {out}. Wait for it, stop it, or choose another --out.") from None
    try:
        yield folder
    finally:
        with suppress(OSError):
            (folder / "lock").unlink()  # while it is held, so that nobody gains a lock on a file about to vanish
        lock.release()
        with suppress(OSError):
            folder.rmdir()


def plain(value: Any) -> Any:
    """A value as JSON holds it: arrays become lists, and numbers that are not finite become None."""
    if isinstance(value, str):  # first, since a factor may have millions of labels
        return value
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        finite = value.dtype.kind != "f" or bool((abs(value) < math.inf).all())
        return value.tolist() if finite else plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_text(saved: Mapping[str, object]) -> str:
    """A JSON object with a line for each key."""
    return (
        "{\n" + ",\n".join(f" {json.dumps(key)}: {json.dumps(v, allow_nan=False)}" for key, v in saved.items()) + "\n}"
    )
