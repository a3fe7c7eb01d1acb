"""Data that is already X and Y, in a pair, a Dataset or a zarr group, cut into partitions."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import dask
import numpy as np
from dask.delayed import Delayed

from mcqr_dist.data import pairs
from mcqr_dist.data.kinds import Given
from mcqr_dist.data.pairs import Array, Content, Foreign
from mcqr_dist.data.rows import (
    GROUPINGS,
    Origin,
    Piece,
    Policy,
    Rows,
    Source,
    checksum,
    column_names,
    group_codes,
    groupings,
    is_sparse,
    make_rows,
    require_aligned,
    row_ranges,
)
from mcqr_dist.data.streams import NamedArrays
from mcqr_dist.errors import InputError
from mcqr_dist.options import FitOptions, column_list, require_shape

_PROBED_ROWS = 64
_UNNAMED = ["(array)"]


class Holder(NamedTuple):
    """Something that holds an array X, and perhaps Y and others, by name."""

    given: Given
    name: str
    get: Callable[[str], object]
    has_y: bool
    converted: Origin | None = None  # what a converted store remembers of its table


def find_matrices(given: Given, by_formula: bool, needs_y: bool) -> Holder | None:
    """The holder of X and Y, or None if the data is a table. A formula would make a table of columns named so."""
    data, found = given.data, None
    if given.kind == "pair":
        found = Holder(given, "the arrays", {"X": data[0], "Y": data[1]}.get, data[1] is not None)
    elif given.kind == "dataset" and not by_formula and "X" in data and ("Y" in data or not needs_y):
        found = Holder(given, "the Dataset", partial(pairs.rows_first, data), "Y" in data)
    elif given.kind == "zarr":
        from mcqr_dist.data.stores import Member, Reopening, stored_origin

        store = Reopening(data)
        has_x, has_y = store.members.has("X"), store.members.has("Y")
        signs = (has_x and (has_y or not needs_y), has_x and len(store.members.shape("X")) > 1)
        if all(signs) if by_formula else any(signs):
            found = Holder(given, str(data), partial(Member, store), has_y, stored_origin(store.members))
    unusable = [name for name, value in given.reading.items() if value and name != "allow_missing_chunks"]
    if found and unusable:
        raise InputError(f"--{unusable[0]} says how to read a table from a file, so it does not apply to {found.name}.")
    return found


class Matrices:
    """Arrays with the same rows, checked against each other but not read. X and Y have columns."""

    def __init__(self, holder: Holder, given: Mapping[str, object], contents: Mapping[str, Content]) -> None:
        """`contents` names the arrays that need not hold numbers."""
        self.client = pairs.holding_client(given)
        with dask.config.set({"scheduler": self.client} if self.client else {}):
            pairs.require_same_order(given)
            allow = holder.given.reading["allow_missing_chunks"]
            adopted = {name: pairs.adopted(values, allow) for name, values in given.items()}
            self.arrays = {name: pairs.as_array(name, v, contents.get(name, "numbers")) for name, v in adopted.items()}
        self.labels = {name: pairs.labels(values) for name, values in adopted.items() if name in ("X", "Y")}
        self.n_rows = require_aligned({name: values.shape for name, values in self.arrays.items()}, holder.name)
        self.widths = {name: (*self.arrays[name].shape, 1)[1] for name in self.labels}
        self.stored = {name: values for name, values in self.arrays.items() if pairs.is_stored(values)}
        self.held = {name: v for name, v in self.arrays.items() if isinstance(v, np.ndarray) or is_sparse(v)}

    def pieces(self, load: Callable[[NamedArrays], object], width: int) -> list[Piece]:
        """Pieces that call `load` on runs of the arrays. `rows` is added to each, unless it is one of them."""
        x: Foreign = self.arrays["X"]
        ranges = row_ranges(self.n_rows, width, x.chunks[0] if "X" in self.stored else 1)
        lazy = {name: _blocks(v, ranges) for name, v in self.arrays.items() if dask.is_dask_collection(v)}
        pieces = []
        for number, (start, stop) in enumerate(ranges):
            run = {name: values[start:stop] for name, values in self.held.items()}
            read = partial(_read, load, start, stop, run, self.stored, list(lazy))
            pieces.append(Piece(read, tuple(blocks[number] for blocks in lazy.values())))
        return pieces


def _blocks(values: Foreign, ranges: list[tuple[int, int]]) -> Sequence[Delayed]:
    chunks = (tuple(stop - start for start, stop in ranges), *values.shape[1:])
    return values.rechunk(chunks, method="tasks").to_delayed().ravel()


def _read(
    load: Callable[[NamedArrays], object],
    start: int,
    stop: int,
    held: NamedArrays,
    stored: Mapping[str, Array],
    lazy: list[str],
    *computed: np.ndarray,
) -> object:
    run = held | {name: values[start:stop] for name, values in stored.items()} | dict(zip(lazy, computed, strict=True))
    return load({"rows": np.arange(start, stop)} | run)


def _probe(stored: Mapping[str, Array]) -> int:
    heads = [values[0 : min(_PROBED_ROWS, values.shape[0])].tolist() for values in stored.values()]
    return zlib.crc32(repr(heads).encode())


def matrix_source(holder: Holder, formula: str | None, options: FitOptions, policy: Policy) -> Source:
    origin, extras, groups = _companions(holder, formula, options)
    if holder.converted and not policy.labels:  # a classifier samples rows by their place in the store
        extras["rows"] = holder.get("rows")
    contents: dict[str, Content] = {key: "identifiers" for keys in groups for key in keys if isinstance(key, str)}
    contents["Y"] = "labels" if policy.labels else "numbers"
    opened = Matrices(holder, {"X": holder.get("X"), "Y": holder.get("Y"), **extras}, contents)
    p, d = opened.widths["X"], opened.widths["Y"]
    if policy.labels and origin.factors:
        raise InputError(f"{holder.name} was converted with absorbed effects, which the classifier cannot use.")
    if policy.labels and d != 1:
        raise InputError(f"Y has {d} columns ({holder.name}), but the classifier takes one column of labels.")
    if policy.labels and p == 0:
        raise InputError(f"X has no columns ({holder.name}), and the classifier needs at least one.")
    require_shape(p, d, policy.wide)
    covariates, responses = column_names(opened.labels["X"], p, "X"), pairs.response_names(opened.labels["Y"], d)
    if policy.labels and responses != opened.labels["Y"]:
        responses = ["Y" if holder.given.kind == "zarr" else "y"]
    in_memory = opened.held.keys() == opened.arrays.keys()
    can_change = not in_memory or any(isinstance(values, np.memmap) for values in opened.arrays.values())
    layout = _Layout(covariates + responses, groups, bool(holder.converted), policy, can_change)
    probe = partial(_probe, opened.stored) if opened.stored else None
    pieces = opened.pieces(layout.rows, d + (pairs.stored_width(opened.arrays["X"]) if policy.wide else p))
    return Source(holder.name, pieces, covariates, responses, opened.n_rows, in_memory, probe, origin, opened.client)


@dataclass(frozen=True)
class _Layout:
    """How a run of the arrays becomes `Rows`."""

    names: list[str]
    groupings: list[list[str | int]]  # the keys of each are arrays, or columns of X
    coded: bool  # whether a grouping's one array already holds its codes
    policy: Policy
    can_change: bool

    def rows(self, run: NamedArrays) -> Rows:
        x = run["X"] if run["X"].ndim == 2 else run["X"][:, None]
        for name, keys in zip(GROUPINGS, self.groupings, strict=False):
            columns = [run[key] if isinstance(key, str) else x[:, key] for key in keys]
            run = run | {name: columns[0] if self.coded else group_codes(*columns)}
        rows = make_rows(run, self.names, self.policy)
        return replace(rows, checksum=checksum(rows)) if self.can_change else rows


def _companions(
    holder: Holder, formula: str | None, options: FitOptions
) -> tuple[Origin, dict[str, object], list[list[str | int]]]:
    """The data's origin, the arrays that go with X and Y, and where the groups are, as `_Layout` has them."""
    if holder.converted:
        origin = _as_converted(holder.converted, holder.name, formula, options)
        coded = GROUPINGS[: 1 + origin.two_way] if origin.groups else ()
        held = [*["weights"] * bool(origin.weights), *["levels"] * bool(origin.factors), *coded]
        return origin, {name: holder.get(name) for name in held}, [[name] for name in coded]
    if formula is not None:
        raise InputError(f"A formula names the columns of a table, but X and Y are given ({holder.name}). Drop it.")
    extras, keys = dict[str, object](), list[list[str | int]]()
    weights, groups = (_names(holder, option, options) for option in ("weights", "groups"))
    if weights:
        extras["weights"] = options["weights"] if weights == _UNNAMED else holder.get(weights[0])
    if groups == _UNNAMED:
        given = options["groups"]
        arrays = given if isinstance(given, tuple) and len(given) == len(GROUPINGS) else [given]
        extras |= zip(GROUPINGS, arrays, strict=False)
        keys = [[name] for name in GROUPINGS[: len(arrays)]]
    elif groups:
        x: Foreign = holder.get("X")
        covariates = column_names(pairs.labels(x), (*x.shape, 1)[1], "X")
        for names in groupings(groups, lambda name: name in covariates or _holds(holder, name)):
            keys.append([covariates.index(name) if name in covariates else f"groups ({name})" for name in names])
            extras |= {f"groups ({name})": holder.get(name) for name in names if name not in covariates}
    return Origin(",".join(weights) or None, ",".join(groups) or None, two_way=len(keys) > 1), extras, keys


def _holds(holder: Holder, name: str) -> bool:
    try:
        holder.get(name)
    except InputError:
        return False
    return True


def _names(holder: Holder, option: str, options: Mapping[str, object]) -> list[str]:
    """The names in `weights` or `groups`. A store takes names, a pair arrays, and a Dataset either."""
    value, kind = options[option], holder.given.kind
    by_name = kind == "zarr" or (kind == "dataset" and isinstance(value, str))
    return column_list(option, value) if by_name or value is None else _UNNAMED


def _as_converted(stored: Origin, where: str, formula: str | None, options: FitOptions) -> Origin:
    """A converted store holds only what its conversion was asked for, and a fit uses that."""
    assert stored.encoding is not None
    for option, wanted, held in (
        ("formula", formula, stored.encoding["formula"]),
        ("weights", ",".join(column_list("weights", options["weights"])), stored.weights),
        ("groups", ",".join(column_list("groups", options["groups"])), stored.groups),
    ):
        if wanted and wanted.replace(" ", "") != (held or "").replace(" ", ""):
            was = f"with --{option} {held!r}" if held else f"without --{option}"
            raise InputError(f"{where} was converted {was}. Convert the table again with --{option} {wanted!r}.")
    return stored if options["serial"] is None else replace(stored, groups=None, two_way=False)
