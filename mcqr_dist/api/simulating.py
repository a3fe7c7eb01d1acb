"""`simulate`: the paper's data, written to a store of any size."""

import shutil
from functools import partial

import zarr

from mcqr_dist.arrays import Floats
from mcqr_dist.data.rows import column_names
from mcqr_dist.data.simulation import Design
from mcqr_dist.data.writing import chunk_rows, create_array
from mcqr_dist.errors import InputError
from mcqr_dist.execution.partitions import Partitions
from mcqr_dist.execution.runner import Runner
from mcqr_dist.files import PathLike, staged
from mcqr_dist.options import require_count
from mcqr_dist.progress import Listener, Progress, silent

_CHUNKS_PER_REPORT = 32


def simulate(
    out: PathLike,
    *,
    rows: int,
    covariates: int = 7,
    responses: int = 2,
    noise: str = "t2",
    contamination: float | None = None,
    seed: int = 0,
    progress: Listener = silent,
) -> Floats:
    """Write X (rows, covariates) and Y (rows, responses) to a new zarr group, and return the true slopes.

    The group's `coef` attribute holds them too. `contamination` is the outliers' share in the two mixtures.
    """
    require_count("rows", rows, 1)
    design = Design(covariates, responses, noise, contamination, seed)
    size = chunk_rows(rows, covariates + responses)
    with staged(out, replace=False) as draft:
        if (needed := 8 * rows * (covariates + responses)) > (free := shutil.disk_usage(draft.parent).free):
            raise InputError(
                f"{rows:,} rows need {needed / 1e9:,.1f} GB, but {draft.parent} has {free / 1e9:,.1f} GB free."
            )
        group = zarr.create_group(draft, attributes={"coef": design.coef.tolist(), "noise": noise, "seed": int(seed)})
        x, y = (
            create_array(group, name, (rows, width), size, columns=column_names(None, width, name))
            for name, width in (("X", covariates), ("Y", responses))
        )

        def write(start: int) -> None:
            stop = min(start + size, rows)
            x[start:stop], y[start:stop] = design.draw(stop - start, start // size)

        for first in range(0, rows, size * _CHUNKS_PER_REPORT):
            last = min(first + size * _CHUNKS_PER_REPORT, rows)
            Partitions.of(Runner(), [(partial(write, start), ()) for start in range(first, last, size)]).collect()
            progress(Progress("rows written", last, rows))
    return design.coef
