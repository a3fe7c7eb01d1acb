"""Writing zarr arrays that cannot be damaged silently."""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import zarr
from numpy.typing import DTypeLike
from zarr.codecs import Crc32cCodec, ZstdCodec

from mcqr_dist.data.streams import NamedArrays, ahead, recut

_UNBOUNDED = 2**40
_CHUNK_BYTES = 2**24
_CHUNK_ROWS = 2**17


def chunk_rows(n_rows: int, n_columns: int) -> int:
    return max(1, min(max(8192, -(-n_rows // 4)), n_rows, _CHUNK_ROWS, _CHUNK_BYTES // (8 * n_columns)))


@contextmanager
def holding_interrupts() -> Iterator[Callable[[], None]]:
    """Put off Ctrl-C and SIGTERM until the yielded function is called, the block ends, or a second one comes.

    zarr writes on a thread of its own, which would carry on, and put back a draft that had just been removed.
    """
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    held: list[signal.Signals] = []

    def release() -> None:
        if held:
            number = held.pop()
            handlers[number](number, None)

    def hold(number: int, _: object) -> None:
        release()
        held.append(signal.Signals(number))

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield release
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        release()


def create_array(
    group: zarr.Group,
    name: str,
    shape: tuple[int, ...],
    rows: int,
    dtype: DTypeLike = "f8",
    compress: bool = False,
    columns: list[str] | None = None,
) -> zarr.Array:
    """An array in chunks of whole rows. Every chunk is written, even if it is all zeros, and has a checksum."""
    return group.create_array(
        name,
        shape=shape,
        chunks=(rows, *shape[1:]),
        dtype=dtype,
        compressors=[*([ZstdCodec(level=1)] if compress else []), Crc32cCodec()],
        attributes={} if columns is None else {"columns": columns},
        config={"write_empty_chunks": True},
    )


class GrowingGroup:
    """A new group whose arrays take their length from a stream. `details` are `create_array`'s, by array."""

    def __init__(self, path: Path, rows: int, details: dict[str, dict] | None = None) -> None:
        with holding_interrupts():
            self.group, self.rows, self.details = zarr.create_group(path), rows, details or {}

    def write(self, stream: Iterable[NamedArrays]) -> int:
        """Write every row, and return their number."""
        arrays: dict[str, zarr.Array] = {}

        def chunks() -> Iterator[tuple[int, NamedArrays]]:
            for number, run in enumerate(recut(stream, self.rows)):
                stop_if_interrupted()
                for name, values in run.items() if number == 0 else ():
                    shape, details = (_UNBOUNDED, *values.shape[1:]), self.details.get(name, {})
                    arrays[name] = create_array(self.group, name, shape, len(values), values.dtype, **details)
                yield number * self.rows, run

        def store(chunk: tuple[int, NamedArrays]) -> int:
            for name, values in chunk[1].items():
                arrays[name][chunk[0] : chunk[0] + len(values)] = values
            return len(values)

        def trim(array: zarr.Array) -> None:
            # `Array.resize` would look for every chunk of the unbounded shape, to delete it.
            asyncio.run(array.async_array.resize((n, *array.shape[1:]), delete_outside_chunks=False))

        with holding_interrupts() as stop_if_interrupted:
            n = sum(ahead(store, chunks()))
            list(ahead(trim, arrays.values()))  # on threads, since a notebook's own already runs an event loop
        return n
