"""The arrays of an open zarr group, with rows first. xarray decodes the ones that it wrote."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.core.sync import sync

from mcqr_dist.data.location import Location, absent_chunk
from mcqr_dist.data.pairs import labels, rows_first
from mcqr_dist.errors import InputError


class Members:
    def __init__(self, location: Location) -> None:
        self.location, self.group = location, location.open()
        self._arrays: dict[str, Any] = {}

    def names(self) -> list[str]:
        with self.reading("The list of arrays"):
            return sorted(self.group.array_keys())

    def array(self, name: str) -> Any:
        if name not in self._arrays:
            with self.reading(f"The metadata of {name}"):
                found = self.group.get(name)
            if not isinstance(found, zarr.Array):
                advice = " For a group of named columns, give a formula." if name in ("X", "Y") else ""
                present = ", ".join(self.names()) or "no arrays"
                raise InputError(f"{self.location} has no array named {name}; it holds {present}.{advice}")
            self._arrays[name] = found
        return self._arrays[name]

    def has(self, name: str) -> bool:
        with self.reading(f"The metadata of {name}"):
            return isinstance(self.group.get(name), zarr.Array)

    def from_xarray(self, name: str) -> bool:
        array = self.array(name)
        return "_ARRAY_DIMENSIONS" in array.attrs or bool(getattr(array.metadata, "dimension_names", None))

    @cached_property
    def dataset(self) -> Any:
        import xarray

        with self.reading("What xarray wrote"):
            return xarray.open_zarr(
                self.group.store,
                group=self.location.path or None,
                chunks=None,
                consolidated=False,
                create_default_indexes=False,
            )

    def _decoded(self, name: str) -> Any:
        return rows_first(self.dataset, name, str(self.location)) if self.from_xarray(name) else self.array(name)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._decoded(name).shape)

    def dtype(self, name: str) -> Any:
        return self._decoded(name).dtype

    def labels(self, name: str) -> Any:
        return labels(self._decoded(name)) if self.from_xarray(name) else self.array(name).attrs.get("columns")

    def chunk_rows(self, name: str) -> int:
        return int(self.array(name).chunks[self._row_axis(name)])

    def _row_axis(self, name: str) -> int:
        return self.dataset[name].dims.index(self._decoded(name).dims[0]) if self.from_xarray(name) else 0

    def read(self, name: str, start: int, stop: int) -> Any:
        with self.reading(f"Rows {start:,} to {stop - 1:,} of {name}"):
            self.require_whole_shards(name, start, stop)
            return np.asarray(self._decoded(name)[start:stop])

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(str(error) if str(self.location) in str(error) else f"{self.location}: {error}") from error
        except MemoryError:
            raise
        except Exception as error:  # each codec and storage library has errors of its own
            raise InputError(
                f"{what} in {self.location} cannot be read; it may be truncated or corrupt: {error}"
            ) from error

    def require_whole_shards(self, name: str, start: int = 0, stop: int | None = None) -> None:
        """An absent chunk inside a shard is a mark in the shard's index, which the store never sees."""
        array = self.array(name)
        if not array.shards or self.location.allow_missing:
            return
        codec, shards, chunks, shape = (
            array.metadata.codecs[0],
            *map(np.array, (array.shards, array.chunks, array.shape)),
        )
        counts, spans = shards // chunks, [range(count) for count in -(-shape // shards)]
        if stop is not None:
            axis = self._row_axis(name)
            spans[axis] = range(start // shards[axis], -(-stop // shards[axis]))
        size = 16 * int(counts.prod())
        whole = size + 4 * (len(codec.index_codecs) - 1)  # a checksum may follow
        request = SuffixByteRequest(whole) if codec.index_location.value == "end" else RangeByteRequest(0, whole)
        for position in product(*spans):
            key = array.store_path / array.metadata.encode_chunk_key(position)
            offsets = np.frombuffer(sync(key.get(byte_range=request)).to_bytes()[:size], "<u8")[::2].reshape(counts)
            inside = -(-(shape - shards * position) // chunks)
            if (offsets[tuple(slice(0, count) for count in inside)] == 2**64 - 1).any():
                raise absent_chunk(f"inside shard {key.path}")
