"""Any data as a stream of X and Y for a model that is already fitted. Incomplete rows stay in, as NaN."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import dask
import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.factors import FactorEffects
from mcqr_dist.data.kinds import Given, identify, is_array
from mcqr_dist.data.matrices import Holder, Matrices, find_matrices
from mcqr_dist.data.pairs import column_order
from mcqr_dist.data.rows import as_matrix
from mcqr_dist.data.streams import NamedArrays
from mcqr_dist.errors import InputError
from mcqr_dist.options import ReadOptions
from mcqr_dist.saved import SavedEncoding

if TYPE_CHECKING:
    from mcqr_dist.data.tables.batches import Batch


class ModelColumns(NamedTuple):
    covariates: list[str]
    responses: list[str]
    encoding: SavedEncoding | None
    among: list[str] | None = None  # all the columns of X, if the covariates were selected from them
    factors: Sequence[FactorEffects] = ()  # those that were absorbed


@dataclass(frozen=True)
class Block:
    index: Integers
    x: Floats
    y: Floats | None  # None if the data has no responses
    values: Callable[[int], dict[str, str | float | None]]  # a row's original values, by its position in the block
    # For some positions, the columns that X is made of, as numbers or labels, and the argument of each spline.
    variables: Callable[[Integers], NamedArrays]
    effects: Floats | None = None  # (n, d): the sum of each row's absorbed effects, or NaN if the fit lacks one


Loads = Iterator[Callable[[], Block]]


def open_blocks(data: object, model: ModelColumns, responses: bool | None, reading: ReadOptions) -> Loads:
    """`responses` is True if they are required, False if they are not wanted, and None to take them if present."""
    given = identify((data, None) if is_array(data) or _is_numbered_frame(data, model) else data, reading)
    if holder := find_matrices(given, by_formula=model.encoding is not None, needs_y=False):
        return _from_matrices(holder, model, holder.has_y if responses is None else responses)
    return _from_table(given, model, responses)


def _is_numbered_frame(data: object, model: ModelColumns) -> bool:
    """Whether a frame stands for X alone, because its columns have numbers that are not the model's names."""
    if model.encoding is not None or not (hasattr(data, "iloc") and hasattr(data, "columns")):
        return False
    has_text_names = all(isinstance(name, str) for name in data.columns)
    return not (has_text_names or {*model.covariates} <= {*map(str, data.columns)})


def _encodes(stored: SavedEncoding | None, wanted: SavedEncoding) -> bool:
    """Whether a converted store holds a fit's covariates, of which the fit may have dropped some."""
    if stored is None or stored | {"covariates": []} != wanted | {"covariates": []}:
        return False
    held = {covariate["name"]: covariate for covariate in stored["covariates"]}
    return all(held.get(covariate["name"]) == covariate for covariate in wanted["covariates"])


def _from_matrices(holder: Holder, model: ModelColumns, responses: bool) -> Loads:
    if responses and not holder.has_y:
        raise InputError(f"This needs the responses too, but there is no Y in {holder.name}. Give both X and Y.")
    if holder.converted and model.encoding and not _encodes(holder.converted.encoding, model.encoding):
        raise InputError(
            f"{holder.name} was converted with another formula, other levels or other constants than the fit has. "
            "Give the table itself."
        )
    if model.factors and not holder.converted:
        raise InputError(f"The fit has absorbed effects, but there are no levels in {holder.name}. Give a table.")
    stored = holder.converted.factors if holder.converted and model.factors else []
    finders = [effects.finder(factor.labels) for effects, factor in zip(model.factors, stored, strict=True)]
    extras = ["rows"] * bool(holder.converted) + ["levels"] * bool(finders)
    wanted = {"X": model.covariates} | ({"Y": model.responses} if responses else {})
    opened = Matrices(holder, {name: holder.get(name) for name in [*wanted, *extras]}, {})
    among = {"X": model.among, "Y": None}
    orders = {key: column_order(opened.labels[key], opened.widths[key], wanted[key], key, among[key]) for key in wanted}

    def block(run: NamedArrays) -> Block:
        x, y = as_matrix(run["X"])[:, orders["X"]], as_matrix(run["Y"])[:, orders["Y"]] if responses else None

        def values(at: int) -> dict[str, str | float | None]:
            found: dict[str, str | float | None] = (
                {} if y is None else dict(zip(model.responses, y[at].tolist(), strict=True))
            )
            return found | dict(zip(model.covariates, x[at].tolist(), strict=True))

        def variables(at: Integers) -> NamedArrays:
            return dict(zip(model.covariates, x[at].T, strict=True))

        effects = [find(run["levels"][:, at], run["rows"]) for at, find in enumerate(finders)]
        return Block(run["rows"], x, y, values, variables, np.sum(effects, axis=0) if effects else None)

    for load, inputs in opened.pieces(block, opened.widths["X"]):
        yield partial(load, *dask.compute(*inputs, scheduler=opened.client))


def _from_table(given: Given, model: ModelColumns, responses: bool | None) -> Loads:
    from mcqr_dist.data.formulas.applying import covariates_with_gaps, split
    from mcqr_dist.data.formulas.encoding import Encoding
    from mcqr_dist.data.formulas.levels import AbsorbedTerm
    from mcqr_dist.data.formulas.syntax import parse_formula
    from mcqr_dist.data.tables.batches import scan
    from mcqr_dist.data.tables.cells import Labels
    from mcqr_dist.data.tables.opening import open_table
    from mcqr_dist.data.tables.table import matching

    encoding = (
        Encoding.of_columns(model.responses, model.covariates)
        if model.encoding is None
        else Encoding.from_dict(model.encoding)
    )
    x_uses, y_uses = encoding.uses(encoding.predictors), encoding.uses(encoding.responses)
    absorbed = [*map(AbsorbedTerm, parse_formula(encoding.formula).factors)] if model.factors else []
    level_uses = [use for term in absorbed for use in term.uses()]
    table = open_table(given, [column for column, _ in x_uses + y_uses + level_uses])
    if responses is None:
        responses = all(matching(column, table.columns) for column, _ in y_uses)

    def load(batch: "Batch") -> Block:
        index = np.arange(batch.start, batch.start + batch.size)
        x, y = covariates_with_gaps(encoding, batch), encoding.y(batch) if responses else None
        levels = zip(model.factors, (term.labels(batch) for term in absorbed), strict=True)
        effects = [factor.finder(labels.names)(labels.codes, index) for factor, labels in levels]
        return Block(index, x, y, batch.row, partial(variables, batch), np.sum(effects, axis=0) if effects else None)

    def variables(batch: "Batch", at: Integers) -> NamedArrays:
        found = {column: batch.values[column, how] for column, how in x_uses}
        for variable in encoding.variables:
            if variable.expression.root.operation in ("bs", "cr"):
                found[variable.text] = variable.expression.root.inputs[0].value(batch)
        return {
            name: np.array([*values.names, ""], object)[values.codes[at]] if isinstance(values, Labels) else values[at]
            for name, values in found.items()
        }

    # A model without covariates still needs some column, to count the rows by.
    uses = list(dict.fromkeys(y_uses * responses + x_uses + level_uses)) or [(table.columns[0], "labels")]
    for whole in scan(table, uses):
        yield from (partial(load, batch) for batch in split(whole, len(model.covariates)))
