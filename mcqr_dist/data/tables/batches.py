"""A table's used columns, parsed once and replayed as often as a formula needs."""

import pickle
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from mcqr_dist.data.tables.cells import Cells, Labels
from mcqr_dist.data.tables.table import Table
from mcqr_dist.errors import InputError
from mcqr_dist.progress import Listener, Progress

Use = tuple[str, str]  # a column, and whether it is read as "numbers", "labels" or "days"

_SPOOL_BYTES = 2**27


@dataclass(frozen=True)
class Batch:
    start: int
    size: int
    values: dict[Use, Any]

    def row(self, at: int) -> dict[str, str | float | None]:
        """One row's values, by column."""
        return {
            column: [*values.names, None][values.codes[at]] if isinstance(values, Labels) else float(values[at])
            for (column, _), values in self.values.items()
        }

    def checksum(self, running: int) -> int:
        for values in self.values.values():
            if isinstance(values, Labels):
                running, values = zlib.crc32(repr(values.names).encode(), running), values.codes
            running = zlib.crc32(np.ascontiguousarray(values).data, running)
        return running


@dataclass(frozen=True, kw_only=True)
class ParsedTable(Table):
    """Some rows of a table that has been read for the same formula, so that nothing is left to parse."""

    batch: Batch
    kinds: dict[str, str]  # as `column_kinds` found them in the whole table


def scan(table: Table, uses: list[Use]) -> Iterator[Batch]:
    if isinstance(table, ParsedTable):
        yield table.batch
        return
    spelling = {column: table.find(column) for column, _ in uses}
    start, seen = 0, {column: dict[str, str]() for column in spelling}
    names = list(dict.fromkeys(spelling.values()))
    textual = {spelling[column] for column, how in uses if how != "numbers"}
    numeric = [name for name in names if name not in textual]
    for arrays in table.read_numbers(names, numeric) if table.read_numbers else table.read(names):
        if size := len(next(iter(arrays.values()))):
            cells = {c: Cells(own, arrays[own], start, table.notation, seen[c]) for c, own in spelling.items()}
            yield Batch(start, size, {(column, how): getattr(cells[column], how)() for column, how in uses})
            start += size


def column_kinds(table: Table, columns: list[str]) -> dict[str, str]:
    """Whether each column holds "numbers" or "labels", going by its first run of cells that are not empty."""
    if isinstance(table, ParsedTable):
        return table.kinds
    spelling, kinds = {column: table.find(column) for column in columns}, dict[str, str]()
    for arrays in table.read(list(dict.fromkeys(spelling.values()))) if columns else ():
        for column, own in spelling.items():
            if column in kinds:
                continue
            if kind := Cells(own, arrays[own].drop_null()[:5000], 0, table.notation, {}).kind():
                kinds[column] = kind
        if len(kinds) == len(spelling):
            break
    return {column: kinds.get(column, "numbers") for column in columns}


class Replay:
    """Iterable more than once. A table that is costly to read is read once, and its batches kept in a file."""

    def __init__(self, table: Table, uses: list[Use], again: bool, cleanup: ExitStack, listener: Listener) -> None:
        self.table, self.uses, self.again, self.listener = table, uses, again, listener
        self.spool = cleanup.enter_context(SpooledTemporaryFile(_SPOOL_BYTES)) if again and table.costly else None  # noqa: SIM115
        self.spooled: int | None = None
        self.checksums: set[int] = set()

    def __iter__(self) -> Iterator[Batch]:
        if self.spool is not None and self.spooled is not None:
            self.spool.seek(0)
            yield from (pickle.load(self.spool) for _ in range(self.spooled))  # this process's own nameless file
            return
        count = checksum = 0
        for batch in scan(self.table, self.uses):
            self.listener(Progress("reading the table", batch.start + batch.size, unit="row"))
            if self.spool is not None:
                pickle.dump(batch, self.spool, pickle.HIGHEST_PROTOCOL)
            elif self.again:
                checksum = batch.checksum(checksum)
            count += 1
            yield batch
        self.spooled = count
        self.checksums.add(checksum)
        if len(self.checksums) > 1:
            raise InputError(f"{self.table.name} changed between two passes over it. Run again once it is written.")
