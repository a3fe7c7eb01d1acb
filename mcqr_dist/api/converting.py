"""`convert`: a table, encoded once into a store that every later fit reads in parallel."""

import warnings
from contextlib import ExitStack
from typing import TypedDict, Unpack

from mcqr_dist.data.converting import write_store
from mcqr_dist.data.kinds import identify
from mcqr_dist.data.open import encode_table
from mcqr_dist.data.rows import SELECTION, too_few_rows
from mcqr_dist.errors import MCQRWarning
from mcqr_dist.files import PathLike, guard_output, staged
from mcqr_dist.options import DataOptions, fit_options, require_known
from mcqr_dist.progress import Listener, silent
from mcqr_dist.saved import LeftOut


class Conversion(TypedDict):
    """What went into a store. Each key means what it does in a fit."""

    n_rows: int
    n_dropped: int
    dropped: list[LeftOut]
    covariates: list[str]
    responses: list[str]


def convert(
    table: object,
    out: PathLike,
    formula: str,
    *,
    progress: Listener = silent,
    **options: Unpack[DataOptions],
) -> Conversion:
    """Write a table's usable rows to a new zarr group as X and Y, with their source row numbers.

    Parameters
    ----------
    table : path, URL, DataFrame, Arrow table, xarray Dataset or zarr group of named columns
    out : path
        The new store. It appears whole or not at all, and an existing path is never replaced.
    formula : str
        Such as "y1 + y2 ~ x + C(g)".
    progress : callable
        Called with a `Progress` after each run of rows.
    **options
        `weights`, `groups` and the reading options, as for `fit`. A fit of the store uses its formula, weights and
        groups.

    Returns
    -------
    dict
        `n_rows`, `n_dropped`, `dropped`, `covariates` and `responses`, as a fit has them.
    """
    guard_output(out, "store", table)
    require_known(DataOptions, options, "A conversion's")
    model = fit_options(options)
    with ExitStack() as cleanup, staged(out, replace=False) as draft:
        encoded = encode_table(identify(table, model), formula, model, cleanup, progress, SELECTION)
        n_rows, origin = write_store(draft, encoded, encoded.rows())
        if n_rows == 0:
            raise too_few_rows(0, len(encoded.covariates), origin.n_dropped, origin.reasons)
    for note in origin.notes:
        warnings.warn(note, MCQRWarning, stacklevel=2)
    return Conversion(
        n_rows=n_rows,
        n_dropped=origin.n_dropped,
        dropped=origin.to_dict()["dropped"],
        covariates=encoded.covariates,
        responses=encoded.responses,
    )
