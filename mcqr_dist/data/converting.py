"""An encoded table as a source: held in memory if it is small, and written to a store if it is not."""

from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from mcqr_dist.data.formulas.applying import Encoded
from mcqr_dist.data.rows import Origin, Piece, Rows, Source, row_ranges
from mcqr_dist.files import plain
from mcqr_dist.options import Options

MEMORY_BYTES = 400_000_000

_ARRAYS = {"x": "X", "y": "Y", "index": "rows", "weights": "weights", "groups": "groups"}


def table_source(name: str, encoded: Encoded, cleanup: ExitStack) -> Source:
    stream, held, size = encoded.rows(), [], 0
    for rows in stream:
        held.append(rows)
        if (size := size + rows.x.nbytes + rows.y.nbytes) > MEMORY_BYTES:
            from mcqr_dist.data.location import Location
            from mcqr_dist.data.stores import open_store

            path = Path(cleanup.enter_context(TemporaryDirectory(prefix="mcqr-table-"))) / "data.zarr"
            write_store(path, encoded, chain((held.pop(0) for _ in range(len(held))), stream))
            source = open_store(Location(str(path)), None, Options())
            return replace(
                source, name=f"the temporary copy of {name} (`mcqr-dist convert` makes one where you choose)"
            )
    counted = _Counted(held)
    p, d, n = len(encoded.covariates), len(encoded.encoding.responses), sum(len(rows.index) for rows in held)
    parts = list(_recut(counted, row_ranges(n, p + d)[0][1])) or [
        Rows(np.empty((0, p)), np.empty((0, d)), np.empty(0, int))
    ]
    pieces = [Piece(partial(replace, part)) for part in parts]
    return Source(
        name, pieces, encoded.covariates, encoded.encoding.response_names, n, True, None, counted.origin(encoded)
    )


def write_store(path: Path, encoded: Encoded, stream: Iterable[Rows]) -> tuple[int, Origin]:
    """Write the usable rows to a new zarr group. Returns their number and what the store remembers of the table."""
    import zarr

    from mcqr_dist.data.stores import STORE_KEY, STORE_VERSION
    from mcqr_dist.data.writing import chunk_rows, create_array

    names = {"X": encoded.covariates, "Y": encoded.encoding.response_names}
    size = chunk_rows(2**40, len(names["X"]) + len(names["Y"]))
    group, counted, arrays, n = zarr.create_group(path), _Counted(stream), dict[str, Any](), 0
    dummies = any(variable.levels for variable in encoded.variables)

    def append(rows: Rows, start: int) -> None:
        for field, name in _ARRAYS.items():
            if (values := getattr(rows, field)) is not None:
                if name not in arrays:
                    labels = {"columns": names[name]} if name in names else {}
                    compress = name in ("rows", "groups") or (name == "X" and dummies)
                    shape = (2**40, *values.shape[1:])  # cut to size at the end
                    arrays[name] = create_array(group, name, shape, len(values), values.dtype, compress, **labels)
                arrays[name][start : start + len(values)] = values

    with ThreadPoolExecutor(1) as writer:  # writes one chunk while the next is read
        writing: Future[None] | None = None
        for rows in _recut(counted, size):
            if writing is not None:
                writing.result()
            writing = writer.submit(append, rows, n)
            n += len(rows.index)
        if writing is not None:
            writing.result()
    for array in arrays.values():
        zarr.core.sync.sync(array.async_array.resize((n, *array.shape[1:]), delete_outside_chunks=False))
    origin = counted.origin(encoded)
    group.attrs[STORE_KEY] = {"format_version": STORE_VERSION, **plain(origin.to_dict())}
    return n, origin


class _Counted:
    """Passes rows on, and adds up those that were left out."""

    def __init__(self, stream: Iterable[Rows]) -> None:
        self.stream, self.n_dropped, self.reasons = stream, 0, Counter[tuple[str, str]]()

    def __iter__(self) -> Iterator[Rows]:
        for rows in self.stream:
            self.n_dropped += rows.n_dropped
            self.reasons += rows.reasons
            yield rows

    def origin(self, encoded: Encoded) -> Origin:
        weights, groups = (",".join(columns) or None for columns in (encoded.weights, encoded.groups))
        return Origin(weights, groups, plain(encoded.encoding.to_dict()), self.n_dropped, self.reasons, encoded.notes)


def _recut(stream: Iterable[Rows], size: int) -> Iterator[Rows]:
    """The same rows in runs of `size`, so that nothing depends on how the table was batched."""
    run: dict[str, Any] = {}
    filled = 0
    for rows in stream:
        arrays = {field: values for field in _ARRAYS if (values := getattr(rows, field)) is not None}
        start = 0
        while take := min(size - filled, len(rows.index) - start):
            for field, values in arrays.items():
                if filled == 0:
                    run[field] = np.empty((size, *values.shape[1:]), values.dtype)
                run[field][filled : filled + take] = values[start : start + take]
            start, filled = start + take, filled + take
            if filled == size:
                yield Rows(**run)
                filled = 0
    if filled:
        yield Rows(**{field: values[:filled] for field, values in run.items()})  # type: ignore[arg-type]
