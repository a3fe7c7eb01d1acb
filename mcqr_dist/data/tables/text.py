"""CSV and TSV files. The header is the first line that names the model's columns."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import fsspec
import pyarrow as pa
import pyarrow.csv

from mcqr_dist.data.tables.table import Notation, Table, fold, matching
from mcqr_dist.errors import InputError

_HEAD_BYTES = 2**20
_HEAD_ROWS = 1000
_BLOCK_BYTES = 2**22
_SEPARATORS = ",;\t| "


class _Layout(NamedTuple):
    separator: str
    skipped_lines: int  # up to and including the header
    header: list[str]
    rows: list[list[str]]


def open_text(url: str, wanted: Sequence[str]) -> Table:
    with _reading(url) as file:
        head = file.read(_HEAD_BYTES).decode("utf-8-sig", "replace")
    if "\0" in head:
        raise InputError(f"{url} is not UTF-8 text. Save it as CSV (UTF-8), or give Parquet or zarr.")
    layout = _find_layout(url, head, wanted)
    columns = [name.strip() for name in layout.header]

    def read(names: list[str]) -> Iterator[dict[str, pa.Array]]:
        keys = [str(columns.index(name)) for name in names]
        misfits: list[Any] = []

        def on_misfit(row: Any) -> str:
            if not row.text.strip(f'{layout.separator} \t"\x1a'):
                return "skip"
            misfits.append(row)
            return "error"

        with _reading(url) as file:
            try:
                for batch in pyarrow.csv.open_csv(
                    file,
                    pyarrow.csv.ReadOptions(
                        block_size=_BLOCK_BYTES,
                        skip_rows=layout.skipped_lines,
                        column_names=[*map(str, range(len(columns)))],
                    ),
                    pyarrow.csv.ParseOptions(
                        delimiter=layout.separator, newlines_in_values=True, invalid_row_handler=on_misfit
                    ),
                    pyarrow.csv.ConvertOptions(
                        include_columns=keys,
                        column_types=dict.fromkeys(keys, pa.string()),
                        null_values=["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"],
                        strings_can_be_null=True,
                    ),
                ):
                    yield dict(zip(names, batch.columns, strict=True))
            except pa.ArrowInvalid as error:
                if not misfits:
                    raise
                raise InputError(
                    f"A line of {url} has {misfits[0].actual_columns} fields where the header has {len(columns)}: "
                    f"{misfits[0].text[:120]!r}. Remove or mend it."
                ) from error

    used = [columns.index(name) for want in wanted for name in matching(want, columns)]
    cells = [row[j] for row in layout.rows for j in used if j < len(row)]
    notation = _notation(cells) or _notation([cell for row in layout.rows for cell in row]) or Notation()
    return Table(url, columns, read, notation, costly=True)


@contextmanager
def _reading(url: str) -> Iterator[Any]:
    try:
        with fsspec.open(url, compression="infer", expand=False) as file:
            yield file
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each storage and compression library has errors of its own
        advice = " Save it as CSV (UTF-8)." if "utf" in str(error).lower() else ""
        raise InputError(f"{url} cannot be read as a table: {error}.{advice}") from error


def _find_layout(url: str, head: str, wanted: Sequence[str]) -> _Layout:
    """Choose the separator and line that name most of the wanted columns, and then that split into most fields."""
    folded, best, best_rank = {fold(name) for name in wanted}, None, (0, 0, 0)
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(head, newline=""), delimiter=separator)
        rows, ends = [], []
        try:
            for row in islice(reader, _HEAD_ROWS):
                if "".join(row).strip():
                    rows.append(row)
                    ends.append(reader.line_num)
        except csv.Error:  # under the wrong separator, a quote can swallow the file
            pass
        for at, row in enumerate(rows[:100]):
            names = {fold(cell) for cell in row} - {""}
            regular = all(len(later) == len(row) for later in rows[at + 1 : at + 3])
            rank = (len(folded & names), int(regular), len(names) if separator != " " else 1)
            if rank[: 2 if best and best.separator == separator and rank[0] else 3] > best_rank:
                best, best_rank = _Layout(separator, ends[at], row, rows[at + 1 : -1] or rows[at + 1 :]), rank
    if best is None or not best.rows:
        raise InputError(f"{url} has no rows below a header.")
    if "\ufffd" in "".join(best.header) and best_rank[0] < len(folded):
        raise InputError(f"The header of {url} is not UTF-8 text. Save it as CSV (UTF-8).")
    return best


def _notation(cells: list[str]) -> Notation | None:
    """Which mark is the decimal one, going by the numbers in which it cannot be a thousands separator."""
    votes = {}
    for mark, other in (".,", ",."):
        decimal = re.compile(rf"[-+]?(\d*|\d{{1,3}}([{other}]\d{{3}})+)[{mark}]\d+([eE][-+]?\d+)?")
        either = re.compile(rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}")
        votes[mark] = sum(
            bool(decimal.fullmatch(cell.strip())) and not either.fullmatch(cell.strip()) for cell in cells
        )
    if not any(votes.values()):
        return None
    decimal_mark, other_mark = sorted(votes, key=votes.__getitem__, reverse=True)
    return Notation(decimal_mark, None if votes[other_mark] else other_mark)
