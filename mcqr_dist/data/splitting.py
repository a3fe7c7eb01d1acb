"""A table that is read once and cut into one small table for each group."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.formulas.applying import Encoded, typed_labels
from mcqr_dist.data.formulas.syntax import parse_formula
from mcqr_dist.data.kinds import identify
from mcqr_dist.data.matrices import find_matrices
from mcqr_dist.data.rows import SELECTION
from mcqr_dist.data.tables.batches import Batch, ParsedTable, Replay
from mcqr_dist.data.tables.cells import Labels
from mcqr_dist.data.tables.opening import open_table
from mcqr_dist.data.tables.table import Run
from mcqr_dist.errors import InputError
from mcqr_dist.options import FitOptions, column_list
from mcqr_dist.progress import Listener, silent

Key = tuple[str | int | bool, ...]  # a group's value in each column


class Split(NamedTuple):
    """Groups in the order of their keys. Those of group j are rows `edges[j]` to `edges[j + 1]` of the table."""

    table: ParsedTable
    keys: list[Key]
    edges: Integers

    def tables(self) -> Iterator[ParsedTable]:
        return (_part(self.table, start, stop) for start, stop in pairwise(self.edges.tolist()))

    def some(self, start: int, stop: int) -> Split:
        edges = self.edges[start : stop + 1]
        return Split(_part(self.table, int(edges[0]), int(edges[-1])), self.keys[start:stop], edges - edges[0])


def split_table(
    data: object, formula: str, by: list[str], options: FitOptions, listener: Listener
) -> tuple[Split, int]:
    """The groups, each with its rows in their order, and the number of rows that are in none."""
    given = identify(data, options)
    if holder := find_matrices(given, by_formula=True, needs_y=True):
        raise InputError(f"--by names a column of a table, but X and Y are given ({holder.name}). Give the table.")
    table = open_table(given, parse_formula(formula).columns() + by)
    # A full stop in the formula does not stand for the columns that make the groups.
    hidden = [name for name in dict.fromkeys(map(table.find, by)) if name in table.columns]
    table = replace(table, columns=[c for c in table.columns if c not in hidden], indexes=table.indexes + hidden)
    weights, groups = column_list("weights", options["weights"]), column_list("groups", options["groups"])
    with ExitStack() as cleanup:
        planned = Encoded(table, formula, weights, groups, SELECTION, cleanup, silent, learn=False)
        uses = list(dict.fromkeys([*planned.batches.uses, *((column, "labels") for column in by)]))
        batches = list(Replay(table, uses, False, cleanup, listener))
    if not batches:
        raise InputError(f"There are no rows in {table.name}.")
    values = {use: _joined([batch.values.pop(use) for batch in batches]) for use in uses}
    order, keys, edges = _arranged([labels for c in by if isinstance(labels := values[c, "labels"], Labels)])
    if not keys:
        raise InputError(f"No row of {table.name} is in a group: {' or '.join(by)} is missing in all of them.")
    held = Batch(0, len(order), {use: _taken(values.pop(use), order) for use in planned.batches.uses})
    kinds = {variable.text: variable.kind for variable in planned.variables}
    whole = ParsedTable(table.name, table.columns, _unread, table.indexes, batch=held, kinds=kinds)
    return Split(whole, keys, edges), sum(batch.size for batch in batches) - len(order)


def _unread(_: list[str]) -> Iterator[Run]:
    return iter(())


def _joined(runs: list[Floats | Labels]) -> Floats | Labels:
    labelled = [run for run in runs if isinstance(run, Labels)]
    if not labelled:
        return np.concatenate([*map(np.asarray, runs)])
    starts = np.cumsum([0, *(len(run.names) for run in labelled)])
    codes = [np.where(run.codes < 0, -1, run.codes + start) for run, start in zip(labelled, starts, strict=False)]
    return Labels.of(np.concatenate(codes), [name for run in labelled for name in run.names], labelled[0].ordered)


def _arranged(columns: list[Labels]) -> tuple[Integers, list[Key], Integers]:
    """The rows that have a group, in the groups' order; the keys; and where each group starts."""
    rows = np.flatnonzero(np.all([labels.codes >= 0 for labels in columns], axis=0))
    ranks = np.array([_ranks(labels)[labels.codes[rows]] for labels in columns])
    order = np.lexsort(ranks[::-1])
    starts = np.flatnonzero(np.diff(ranks[:, order], prepend=-1).any(axis=0))
    firsts = rows[order[starts]]
    keys = zip(*(typed_labels(labels.names)[labels.codes[firsts]].tolist() for labels in columns), strict=True)
    return rows[order], list(keys), np.append(starts, len(rows))


def _ranks(labels: Labels) -> Integers:
    """Each name's place: as declared, or else as a number if all are numbers, or else as text."""
    if labels.ordered:
        return np.arange(len(labels.names))
    try:
        return np.array(labels.names, float).argsort(kind="stable").argsort()
    except ValueError:
        return np.array(labels.names, object).argsort().argsort()


def _part(table: ParsedTable, start: int, stop: int) -> ParsedTable:
    values = {use: _taken(column, slice(start, stop)) for use, column in table.batch.values.items()}
    return replace(table, batch=Batch(0, stop - start, values))


def _taken(column: Floats | Labels, rows: slice | Integers) -> Floats | Labels:
    """Labels keep only the names that these rows have, so that a small group costs little however many there are."""
    if not isinstance(column, Labels):
        return column[rows]
    present, codes = np.unique(column.codes[rows], return_inverse=True)
    return Labels.of(codes, [column.names[code] if code >= 0 else None for code in present.tolist()], column.ordered)
