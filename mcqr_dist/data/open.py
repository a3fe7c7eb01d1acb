"""Opening any data for a fit."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from mcqr_dist.data.kinds import Given, identify
from mcqr_dist.data.pairs import open_pair, rows_first
from mcqr_dist.data.rows import Source
from mcqr_dist.errors import InputError
from mcqr_dist.options import FitOptions, column_list
from mcqr_dist.progress import Listener

if TYPE_CHECKING:
    from mcqr_dist.data.formulas.applying import Encoded


def open_data(data: Any, formula: str | None, options: FitOptions, cleanup: ExitStack, listener: Listener) -> Source:
    """`cleanup` takes the temporary files, which the source needs for as long as it is used."""
    given = identify(data, options)
    if formula is None and given.kind == "pair":
        return open_pair(data[0], data[1], options["weights"], options["groups"])
    if formula is None and given.kind == "dataset" and {"X", "Y"} <= data.keys():
        extras = (
            rows_first(data, v, "the Dataset") if isinstance(v, str) else v
            for v in (options["weights"], options["groups"])
        )
        return open_pair(rows_first(data, "X", "the Dataset"), rows_first(data, "Y", "the Dataset"), *extras)
    if given.kind == "zarr":
        from mcqr_dist.data.stores import STORE_KEY, open_store

        if formula is None or STORE_KEY in given.data.open().attrs:
            return open_store(given.data, formula, options)
    from mcqr_dist.data.converting import table_source

    return table_source(*encode_table(given, formula, options, cleanup, listener), cleanup)


def encode_table(
    given: Given, formula: str | None, options: FitOptions, cleanup: ExitStack, listener: Listener
) -> tuple[str, "Encoded"]:
    """The table's name, and the table under the formula."""
    from mcqr_dist.data.formulas.applying import Encoded
    from mcqr_dist.data.formulas.syntax import parse_formula
    from mcqr_dist.data.tables.opening import open_table

    if formula is None:
        columns = ", ".join(open_table(given, []).columns[:30])
        raise InputError(
            f'A table needs a formula, such as --formula "y1 + y2 ~ x1 + C(g)". Its columns are {columns}.'
        )
    weights, groups = column_list("weights", options["weights"]), column_list("groups", options["groups"])
    table = open_table(given, parse_formula(formula).columns() + weights + groups)
    return table.name, Encoded(table, formula, weights, groups, cleanup, listener)
