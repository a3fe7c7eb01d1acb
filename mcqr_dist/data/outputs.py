"""Writing a stream of columns to CSV, Parquet or zarr."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mcqr_dist.data.streams import NamedArrays, ahead
from mcqr_dist.errors import InputError
from mcqr_dist.files import OutputKind, PathLike, guard_output, staged
from mcqr_dist.text import FORMULA_START, inert


def write_table(
    path: PathLike, batches: Iterable[NamedArrays], *inputs: object, kind: OutputKind = "predictions"
) -> int:
    """Write a table made from `inputs` in the format that the path's suffix names. Returns the number of rows."""
    guard_output(path, kind, *inputs)
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITERS:
        raise InputError(f"{path} must end in one of {', '.join(_WRITERS)}, to say which format to write.")
    with staged(path, replace=suffix != ".zarr") as draft:
        stream = iter(batches)
        if (first := next(stream, None)) is None:
            raise InputError("The data has no rows.")
        return sum(_WRITERS[suffix](draft, first, chain([first], stream)))


def _arrow(columns: NamedArrays) -> pa.Table:
    return pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()})


def _csv(path: Path, _: NamedArrays, batches: Iterable[NamedArrays]) -> Iterator[int]:
    from pyarrow import csv

    def encode(numbered: tuple[int, NamedArrays]) -> tuple[pa.Buffer, int]:
        table, text = _arrow(numbered[1]), pa.BufferOutputStream()
        cells = [
            pc.replace_substring_regex(c, f"^({FORMULA_START})", r"'\1") if pa.types.is_string(c.type) else c
            for c in table.columns
        ]
        options = csv.WriteOptions(include_header=numbered[0] == 0, batch_size=8192)
        csv.write_csv(pa.table(cells, [*map(inert, table.column_names)]), text, options)
        return text.getvalue(), len(table)

    with path.open("wb") as file:
        for text, count in ahead(encode, enumerate(batches)):
            file.write(text)
            yield count


def _parquet(path: Path, first: NamedArrays, batches: Iterable[NamedArrays]) -> Iterator[int]:
    from pyarrow import parquet

    schema = _arrow(first).schema
    labels = [field.name for field in schema if pa.types.is_string(field.type)]
    with parquet.ParquetWriter(
        path, schema, use_dictionary=labels, compression="none", write_page_checksum=True
    ) as writer:
        for table in map(_arrow, batches):
            writer.write_table(table.cast(schema))
            yield len(table)


def _zarr(path: Path, first: NamedArrays, batches: Iterable[NamedArrays]) -> Iterator[int]:
    """A group with one array for each column."""
    from mcqr_dist.data.writing import GrowingGroup

    group = GrowingGroup(path, 2**18)
    names = {name: name.replace("%", "%25").replace("/", "%2F").replace("\\", "%5C") for name in first}
    texts = {name for name, values in first.items() if values.dtype.kind in "OU"}
    yield group.write(
        {
            names[name]: values.astype(np.dtypes.StringDType()) if name in texts else values
            for name, values in batch.items()
        }
        for batch in batches
    )


_WRITERS = {".csv": _csv, ".parquet": _parquet, ".zarr": _zarr}
