"""Where a zarr group or array is, and a store over it in which lost data is an error."""

import asyncio
import json
import os
import zipfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import zarr
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.zip import ZipFileSystem
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, RangeByteRequest, Store
from zarr.storage import FsspecStore, LocalStore, ZipStore

from mcqr_dist.data.storage import absolute, filesystem_at, pause_after, reading
from mcqr_dist.errors import InputError

_METADATA = ("zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata")
_BLOSC_HEADER = 16  # bytes, of which the last four give the length of the whole chunk


@dataclass(frozen=True)
class Location:
    """It is reopened in each task: a pickled array that a worker cannot see reads as zeros."""

    store: str | Store
    path: str
    allow_missing: bool

    @classmethod
    def of(cls, data: str | os.PathLike[str] | zarr.Group | zarr.Array, allow_missing: bool) -> Location:
        if not isinstance(data, zarr.Group | zarr.Array):
            return cls(absolute(data), "", allow_missing)
        store = data.store
        path = store.root if isinstance(store, LocalStore) else store.path if isinstance(store, ZipStore) else None
        return cls(store if path is None else absolute(path), data.path, allow_missing)

    def __str__(self) -> str:
        return f"{self.store}/{self.path}".removesuffix("/")

    def open(self) -> zarr.Group:
        with reading(f"{self} cannot be opened as a zarr group"):
            # Consolidated metadata goes stale after an append.
            return zarr.open_group(self.checked_store(), path=self.path, mode="r", use_consolidated=False)

    def checked_store(self) -> Store:
        store, folder = self.store, ""
        if isinstance(store, str):
            remote = "://" in store
            if store.lower().endswith(".zip") if remote else zipfile.is_zipfile(store):
                store, folder = _open_zip(store)
            else:
                store = FsspecStore.from_url(store, read_only=True) if remote else LocalStore(store, read_only=True)
        if isinstance(store, FsspecStore):
            store.fs.invalidate_cache()
        return _CheckedStore(store, folder, self)


def _open_zip(url: str) -> tuple[Store, str]:
    """The store, and the folder in it: zipping a store's folder, and not its contents, puts it one level down."""
    filesystem, path = filesystem_at(url)
    archive = ZipFileSystem(filesystem.open(path))
    documents = [name.rpartition("/") for name in archive.find("") if name.rpartition("/")[2] in _METADATA]
    folder = min((folder + slash for folder, slash, _ in documents), key=lambda name: name.count("/"), default="")
    if "://" in url:
        return FsspecStore(AsyncFileSystemWrapper(archive, asynchronous=True), read_only=True, path=""), folder
    archive.fo.close()
    with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs an event loop
        return thread.submit(asyncio.run, ZipStore.open(url, mode="r")).result(), folder


class _CheckedStore(Store):
    """zarr reads an absent chunk as the fill value, and Blosc reads past the end of a truncated one.

    This is not a `WrapperStore`, which would pass any new way of reading straight to the inner store, unchecked.
    """

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, inner: Store, folder: str, location: Location) -> None:
        super().__init__(read_only=True)
        self.inner, self.folder, self.location = inner, folder, location
        self.blosc_folders: set[str] = set()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CheckedStore) and self.location == other.location

    def __repr__(self) -> str:
        return str(self.location.store)

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        value = await self._retried(lambda: self.inner.get(self.folder + key, prototype, byte_range))
        leaf = key.rpartition("/")[2]
        if leaf in _METADATA:
            if value is not None and leaf in ("zarr.json", ".zarray") and _ends_in_blosc(value.to_bytes()):
                self.blosc_folders.add(key.removesuffix(leaf))
        elif value is None:
            if not self.location.allow_missing:
                raise absent_chunk(f"{self}: Chunk {key}")
        elif len(value) < self._least_length(key, value, byte_range):
            raise InputError(f"{self}: Chunk {key} is truncated: only {len(value):,} bytes are there.")
        return value

    def _least_length(self, key: str, value: Buffer, byte_range: ByteRequest | None) -> int:
        if isinstance(byte_range, RangeByteRequest):
            return byte_range.end - byte_range.start
        if byte_range is None and key.startswith(tuple(self.blosc_folders)):
            return max(_BLOSC_HEADER, int.from_bytes(value[12:_BLOSC_HEADER].to_bytes(), "little"))
        return 1

    async def _retried[T](self, request: Callable[[], Awaitable[T]]) -> T:
        tries = 0
        while True:
            try:
                return await request()
            except Exception as error:
                tries += 1
                await asyncio.sleep(pause_after(error, tries, str(self)))

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await self._retried(lambda: self.inner.exists(self.folder + key))

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        async def names() -> Iterable[str]:
            return [name async for name in self.inner.list_dir(self.folder + prefix)]

        for name in await self._retried(names):
            yield name

    def _unsupported(self, *_: object) -> None:
        raise NotImplementedError("This store only reads keys and lists folders.")

    set = delete = list = list_prefix = _unsupported  # type: ignore[assignment]


def _ends_in_blosc(document: bytes) -> bool:
    metadata = json.loads(document)
    if "codecs" in metadata:
        return metadata["codecs"][-1]["name"] in ("blosc", "numcodecs.blosc")
    return (metadata.get("compressor") or {}).get("id") == "blosc"


def absent_chunk(which: str) -> InputError:
    return InputError(
        f"{which} is missing. If the store leaves out chunks that hold only the fill value, as zarr does "
        "by default, pass --allow-missing-chunks; otherwise data has been lost."
    )
