"""Any data as a stream of X and Y for a model that is already fitted. Incomplete rows stay in, as NaN."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.kinds import Given, identify
from mcqr_dist.data.pairs import as_array, cut, labels, rows_first
from mcqr_dist.data.rows import as_floats, column_names, require_aligned, require_numbers, row_ranges
from mcqr_dist.errors import InputError
from mcqr_dist.options import ReadOptions

if TYPE_CHECKING:
    from mcqr_dist.data.tables.batches import Batch


class Model(NamedTuple):
    covariates: list[str]
    responses: list[str]
    encoding: dict[str, Any] | None


@dataclass(frozen=True)
class Block:
    index: Integers
    x: Floats
    y: Floats | None  # None if the data has no responses
    values: Callable[[int], dict[str, Any]]  # a row's original values, by its position in the block


Loads = Iterator[Callable[[], Block]]


def open_blocks(data: Any, model: Model, responses: bool | None, reading: ReadOptions) -> Loads:
    """`responses` is True if they are required, False if they are not wanted, and None to take them if present."""
    is_array = np.ndim(data[:1]) < 3 if isinstance(data, list) else hasattr(data, "shape")
    if is_array and not hasattr(data, "columns"):
        data = (data, None)
    given = identify(data, reading)
    if given.kind == "dataset" and model.encoding is None and "X" in data:
        given = Given(
            "pair", [rows_first(data, name, "the Dataset") if name in data else None for name in "XY"], reading
        )
    elif given.kind == "frame" and model.encoding is None and labels(data) is None:
        given = Given("pair", (data, None), reading)
    if given.kind == "pair":
        return _from_pair(given.data[0], None if responses is False else given.data[1], model, responses)
    if given.kind == "zarr":
        from mcqr_dist.data.members import Members

        members = Members(given.data)
        if members.has("X") and (model.encoding is None or len(members.shape("X")) > 1):
            return _from_store(members, model, responses)
    return _from_table(given, model, responses)


def _order(found: Any, shape: tuple[int, ...], wanted: list[str], letter: str) -> Any:
    """Where an array holds the model's columns: by name if both have names, and otherwise by position."""
    names = column_names(found, (*shape, 1)[1], letter)
    if set(wanted) <= set(names):
        return slice(None) if names == wanted else [names.index(name) for name in wanted]
    unnamed = any(given == column_names(None, len(given), letter) for given in (names, wanted))
    if not unnamed or len(names) != len(wanted):
        raise InputError(
            f"{letter} has the columns {', '.join(names[:20])}, but the fit needs {', '.join(wanted[:20])}."
        )
    return slice(None)


def _block(model: Model, orders: dict[str, Any], start: int, X: Any, Y: Any = None, rows: Any = None) -> Block:
    x, y = (
        None if values is None else as_floats(values).reshape(len(values), (*values.shape, 1)[1])[:, orders[name]]
        for name, values in (("X", X), ("Y", Y))
    )
    assert x is not None

    def values(at: int) -> dict[str, Any]:
        responses = {} if y is None else dict(zip(model.responses, y[at].tolist(), strict=True))
        return responses | dict(zip(model.covariates, x[at].tolist(), strict=True))

    return Block(np.arange(start, start + len(x)) if rows is None else rows, x, y, values)


def _from_pair(x: Any, y: Any, model: Model, responses: bool | None) -> Loads:
    import dask

    if y is None and responses:
        raise InputError("This needs the responses too: give a pair (X, Y).")
    given = {"X": (x, model.covariates)} | ({} if y is None else {"Y": (y, model.responses)})
    arrays = {name: as_array(name, values) for name, (values, _) in given.items()}
    require_aligned({name: values.shape for name, values in arrays.items()}, "the arrays")
    orders = {
        name: _order(labels(values), arrays[name].shape, wanted, name) for name, (values, wanted) in given.items()
    }
    for load, inputs in cut(partial(_block, model, orders), arrays, len(model.covariates))[0]:
        yield partial(load, *dask.compute(*inputs))


def _from_store(members: Any, model: Model, responses: bool | None) -> Loads:
    from mcqr_dist.data.stores import Arrays, stored_origin

    location, converted = members.location, stored_origin(members)
    if converted and model.encoding and converted.encoding != model.encoding:
        raise InputError(
            f"{location} was converted with another formula, other levels or other constants than the fit has. "
            "Give the table itself."
        )
    wanted = {"X": model.covariates} | (
        {"Y": model.responses} if responses or (responses is None and members.has("Y")) else {}
    )
    shapes = {name: members.shape(name) for name in [*wanted, *["rows"] * bool(converted)]}
    n = require_aligned(shapes, str(location))
    for name in wanted:
        require_numbers(members.dtype(name), f"{name} in {location}")
    orders = {name: _order(members.labels(name), shapes[name], names, name) for name, names in wanted.items()}
    arrays = Arrays(location, shapes)

    def load(start: int, stop: int) -> Block:
        return _block(model, orders, start, **arrays.read(start, stop))

    return (partial(load, *span) for span in row_ranges(n, len(model.covariates), members.chunk_rows("X")))


def _from_table(given: Given, model: Model, responses: bool | None) -> Loads:
    from mcqr_dist.data.formulas.applying import split
    from mcqr_dist.data.formulas.encoding import Encoding
    from mcqr_dist.data.tables.batches import scan
    from mcqr_dist.data.tables.opening import open_table
    from mcqr_dist.data.tables.table import matching

    encoding = (
        Encoding.of_columns(model.responses, model.covariates)
        if model.encoding is None
        else Encoding.from_dict(model.encoding)
    )
    x_uses, y_uses = encoding.uses(encoding.predictors), encoding.uses(encoding.responses)
    table = open_table(given, [column for column, _ in x_uses + y_uses])
    if responses is None:
        responses = all(matching(column, table.columns) for column, _ in y_uses)

    def load(batch: "Batch") -> Block:
        index = np.arange(batch.start, batch.start + batch.size)
        return Block(index, encoding.x(batch, strict=True), encoding.y(batch) if responses else None, batch.row)

    for whole in scan(table, list(dict.fromkeys(y_uses * responses + x_uses))):
        yield from (partial(load, batch) for batch in split(whole, len(model.covariates)))
