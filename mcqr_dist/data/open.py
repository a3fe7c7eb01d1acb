"""Opening any data to learn from."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from mcqr_dist.data.kinds import Given, identify
from mcqr_dist.data.matrices import find_matrices, matrix_source
from mcqr_dist.data.rows import REGRESSION, Policy, Source
from mcqr_dist.errors import InputError
from mcqr_dist.options import DataOptions, FitOptions, column_list
from mcqr_dist.progress import Listener

if TYPE_CHECKING:
    from mcqr_dist.data.formulas.applying import Encoded

_DEFAULT_LABEL = "label"


def open_data(
    data: object,
    formula: str | None,
    options: FitOptions,
    cleanup: ExitStack,
    listener: Listener,
    policy: Policy = REGRESSION,
) -> Source:
    """`cleanup` takes the temporary files, which the source needs for as long as it is used."""
    given = identify(data, options)
    if holder := find_matrices(given, by_formula=formula is not None, needs_y=True):
        return matrix_source(holder, formula, options, policy)
    from mcqr_dist.data.converting import table_source

    return table_source(encode_table(given, formula, options, cleanup, listener, policy), cleanup)


def encode_table(
    given: Given,
    formula: str | None,
    options: DataOptions,
    cleanup: ExitStack,
    listener: Listener,
    policy: Policy,
) -> "Encoded":
    from mcqr_dist.data.formulas.applying import Encoded
    from mcqr_dist.data.formulas.syntax import parse_formula
    from mcqr_dist.data.tables.opening import open_table
    from mcqr_dist.data.tables.table import matching, quoted

    weights, groups = column_list("weights", options["weights"]), column_list("groups", options["groups"])
    responses = [_DEFAULT_LABEL] if policy.labels else []
    named = weights + groups + [part.strip() for name in groups if "+" in name for part in name.split("+")]
    table = open_table(given, responses if formula is None else parse_formula(formula).columns() + named)
    if formula is None:
        if not (policy.labels and matching(_DEFAULT_LABEL, table.columns)):
            lacking = f" with no column named {_DEFAULT_LABEL}" if policy.labels else ""
            example = "kind ~ x + C(g)" if policy.labels else "y1 + y2 ~ x1 + C(g)"
            raise InputError(
                f'A table{lacking} needs a formula, such as --formula "{example}". '
                f"Its columns are {', '.join(table.columns[:30])}."
            )
        formula = f"{quoted(table.find(_DEFAULT_LABEL))} ~ ."
    return Encoded(table, formula, weights, groups, policy, cleanup, listener)
