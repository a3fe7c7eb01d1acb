"""Opening a zarr group so that lost data is an error, here and on workers."""

import zipfile
from dataclasses import dataclass
from typing import Any

import zarr
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, WrapperStore, ZipStore

from mcqr_dist.data.kinds import absolute
from mcqr_dist.errors import InputError

_METADATA = ("zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata")


@dataclass(frozen=True)
class Location:
    """Where a group is. It is reopened in each task: a pickled array that a worker cannot see reads as zeros."""

    store: str | Store
    path: str = ""
    allow_missing: bool = False

    @classmethod
    def of(cls, data: Any, allow_missing: bool) -> "Location":
        if not isinstance(data, zarr.Group):
            return cls(absolute(data), "", allow_missing)
        store = data.store
        if isinstance(store, LocalStore | ZipStore):
            return cls(absolute(store.root if isinstance(store, LocalStore) else store.path), data.path, allow_missing)
        return cls(store, data.path, allow_missing)

    def __str__(self) -> str:
        return f"{self.store}/{self.path}".removesuffix("/")

    def open(self) -> zarr.Group:
        try:
            # Consolidated metadata goes stale after an append.
            return zarr.open_group(self.checked_store(), path=self.path, mode="r", use_consolidated=False)
        except InputError:
            raise
        except Exception as error:  # each storage library has errors of its own
            raise InputError(f"{self} cannot be opened as a zarr group: {error}") from error

    def checked_store(self) -> Store:
        store = self.store
        if not isinstance(store, str):
            store = store if store.read_only else store.with_read_only(True)
        elif "://" in store:
            store = FsspecStore.from_url(f"zip::{store}" if store.lower().endswith(".zip") else store, read_only=True)
        elif zipfile.is_zipfile(store):
            return _Checked(ZipStore(store, mode="r"), self.allow_missing, _zip_folder(store))
        else:
            store = LocalStore(store, read_only=True)
        return _Checked(store, self.allow_missing)


def _zip_folder(path: str) -> str:
    """Zipping a store's folder, and not its contents, puts the group one level down."""
    with zipfile.ZipFile(path) as archive:
        roots = [name for name in archive.namelist() if name.rpartition("/")[2] in ("zarr.json", ".zgroup")]
    folder = min(roots, key=lambda name: name.count("/"), default="").rpartition("/")[0]
    return f"{folder}/" if folder else ""


class _Checked(WrapperStore[Store]):
    """zarr reads an absent chunk as the fill value, and Blosc reads past the end of a truncated one."""

    def __init__(self, store: Store, allow_missing: bool, prefix: str = "") -> None:
        super().__init__(store)
        self.allow_missing, self.prefix = allow_missing, prefix
        self.blosc_folders: set[str] = set()

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        value = await self._store.get(self.prefix + key, prototype, byte_range)
        folder, _, leaf = key.rpartition("/")
        if leaf in _METADATA:
            text = b"" if value is None or leaf == ".zattrs" else value.to_bytes()
            if b'"blosc"' in text and b'"sharding_indexed"' not in text and b'"crc32c"' not in text and folder:
                self.blosc_folders.add(f"{folder}/")
        elif value is None:
            if not self.allow_missing:
                raise absent_chunk(key)
        elif byte_range is None:
            blosc = key.startswith(tuple(self.blosc_folders))
            if len(value) < (max(16, int.from_bytes(value[12:16].to_bytes(), "little")) if blosc else 1):
                raise InputError(f"Chunk {key} is truncated: only {len(value):,} bytes are there.")
        return value

    async def list_dir(self, prefix: str) -> Any:
        await self._store._ensure_open()
        async for name in self._store.list_dir(self.prefix + prefix):
            yield name


def absent_chunk(key: str) -> InputError:
    return InputError(
        f"Chunk {key} is missing. If the store leaves out chunks that hold only the fill value, as zarr does "
        "by default, pass --allow-missing-chunks; otherwise data has been lost."
    )
