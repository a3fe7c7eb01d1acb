"""Tables whose columns have types: Parquet, Stata, DataFrames, Arrow streams and xarray Datasets."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from mcqr_dist.data import storage
from mcqr_dist.data.tables.table import BATCH_ROWS, Run, Table
from mcqr_dist.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    import xarray

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


def open_parquet(url: str) -> Table:
    """A file, or a folder of them. Hive's folders, named column=value, give columns that the files may lack."""
    import pyarrow.parquet

    failure, local = f"{url} is not a zarr group, and cannot be read as Parquet", "://" not in url
    with storage.reading(failure):
        filesystem, root = storage.filesystem_at(url)
        paths = (_local_files if local else filesystem.find)(root) if filesystem.isdir(root) else [root]
    inner = {path: path.removeprefix(root.rstrip("/")) for path in paths}
    files = sorted((path for path in paths if not re.search(r"/\.|/_[^/=]*(/|$)|/$", inner[path])), key=_number_order)
    if not files:
        raise InputError(f"{url} is neither a zarr group nor a folder with Parquet files.")

    @contextmanager
    def opened(path: str) -> Iterator[pyarrow.parquet.ParquetFile]:
        # A remote file is a Python object, which Arrow's threads must never hold: that can abort or hang at exit.
        with (
            storage.reading(failure if path == root else f"{path} cannot be read as Parquet"),
            pa.OSFile(path) if local else filesystem.open(path, "rb") as file,
        ):
            yield pyarrow.parquet.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)

    def read(names: list[str]) -> Iterator[Run]:
        for path in files:
            keys = _partition_keys(inner[path])
            with opened(path) as file:
                held = [name for name in names if name in file.schema_arrow.names]
                for batch in file.iter_batches(BATCH_ROWS, columns=held, use_threads=local):
                    absent = {n: pa.repeat(pa.scalar(keys.get(n), pa.string()), len(batch)) for n in {*names} - {*held}}
                    yield absent | _run(batch, held)

    with opened(files[0]) as first:
        table = _described(url, first.schema_arrow, read)
    added = [key for key in _partition_keys(inner[files[0]]) if key not in table.columns + table.indexes]
    return replace(table, columns=table.columns + added)


def _local_files(folder: str) -> list[str]:
    """Arrow follows links to folders, and fsspec does not."""
    from pyarrow.fs import FileSelector, FileType, LocalFileSystem

    found = LocalFileSystem().get_file_info(FileSelector(folder, recursive=True))
    return [item.path for item in found if item.type != FileType.Directory]


def _number_order(path: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]


def _partition_keys(path: str) -> dict[str, str | None]:
    pairs = re.findall(r"([^/=]+)=([^/]*)/", path)
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


def open_stream(stream: object) -> Table:
    """Anything with `__arrow_c_stream__`. A stream may run only once, so its batches are held, without a copy."""
    with storage.reading(f"The {type(stream).__name__} cannot be read as a table"):
        whole = pa.RecordBatchReader.from_stream(stream).read_all()

    def read(names: list[str]) -> Iterator[Run]:
        return (_run(batch, names) for batch in whole.select(names).to_batches(BATCH_ROWS))

    return _described("the table", whole.schema, read)


def _described(name: str, schema: pa.Schema, read: Callable[[list[str]], Iterator[Run]]) -> Table:
    stored = (schema.pandas_metadata or {}).get("index_columns", [])
    indexes = [column for column in schema.names if column in stored or _UNNAMED_INDEX.fullmatch(column)]
    return Table(name, [column for column in schema.names if column not in indexes], read, indexes)


def _run(batch: pa.RecordBatch, names: list[str]) -> Run:
    def column(field: pa.Field) -> pa.Array:
        extension = getattr(field.type, "extension_name", "").encode()
        if (extension or (field.metadata or {}).get(b"ARROW:extension:name", b"")).startswith(b"pandas."):
            frame = batch.select([field.name]).to_pandas()  # periods and intervals, which only pandas can read
            return arrow(frame[field.name] if len(frame.columns) else frame.index.to_series())
        return _plain(batch[field.name])

    return {name: column(batch.field(name)) for name in names}


def open_stata(url: str) -> Table:
    import pandas as pd

    with storage.reading(f"{url} cannot be read as a Stata file"):
        filesystem, path = storage.filesystem_at(url)
        with filesystem.open(path, "rb") as file:
            return replace(open_frame(pd.read_stata(file)), name=url)


def open_frame(frame: "pd.DataFrame") -> Table:
    """A pandas or Dask DataFrame."""
    labels = {str(label): label for label in frame.columns}
    lazy = hasattr(frame, "to_delayed")
    levels = [frame.index.name] if lazy else frame.index.names
    indexes = [level for level in levels if isinstance(level, str) and level not in labels]

    def read(names: list[str]) -> Iterator[Run]:
        chosen = frame[[labels[name] for name in names if name in labels]]
        for part in (piece.compute() for piece in chosen.to_delayed()) if lazy else [chosen]:
            series = {n: part[labels[n]] if n in labels else part.index.get_level_values(n).to_series() for n in names}
            for start in range(0, len(part), BATCH_ROWS):
                yield {name: arrow(series[name].iloc[start : start + BATCH_ROWS]) for name in names}

    return Table("the DataFrame", [str(label) for label in frame.columns], read, indexes, costly=lazy)


def open_dataset(dataset: "xarray.Dataset", name: str = "the Dataset") -> Table:
    """An xarray Dataset. Variables with several dimensions give a row for each combination of them."""

    def read(names: list[str]) -> Iterator[Run]:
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
            # `values` would turn a Categorical into its labels, and lose their order.
            flat = (
                r.data if hasattr(r.dtype, "categories") and not others else r.set_dims(shape).values.ravel()
                for r in runs
            )
            yield dict(zip(names, map(arrow, flat), strict=True))

    indexes = [str(column) for column in dataset.variables if column in dataset.dims or column in dataset.xindexes]
    return Table(name, [str(column) for column in dataset.variables if str(column) not in indexes], read, indexes)


def arrow(values: "pd.Series | np.ndarray") -> pa.Array:
    import pandas as pd

    if isinstance(values.dtype, pd.PeriodDtype):
        values = pd.PeriodIndex(values).to_timestamp()
    elif isinstance(values.dtype, pd.IntervalDtype):
        values = pd.Categorical(values, ordered=True)
    if isinstance(values.dtype, pd.CategoricalDtype):
        coded = pd.Categorical(values)
        levels = coded.categories.astype(str) if isinstance(coded.categories, pd.IntervalIndex) else coded.categories
        return pa.DictionaryArray.from_arrays(coded.codes, arrow(levels), mask=coded.codes < 0, ordered=coded.ordered)
    try:
        array = pa.array(values, from_pandas=True)
    except pa.ArrowException, TypeError, OverflowError:  # objects of mixed types
        array = pa.array([None if pd.isna(value) is True else str(value) for value in values], pa.string())
    return _plain(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)


def _plain(array: pa.Array) -> pa.Array:
    """Few of Arrow's functions take string views."""
    if pa.types.is_dictionary(array.type):
        return pa.DictionaryArray.from_arrays(array.indices, _plain(array.dictionary), ordered=array.type.ordered)
    return array.cast(pa.large_string()) if pa.types.is_string_view(array.type) else array
