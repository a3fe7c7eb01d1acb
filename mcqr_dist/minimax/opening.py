"""Opening any data, to learn from or to predict for."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data import pairs
from mcqr_dist.data.kinds import Given, identify
from mcqr_dist.data.rows import column_names, require_aligned, require_numbers, row_ranges
from mcqr_dist.data.streams import ahead
from mcqr_dist.errors import InputError
from mcqr_dist.minimax.model import Model
from mcqr_dist.minimax.sources import Source, covariate_rows, open_arrays, open_store
from mcqr_dist.progress import Listener

if TYPE_CHECKING:
    from mcqr_dist.data.location import Location

Runs = Iterator[tuple[Integers, Floats]]  # rows' positions, and their covariates


def open_labelled(
    data: Any, formula: str | None, allow_missing_chunks: bool, cleanup: ExitStack, listener: Listener
) -> Source:
    given = identify(data, allow_missing_chunks)
    if formula is None and given.kind == "pair":
        return open_arrays(*data)
    if formula is None and given.kind == "dataset" and {"X", "Y"} <= data.keys():
        return open_arrays(*(pairs.rows_first(data, name, "the Dataset") for name in "XY"))
    if formula is None and _is_store(given):
        return open_store(given.data)
    from mcqr_dist.minimax.tables import open_labelled_table

    return open_labelled_table(given, formula, cleanup, listener)


def new_rows(data: Any, model: Model, allow_missing_chunks: bool) -> Runs:
    """The model's covariates in a table or a store, a run of rows at a time."""
    given = identify(data, allow_missing_chunks)
    if given.kind == "dataset" and "X" in data and data["X"].ndim == 2:
        x = pairs.rows_first(data, "X", "the Dataset")
        _require_columns(model, x.shape, pairs.labels(x), "the Dataset")
        return array_rows(pairs.as_array("X", x), model)
    if _is_store(given):
        return _store_rows(given.data, model)
    from mcqr_dist.minimax.tables import table_covariates

    runs = table_covariates(given, model.covariates, model.encoding)
    return ((np.arange(start, start + len(x)), x) for start, x in runs)


def array_rows(x: Any, model: Model) -> Runs:
    for start, stop in row_ranges(len(x), len(model.covariates) + len(model.classes)):
        yield np.arange(start, stop), covariate_rows(model.covariates, start, x[start:stop])


def _is_store(given: Given) -> bool:
    """Whether this is a zarr group with an array X, and not a group of named columns."""
    if given.kind != "zarr":
        return False
    from mcqr_dist.data.members import Members

    members = Members(given.data)
    return members.has("X") and (members.has("Y") or len(members.shape("X")) > 1 or members.names() == ["X"])


def _store_rows(location: "Location", model: Model) -> Runs:
    from mcqr_dist.data.members import Members
    from mcqr_dist.data.stores import read_block, stored_origin

    members = Members(location)
    origin = stored_origin(members)
    shapes = {name: members.shape(name) for name in ["X", *["rows"] * bool(origin)]}
    n = require_aligned(shapes, str(location))
    require_numbers(members.dtype("X"), f"X in {location}")
    _require_columns(model, shapes["X"], members.labels("X"), str(location))
    if origin and origin.encoding and model.encoding and _learnt(origin.encoding) != _learnt(model.encoding):
        raise InputError(f"{location} was converted with other levels or constants than the model's. Give its table.")

    def read(span: tuple[int, int]) -> tuple[Integers, Floats]:
        blocks = read_block(location, shapes, *span)
        return blocks.get("rows", np.arange(*span)), covariate_rows(model.covariates, span[0], blocks["X"])

    return ahead(read, row_ranges(n, len(model.covariates) + len(model.classes), members.chunk_rows("X")))


def _learnt(encoding: dict[str, Any]) -> list[Any]:
    return [(variable["levels"], variable["learnt"]) for variable in encoding["variables"][1:]]


def _require_columns(model: Model, shape: tuple[int, ...], names: Any, where: str) -> None:
    if (p := (*shape, 1)[1]) != len(model.covariates):
        raise InputError(f"X in {where} has {p:,} columns, but the model has {len(model.covariates):,} covariates.")
    if names is not None and model.is_named:
        for given, wanted in zip(column_names(names, p, "X"), model.covariates, strict=True):
            if given != wanted:
                raise InputError(f"X in {where} has the column {given!r} where the model has {wanted!r}.")
