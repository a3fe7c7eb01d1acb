"""Opening any data, to learn from or to predict for."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data import blocks, pairs
from mcqr_dist.data.kinds import Given, identify
from mcqr_dist.data.streams import ahead
from mcqr_dist.minimax.model import Model
from mcqr_dist.minimax.sources import Source, covariate_rows, open_arrays, open_store
from mcqr_dist.progress import Listener

Runs = Iterator[tuple[Integers, Floats]]  # rows' positions, and their covariates


def open_labelled(
    data: Any, formula: str | None, allow_missing_chunks: bool, cleanup: ExitStack, listener: Listener
) -> Source:
    given = identify(data, {"allow_missing_chunks": allow_missing_chunks})
    if formula is None and given.kind == "pair":
        return open_arrays(*data)
    if formula is None and given.kind == "dataset" and {"X", "Y"} <= data.keys():
        return open_arrays(*(pairs.rows_first(data, name, "the Dataset") for name in "XY"))
    if formula is None and _is_store(given):
        return open_store(given.data)
    from mcqr_dist.minimax.tables import open_labelled_table

    return open_labelled_table(given, formula, cleanup, listener)


def new_rows(data: Any, model: Model, allow_missing_chunks: bool) -> Runs:
    """The model's covariates in any data, a run of rows at a time."""
    is_array = hasattr(data, "shape") and not hasattr(data, "columns")
    if (
        model.encoding
        and not is_array
        and not _is_store(given := identify(data, {"allow_missing_chunks": allow_missing_chunks}))
    ):
        from mcqr_dist.minimax.tables import table_covariates

        return table_covariates(given, model.encoding)

    def read(load: Callable[[], blocks.Block]) -> tuple[Integers, Floats]:
        block = load()
        return block.index, covariate_rows(model.covariates, block.index[0] if len(block.index) else 0, block.x)

    wanted = blocks.Model(model.covariates, [], model.encoding)
    return ahead(read, blocks.open_blocks(data, wanted, False, {"allow_missing_chunks": allow_missing_chunks}))


def _is_store(given: Given) -> bool:
    """Whether this is a zarr group with an array X, and not a group of named columns."""
    if given.kind != "zarr":
        return False
    from mcqr_dist.data.members import Members

    members = Members(given.data)
    return members.has("X") and (members.has("Y") or len(members.shape("X")) > 1 or members.names() == ["X"])
