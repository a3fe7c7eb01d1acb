"""Writing zarr arrays that cannot be damaged silently."""

from typing import Any

import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

_CHUNK_BYTES = 2**23
_CHUNK_ROWS = 2**16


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
