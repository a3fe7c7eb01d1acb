"""`convert`: a table, encoded once into a store that every later fit reads in parallel."""

import warnings
from contextlib import ExitStack
from typing import Any, Unpack

from mcqr_dist.data.converting import write_store
from mcqr_dist.data.kinds import identify
from mcqr_dist.data.open import encode_table
from mcqr_dist.data.rows import too_few_rows
from mcqr_dist.errors import MCQRWarning
from mcqr_dist.files import PathLike, staged
from mcqr_dist.options import DataOptions, fit_options, require_known
from mcqr_dist.progress import Listener, silent


def convert(
    table: Any,
    out: PathLike,
    formula: str,
    *,
    progress: Listener = silent,
    **options: Unpack[DataOptions],
) -> dict[str, Any]:
    """Write a table's usable rows to a new zarr group as X and Y, with their source row numbers.

    A fit of the store uses its formula, weights and groups. Returns `n_rows`, `n_dropped`, `dropped`,
    `covariates` and `responses`, as a fit has them.
    """
    require_known(DataOptions, options, "A conversion's")
    model = fit_options(options)
    with ExitStack() as cleanup, staged(out, replace=False) as draft:
        _, encoded = encode_table(identify(table, model), formula, model, cleanup, progress)
        n_rows, origin = write_store(draft, encoded, encoded.rows())
        if n_rows == 0:
            raise too_few_rows(0, len(encoded.covariates), origin.n_dropped, origin.reasons)
    for note in origin.notes:
        warnings.warn(note, MCQRWarning, stacklevel=2)
    names = {"covariates": encoded.covariates, "responses": encoded.encoding.response_names}
    return {"n_rows": n_rows, "n_dropped": origin.n_dropped, "dropped": origin.to_dict()["dropped"], **names}
