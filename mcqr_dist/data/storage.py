"""Reaching files wherever they are kept, and telling a fault of the storage from a fault of the data."""

import errno
import io
import os
import random
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import IO

import fsspec

from mcqr_dist.errors import InputError, MCQRError, StorageError

PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)  # seconds between the tries of one request

_READ_AHEAD = 2**23  # bytes; s3fs would fetch 50 MB, mostly of Parquet columns that are not wanted
_REFUSALS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, zipfile.BadZipFile)
_OUR_SIDE = (
    MCQRError,
    MemoryError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ImportError,
    NotImplementedError,
)
_DEVICE_FAULTS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN)  # a disk or a network mount


def absolute(path: str | os.PathLike[str]) -> str:
    """A URL as it is, or a local path that exists, in a form that means the same on a worker."""
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        return text
    local = Path(os.path.abspath(Path(text).expanduser()))  # noqa: PTH100 (a link keeps its own suffix)
    if not local.exists():
        near = get_close_matches(local.name, [item.name for item in local.parent.glob("*")], 1)
        raise InputError(f"{text} does not exist." + (f" Did you mean {near[0]}?" if near else ""))
    if not (local.is_file() or local.is_dir()):
        raise InputError(f"{text} is a pipe or a device, but data is read more than once. Save it to a file first.")
    return str(local)


def filesystem_at(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """A file system to read from, and the path in it. A remote one is listed afresh, and retries each request."""
    filesystem, path = retried(url, lambda: fsspec.url_to_fs(url))
    if "://" not in url:
        return filesystem, path
    filesystem.invalidate_cache()
    return _RetryingFileSystem(filesystem, url), path


@contextmanager
def reading(failure: str) -> Iterator[None]:
    """Turn a library's error into an InputError that starts with `failure`, unless the storage is to blame."""
    try:
        yield
    except MCQRError, MemoryError:
        raise
    except ExceptionGroup as group:  # zarr reads the parts of a shard side by side
        with reading(failure):
            raise group.exceptions[0] from None
    except Exception as error:  # each format, codec and storage library has errors of its own
        if isinstance(error, OSError) and error.errno in _DEVICE_FAULTS:
            raise StorageError(f"The storage failed during a read: {error}. Try again when it is back.") from error
        bare_path = type(error) is FileNotFoundError and error.errno is None and " " not in str(error)
        raise InputError(f"{failure}: {error}{' does not exist.' if bare_path else ''}") from error


def retried[T](where: str, request: Callable[[], T]) -> T:
    """Make one request to storage, again and again while its failure may pass."""
    tries = 0
    while True:
        try:
            return request()
        except Exception as error:
            tries += 1
            time.sleep(pause_after(error, tries, where))


def pause_after(error: Exception, tries: int, where: str) -> float:
    """How long to wait before a failed request is made again. Raises if it is not to be."""
    if not _may_pass(error):
        raise error
    if tries > len(PAUSES):
        raise StorageError(
            f"The storage of {where} failed {tries} times in a row: {str(error.__cause__ or error).rstrip('.')}. "
            "Try again when it is back."
        ) from error
    return PAUSES[tries - 1] * random.uniform(0.5, 1)  # so that workers do not all come back at once


def _may_pass(error: BaseException) -> bool:
    """Storage libraries share no class for a passing fault, so this rules out what a second try cannot change."""
    cause = error.__cause__  # fsspec reports every HTTP failure as a file that is not found
    if isinstance(status := getattr(error, "status", getattr(cause, "status", None)), int):
        return status >= 500 or status in (408, 429)
    if isinstance(cause, OSError):
        error = cause
    return not isinstance(error, _REFUSALS + _OUR_SIDE) and getattr(error, "errno", None) != errno.EINVAL


class _RetryingFileSystem(fsspec.AbstractFileSystem):
    cachable = False

    def __init__(self, inner: fsspec.AbstractFileSystem, url: str) -> None:
        super().__init__()
        self.inner, self.url = inner, url

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path

    def ls(self, path: str, detail: bool = True, **_: object) -> list[object]:
        return retried(self.url, lambda: self.inner.ls(path, detail=detail))

    def find(self, path: str, *arguments: object, **keywords: object) -> list[str] | dict[str, object]:
        return retried(self.url, lambda: self.inner.find(path, *arguments, **keywords))

    def info(self, path: str, **_: object) -> dict[str, object]:
        return retried(self.url, lambda: self.inner.info(path))

    # fsspec's own three answer "no" to any failure.
    def exists(self, path: str, **_: object) -> bool:
        return self._type(path) is not None

    def isdir(self, path: str) -> bool:
        kind = self._type(path)
        return kind == "directory" or (kind is not None and self.inner.isdir(path))  # over HTTP, a folder is a page

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def _type(self, path: str) -> object:
        try:
            return self.info(path)["type"]
        except FileNotFoundError:
            return None

    def _open(self, path: str, *_: object, **__: object) -> IO[bytes]:
        file = retried(self.url, lambda: self.inner.open(path, "rb", block_size=_READ_AHEAD))
        return io.BufferedReader(_RetryingFile(file, self.url))


class _RetryingFile(io.RawIOBase):
    """A remote file keeps its position when a read fails, so the same read can be made again."""

    def __init__(self, inner: IO[bytes], url: str) -> None:
        self.inner, self.url = inner, url

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.inner.seekable()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self.inner.seek(offset, whence)

    def tell(self) -> int:
        return self.inner.tell()

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = retried(self.url, lambda: self.inner.read(len(buffer)))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self.inner.close()
        super().close()
