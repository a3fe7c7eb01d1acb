"""Writing outputs so that they appear whole or not at all."""

import json
import math
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mcqr_dist.errors import InputError

PathLike = str | os.PathLike[str]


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


def plain(value: Any) -> Any:
    """A value as JSON holds it: arrays become lists, and numbers that are not finite become None."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        finite = value.dtype.kind != "f" or bool((abs(value) < math.inf).all())
        return value.tolist() if finite else plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_text(saved: dict[str, Any]) -> str:
    """A JSON object with a line for each key."""
    return (
        "{\n" + ",\n".join(f" {json.dumps(key)}: {json.dumps(v, allow_nan=False)}" for key, v in saved.items()) + "\n}"
    )


def read_json(path: PathLike, what: str, newest_version: int) -> dict[str, Any]:
    """Read a saved JSON object whose `format_version` this release knows."""
    try:
        saved = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not {what}: it is not JSON ({error}).") from error
    if not isinstance(saved, dict) or not isinstance(version := saved.get("format_version"), int):
        raise InputError(f"{path} is not {what}: it has no format_version.")
    if version > newest_version:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {newest_version}. Upgrade mcqr-dist."
        )
    return saved
