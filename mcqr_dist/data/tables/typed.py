"""Tables whose columns have types: Parquet, DataFrames, xarray Datasets and zarr groups of named arrays."""

import re
from collections.abc import Iterator
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa

from mcqr_dist.data.tables.table import BATCH_ROWS, Table
from mcqr_dist.errors import InputError


def open_parquet(url: str) -> Table:
    import pyarrow.dataset

    def unreadable(error: Exception) -> InputError:
        return InputError(f"{url} is not a zarr group, and cannot be read as Parquet: {error}")

    filesystem, path = fsspec.url_to_fs(url)
    try:
        dataset = pyarrow.dataset.dataset(path, filesystem=filesystem, format="parquet", partitioning="hive")
    except (pa.ArrowException, OSError) as error:
        raise unreadable(error) from error
    if not dataset.files:
        raise InputError(f"{url} is neither a zarr group nor a folder with Parquet files.")

    def in_number_order(fragment: Any) -> list[Any]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", fragment.path)]

    def read(names: list[str]) -> Iterator[dict[str, pa.Array]]:
        try:
            for fragment in sorted(dataset.get_fragments(), key=in_number_order):
                # A later file may store a column in another type, which the first file's must not be forced on.
                own = fragment.physical_schema
                schema = pa.schema(own.field(f.name) if f.name in own.names else f for f in dataset.schema)
                for batch in fragment.to_batches(schema, names, batch_size=BATCH_ROWS, batch_readahead=2):
                    yield dict(zip(names, batch.columns, strict=True))
        except (pa.ArrowException, OSError) as error:
            raise unreadable(error) from error

    return Table(url, dataset.schema.names, read)


def open_frame(frame: Any) -> Table:
    """A pandas or Dask DataFrame."""
    labels = {str(label): label for label in frame.columns}
    lazy = hasattr(frame, "to_delayed")

    def read(names: list[str]) -> Iterator[dict[str, pa.Array]]:
        chosen = frame[[labels[name] for name in names]]
        for part in (piece.compute() for piece in chosen.to_delayed()) if lazy else [chosen]:
            for start in range(0, len(part), BATCH_ROWS):
                yield {name: arrow(part[labels[name]].iloc[start : start + BATCH_ROWS]) for name in names}

    return Table("the DataFrame", [str(label) for label in frame.columns], read, costly=lazy)


def open_dataset(dataset: Any, name: str = "the Dataset") -> Table:
    """An xarray Dataset. Variables with several dimensions give a row for each combination of them."""

    def read(names: list[str]) -> Iterator[dict[str, pa.Array]]:
        variables = [dataset[column].variable for column in names]
        sizes = {
            dim: size for variable in sorted(variables, key=lambda v: -v.ndim) for dim, size in variable.sizes.items()
        }
        if not sizes or len(sizes) > max(variable.ndim for variable in variables):
            raise InputError(f"In {name}, {', '.join(names)} do not lie along the same dimensions.")
        first, *others = sizes
        step = max(1, 4 * BATCH_ROWS // max(1, int(np.prod([sizes[dim] for dim in others]))))
        for start in range(0, sizes[first], step):
            shape = sizes | {first: min(step, sizes[first] - start)}
            runs = (v.isel({first: slice(start, start + step)}, missing_dims="ignore") for v in variables)
            yield {column: arrow(run.set_dims(shape).values.ravel()) for column, run in zip(names, runs, strict=True)}

    return Table(name, [str(column) for column in dataset.variables], read)


def arrow(values: Any) -> pa.Array:
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError):  # objects of mixed types
        import pandas as pd

        array = pa.array([None if pd.isna(value) is True else str(value) for value in values], pa.string())
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
