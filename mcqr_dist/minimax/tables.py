"""A table under a formula whose response is a label. Unlike a regression, it keeps rows with missing covariates."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data import converting
from mcqr_dist.data.formulas import learning
from mcqr_dist.data.formulas.applying import split
from mcqr_dist.data.formulas.encoding import Encoding, Variable
from mcqr_dist.data.formulas.syntax import Name, Syntax, parse_formula
from mcqr_dist.data.kinds import Given
from mcqr_dist.data.streams import Columns
from mcqr_dist.data.tables.batches import Batch, Replay, column_kinds, scan
from mcqr_dist.data.tables.opening import open_table
from mcqr_dist.data.tables.table import Table, fold, matching, quoted
from mcqr_dist.errors import InputError
from mcqr_dist.files import plain
from mcqr_dist.minimax.options import require_few_classes
from mcqr_dist.minimax.sources import Source, covariate_rows, open_arrays, open_store, require_labels
from mcqr_dist.options import require_shape
from mcqr_dist.progress import Listener

_LABEL = "label"


def open_labelled_table(given: Given, formula: str | None, cleanup: ExitStack, listener: Listener) -> Source:
    table = open_table(given, [_LABEL] if formula is None else parse_formula(formula).columns())
    formula = _default_formula(table) if formula is None else formula
    syntax = parse_formula(formula, table.columns)
    named = _variables(table, syntax)
    label, *predictors = variables = list(named.values())
    uses = [use for variable in variables for use in variable.expression.root.uses()]
    batches = Replay(table, list(dict.fromkeys(uses)), True, cleanup, listener)
    learning.learn_constants(variables, batches)
    _learn_levels(table, label, [variable for variable in predictors if variable.expression.is_factor], batches)
    encoding = Encoding(formula, variables, [0], learning.make_covariates(syntax, named))
    stream = (
        {"X": x, "Y": label.codes(label.expression.root.value(batch), batch.start, True)}
        for batch, x in _encoded(encoding, batches)
    )
    return replace(
        _hold(stream, table.name, cleanup),
        covariates=[covariate.name for covariate in encoding.covariates],
        label=label.text,
        encoding=plain(encoding.to_dict()),
        classes=_typed(label.levels or []),
    )


def table_covariates(given: Given, saved: dict[str, Any]) -> Iterator[tuple[Integers, Floats]]:
    """Runs of new rows under a saved encoding: their positions, and their covariates."""
    encoding = Encoding.from_dict(saved)
    uses = encoding.uses(encoding.predictors)
    table = open_table(given, [column for column, _ in uses])
    return ((batch.start + np.arange(batch.size), x) for batch, x in _encoded(encoding, scan(table, uses)))


def _default_formula(table: Table) -> str:
    if not matching(_LABEL, table.columns):
        raise InputError(
            f'{table.name} has no column named {_LABEL}, so it needs a formula, such as --formula "kind ~ ." or '
            f'"kind ~ x + C(g)". Its columns are {", ".join(table.columns[:30])}.'
        )
    return f"{quoted(table.find(_LABEL))} ~ ."


def _variables(table: Table, syntax: Syntax) -> dict[Name, Variable]:
    """The formula's variables, with the label first."""
    if len(syntax.responses) != 1:
        raise InputError(f"The classifier takes one label before the ~, not {len(syntax.responses)}.")
    require_shape(len(syntax.terms), 1)
    label, *others = syntax.names()
    if any(label in term for term in syntax.terms):
        raise InputError(f"{label.text} is on both sides of the formula.")
    kinds = column_kinds(table, [name.text for name in others if name.is_column]) | {label.text: "labels"}
    named = {n: Variable(n.text, kinds[n.text] if n.is_column else "expression") for n in syntax.names()}
    if not named[label].expression.is_factor:
        named[label] = Variable(f"C({label.text})", "expression")
    return named


def _learn_levels(table: Table, label: Variable, factors: list[Variable], batches: Iterable[Batch]) -> None:
    classes, counts = set[str](), [Counter[str]() for _ in factors]
    for batch in batches:
        labels = label.expression.root.value(batch)
        require_labels(labels.codes < 0, label.text, batch.start)
        classes.update(labels.names[code] for code in np.unique(labels.codes))
        require_few_classes(len(classes), label.text)
        for factor, tally in zip(factors, counts, strict=True):
            learning.count_levels(factor, batch, factor.expression.root.value(batch).codes >= 0, tally)
    if not classes:
        raise InputError(f"There are no rows in {table.name}.")
    if len({*map(fold, classes)}) < len(classes):  # the factors' check knows what to advise
        learning.set_levels(label, Counter(classes))
    label.levels = sorted(classes)
    for factor, tally in zip(factors, counts, strict=True):
        if not tally:
            raise InputError(f"{factor.text} is missing in every row. Leave it out.")
        learning.set_levels(factor, tally)


def _typed(levels: list[str]) -> Any:
    """A table's cells are read as text. Labels that all spell whole numbers, or truth values, become those."""
    if {*levels} == {"False", "True"}:
        return np.array(levels) == "True"
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", level) for level in levels)
    return np.array([*map(int, levels)] if whole else levels)


def _encoded(encoding: Encoding, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Floats]]:
    # An encoding blanks all its covariates where a category is missing, so each term is encoded on its own.
    terms = [replace(encoding, covariates=list(run)) for _, run in groupby(encoding.covariates, attrgetter("term"))]
    names = [covariate.name for covariate in encoding.covariates]
    for whole in batches:
        for batch in split(whole, len(names)):
            x = np.vstack([term.x(batch, strict=True).T for term in terms]).T
            yield batch, covariate_rows(names, batch.start, x)


def _hold(stream: Iterator[Columns], name: str, cleanup: ExitStack) -> Source:
    """The rows in memory if they are few, and otherwise in a temporary store."""
    held, size = [], 0
    for columns in stream:
        held.append(columns)
        if (size := size + columns["X"].nbytes) > converting.MEMORY_BYTES:
            from mcqr_dist.data.location import Location
            from mcqr_dist.data.writing import GrowingGroup, chunk_rows

            path = Path(cleanup.enter_context(TemporaryDirectory(prefix="mcqr-table-"))) / "data.zarr"
            store = GrowingGroup(path, chunk_rows(2**40, columns["X"].shape[1] + 1))
            store.write(chain((held.pop(0) for _ in range(len(held))), stream))
            return replace(open_store(Location(str(path))), name=f"the temporary copy of {name}")
    return replace(open_arrays(*(np.concatenate([columns[key] for columns in held]) for key in "XY")), name=name)
