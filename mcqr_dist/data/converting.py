"""An encoded table as a source: held in memory if it is small, and written to a store if it is not."""

import json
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
from mcqr_dist.data.kinds import identify
from mcqr_dist.data.matrices import find_matrices, matrix_source
from mcqr_dist.data.rows import Origin, Piece, Rows, Source, row_ranges
from mcqr_dist.data.streams import NamedArrays, recut
from mcqr_dist.files import plain
from mcqr_dist.options import fit_options

MEMORY_BYTES = 400_000_000
_LABEL_BYTES = 2**24  # in one chunk

_OPTIONAL = ("weights", "groups", "crossed", "levels")
_ARRAYS = {"x": "X", "y": "Y", "index": "rows"} | {name: name for name in _OPTIONAL}


def table_source(encoded: Encoded, cleanup: ExitStack) -> Source:
    stream, held, size = encoded.rows(), [], 0
    for rows in stream:
        held.append(rows)
        if (size := size + rows.x.nbytes + rows.y.nbytes) > MEMORY_BYTES:
            return _spilled(encoded, chain((held.pop(0) for _ in range(len(held))), stream), cleanup)
    counted, n = _Counted(held), sum(len(rows.index) for rows in held)
    p, d = len(encoded.covariates), len(encoded.responses)
    runs = recut(counted, row_ranges(n, p + d)[0][1])
    empty = Rows(np.empty((0, p)), np.empty((0, d)), np.arange(0))
    pieces = [Piece(partial(replace, part)) for part in [*map(_as_rows, runs)] or [empty]]
    source = Source(encoded.name, pieces, encoded.covariates, encoded.responses, n, in_memory=True)
    return replace(source, origin=counted.origin(encoded), classes=encoded.classes)


def _as_rows(run: NamedArrays) -> Rows:
    weights, groups, crossed, levels = map(run.get, _OPTIONAL)
    return Rows(run["X"], run["Y"], run["rows"], weights, groups, crossed=crossed, levels=levels)


def _spilled(encoded: Encoded, stream: Iterable[Rows], cleanup: ExitStack) -> Source:
    path = Path(cleanup.enter_context(TemporaryDirectory(prefix="mcqr-table-"))) / "data.zarr"
    write_store(path, encoded, stream)
    holder = find_matrices(identify(path, {}), by_formula=False, needs_y=True)
    assert holder is not None
    advice = "" if encoded.policy.labels else " (`mcqr-dist convert` makes one where you choose)"
    source = matrix_source(holder, None, fit_options({}), encoded.policy)
    return replace(source, name=f"the temporary copy of {encoded.name}{advice}", classes=encoded.classes)


def write_store(path: Path, encoded: Encoded, stream: Iterable[Rows]) -> tuple[int, Origin]:
    """Write the usable rows to a new zarr group. Returns their number and what the store remembers of the table."""
    from mcqr_dist.data.stores import STORE_KEY, STORE_VERSION
    from mcqr_dist.data.writing import GrowingGroup, chunk_rows, create_array, holding_interrupts

    details: dict[str, dict[str, Any]] = {
        "X": {"columns": encoded.covariates, "compress": any(variable.levels for variable in encoded.variables)},
        "Y": {"columns": encoded.responses},
        **{name: {"compress": True} for name in ("rows", "groups", "crossed", "levels")},
    }
    store = GrowingGroup(path, chunk_rows(2**40, len(encoded.covariates) + len(encoded.responses)), details)
    n = store.write(counted := _Counted(stream))
    origin = counted.origin(encoded)
    with holding_interrupts():
        # Format 1 holds everything else, and more releases can read it.
        saved = {"format_version": STORE_VERSION if origin.two_way or origin.factors else 1, **plain(origin.to_dict())}
        if origin.factors:
            text = np.frombuffer(json.dumps([factor.labels for factor in origin.factors]).encode(), np.uint8)
            create_array(store.group, "labels", text.shape, min(len(text), _LABEL_BYTES), text.dtype, True)[:] = text
            saved["factors"] = [factor.name for factor in origin.factors]
        store.group.attrs[STORE_KEY] = saved
    return n, origin


class _Counted:
    """Passes on the rows' arrays under the names that a store gives them, and adds up the rows that were left out."""

    def __init__(self, stream: Iterable[Rows]) -> None:
        self.stream, self.n_dropped, self.reasons = stream, 0, Counter[tuple[str, str]]()

    def __iter__(self) -> Iterator[NamedArrays]:
        for rows in self.stream:
            self.n_dropped += rows.n_dropped
            self.reasons += rows.reasons
            yield {name: values for field, name in _ARRAYS.items() if (values := getattr(rows, field)) is not None}

    def origin(self, encoded: Encoded) -> Origin:
        weights, groups = (",".join(columns) or None for columns in (encoded.weights, encoded.groups))
        encoding, two_way = encoded.encoding.to_dict(), len(encoded.groupings) > 1
        factors = [term.factor() for term in encoded.absorbed]
        return Origin(weights, groups, encoding, self.n_dropped, self.reasons, encoded.notes, two_way, factors)
