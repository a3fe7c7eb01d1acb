"""`simulate`: the paper's data, written to a store of any size."""

import shutil
from collections.abc import Iterator

import zarr

from mcqr_dist.arrays import Floats
from mcqr_dist.data.rows import column_names
from mcqr_dist.data.simulation import Design
from mcqr_dist.data.streams import ahead
from mcqr_dist.data.writing import chunk_rows, create_array, holding_interrupts
from mcqr_dist.errors import InputError
from mcqr_dist.execution.threads import single_blas_thread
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
    """Write the paper's simulated data to a new zarr group.

    Parameters
    ----------
    out : path
        The group, which must not exist yet. It gets arrays X (rows, covariates) and Y (rows, responses).
    rows, covariates, responses : int
        The sizes.
    noise : str
        The law of the noise. docs/reference.md lists them.
    contamination : float, optional
        The outliers' share in the two mixtures.
    seed : int
        The same seed and sizes give the same store.
    progress : callable, optional
        Called with a `Progress` now and then.

    Returns
    -------
    ndarray of shape (responses, covariates)
        The true slopes, which the group's `coef` attribute holds too.
    """
    require_count("rows", rows, 1)
    design = Design(covariates, responses, noise, contamination, seed)
    size = chunk_rows(rows, covariates + responses)
    with staged(out, replace=False) as draft, holding_interrupts() as stop_if_interrupted:
        if (needed := 8 * rows * (covariates + responses)) > (free := shutil.disk_usage(draft.parent).free):
            raise InputError(
                f"{rows:,} rows need {needed / 1e9:,.1f} GB, but {draft.parent} has {free / 1e9:,.1f} GB free."
            )
        group = zarr.create_group(draft, attributes={"coef": design.coef.tolist(), "noise": noise, "seed": int(seed)})
        x, y = (
            create_array(group, name, (rows, width), size, columns=column_names(None, width, name))
            for name, width in (("X", covariates), ("Y", responses))
        )

        def write(start: int) -> int:
            stop = min(start + size, rows)
            x[start:stop], y[start:stop] = design.draw(stop - start, start // size)
            return stop

        def starts() -> Iterator[int]:
            for start in range(0, rows, size):
                stop_if_interrupted()
                if start and start % (size * _CHUNKS_PER_REPORT) == 0:
                    progress(Progress("rows written", start, rows))
                yield start

        with single_blas_thread():
            progress(Progress("rows written", max(ahead(write, starts())), rows))
    return design.coef
