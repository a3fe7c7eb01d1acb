"""An encoded table as a source: held in memory if it is small, and written to a store if it is not."""

from collections import Counter
from collections.abc import Iterable, Iterator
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
from mcqr_dist.data.streams import Columns, recut
from mcqr_dist.files import plain
from mcqr_dist.options import fit_options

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
            source = open_store(Location(str(path)), None, fit_options({}))
            return replace(
                source, name=f"the temporary copy of {name} (`mcqr-dist convert` makes one where you choose)"
            )
    counted = _Counted(held)
    p, d, n = len(encoded.covariates), len(encoded.encoding.responses), sum(len(rows.index) for rows in held)
    parts = [Rows(**run) for run in recut(counted, row_ranges(n, p + d)[0][1])] or [
        Rows(np.empty((0, p)), np.empty((0, d)), np.empty(0, int))
    ]
    pieces = [Piece(partial(replace, part)) for part in parts]
    return Source(
        name, pieces, encoded.covariates, encoded.encoding.response_names, n, True, None, counted.origin(encoded)
    )


def write_store(path: Path, encoded: Encoded, stream: Iterable[Rows]) -> tuple[int, Origin]:
    """Write the usable rows to a new zarr group. Returns their number and what the store remembers of the table."""
    from mcqr_dist.data.stores import STORE_KEY, STORE_VERSION
    from mcqr_dist.data.writing import GrowingGroup, chunk_rows

    covariates, responses = encoded.covariates, encoded.encoding.response_names
    details: dict[str, dict[str, Any]] = {
        "X": {"columns": covariates, "compress": any(variable.levels for variable in encoded.variables)},
        "Y": {"columns": responses},
        "rows": {"compress": True},
        "groups": {"compress": True},
    }
    store, counted = GrowingGroup(path, chunk_rows(2**40, len(covariates) + len(responses)), details), _Counted(stream)
    n = store.write({_ARRAYS[field]: values for field, values in columns.items()} for columns in counted)
    origin = counted.origin(encoded)
    store.group.attrs[STORE_KEY] = {"format_version": STORE_VERSION, **plain(origin.to_dict())}
    return n, origin


class _Counted:
    """Passes on the rows' arrays, and adds up those that were left out."""

    def __init__(self, stream: Iterable[Rows]) -> None:
        self.stream, self.n_dropped, self.reasons = stream, 0, Counter[tuple[str, str]]()

    def __iter__(self) -> Iterator[Columns]:
        for rows in self.stream:
            self.n_dropped += rows.n_dropped
            self.reasons += rows.reasons
            yield {field: values for field in _ARRAYS if (values := getattr(rows, field)) is not None}

    def origin(self, encoded: Encoded) -> Origin:
        weights, groups = (",".join(columns) or None for columns in (encoded.weights, encoded.groups))
        return Origin(weights, groups, plain(encoded.encoding.to_dict()), self.n_dropped, self.reasons, encoded.notes)
