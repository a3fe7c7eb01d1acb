"""Writing zarr arrays that cannot be damaged silently."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.core.sync import sync

from mcqr_dist.data.streams import Columns, ahead, recut

_UNBOUNDED = 2**40
_CHUNK_BYTES = 2**24
_CHUNK_ROWS = 2**17


def chunk_rows(n_rows: int, n_columns: int) -> int:
    return max(1, min(max(8192, -(-n_rows // 4)), n_rows, _CHUNK_ROWS, _CHUNK_BYTES // (8 * n_columns)))


def create_array(
    group: zarr.Group,
    name: str,
    shape: tuple[int, ...],
    rows: int,
    dtype: Any = "f8",
    compress: bool = False,
    **attributes: Any,
) -> zarr.Array[Any]:
    """An array in chunks of whole rows. Every chunk is written, even if it is all zeros, and has a checksum."""
    return group.create_array(
        name,
        shape=shape,
        chunks=(rows, *shape[1:]),
        dtype=dtype,
        compressors=[*([ZstdCodec(level=1)] if compress else []), Crc32cCodec()],
        attributes=attributes,
        config={"write_empty_chunks": True},
    )


class GrowingGroup:
    """A new group whose arrays take their length from a stream. `details` are `create_array`'s, by array."""

    def __init__(self, path: Path, rows: int, details: dict[str, dict[str, Any]] | None = None) -> None:
        self.group, self.rows, self.details = zarr.create_group(path), rows, details or {}

    def write(self, stream: Iterable[Columns]) -> int:
        """Write every row, and return their number."""
        arrays: dict[str, Any] = {}

        def chunks() -> Iterator[tuple[int, Columns]]:
            for number, run in enumerate(recut(stream, self.rows)):
                for name, values in run.items() if number == 0 else ():
                    shape, details = (_UNBOUNDED, *values.shape[1:]), self.details.get(name, {})
                    arrays[name] = create_array(self.group, name, shape, len(values), values.dtype, **details)
                yield number * self.rows, run

        def store(chunk: tuple[int, Columns]) -> int:
            for name, values in chunk[1].items():
                arrays[name][chunk[0] : chunk[0] + len(values)] = values
            return len(values)

        n = sum(ahead(store, chunks()))
        for array in arrays.values():
            sync(array.async_array.resize((n, *array.shape[1:]), delete_outside_chunks=False))
        return n
