"""A formula applied to a table: its encoding, and its usable rows as a stream."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.data.formulas import learning
from mcqr_dist.data.formulas.encoding import Encoding, Variable
from mcqr_dist.data.formulas.syntax import parse_formula
from mcqr_dist.data.rows import Rows, hash_labels, too_few_rows, usable_rows
from mcqr_dist.data.tables.batches import Batch, Replay, Use, column_kinds
from mcqr_dist.data.tables.cells import Labels
from mcqr_dist.data.tables.table import Table
from mcqr_dist.errors import InputError
from mcqr_dist.options import require_shape
from mcqr_dist.progress import Listener

_BLOCK_CELLS = 2**22


class Encoded:
    """Learns the encoding on construction, with as few passes over the table as the formula allows."""

    def __init__(
        self, table: Table, formula: str, weights: list[str], groups: list[str], cleanup: ExitStack, listener: Listener
    ) -> None:
        self.weights, self.groups = weights, groups
        extras = {table.find(column) for column in weights + groups}
        syntax = parse_formula(formula, [column for column in table.columns if column not in extras])
        require_shape(len(syntax.terms), len(syntax.responses))
        for column in syntax.columns():
            table.find(column)
        kinds = column_kinds(table, [n.text for n in syntax.names() if n.is_column and n not in syntax.responses])
        named = {
            n: Variable(n.text, kinds.get(n.text, "numbers") if n.is_column else "expression") for n in syntax.names()
        }
        for name in syntax.responses:
            if named[name].expression.is_factor or named[name].expression.root.operation == "poly":
                raise InputError(f"The response {name.text} must be one column of numbers.")
            if any(name in term for term in syntax.terms):
                raise InputError(f"{name.text} is on both sides of the formula.")
        self.variables = list(named.values())
        factors = [variable for variable in self.variables if variable.expression.is_factor]
        uses: list[Use] = [use for variable in self.variables for use in variable.expression.root.uses()]
        uses += [(column, "numbers") for column in weights] + [(column, "labels") for column in groups]
        again = bool(factors) or any(variable.expression.root.learners() for variable in self.variables)
        self.batches = Replay(table, list(dict.fromkeys(uses)), again, cleanup, listener)
        learning.learn_constants(self.variables, self.batches)
        self.notes = self._learn_levels(factors) if factors else []
        responses = list(range(len(syntax.responses)))
        self.encoding = Encoding(formula, self.variables, responses, learning.make_covariates(syntax, named))
        self.covariates = [covariate.name for covariate in self.encoding.covariates]

    def rows(self) -> Iterator[Rows]:
        """Rows are left out jointly, and counted by the table's columns and not by the covariates made from them."""
        names = self.covariates + self.encoding.response_names
        for batch in (part for whole in self.batches for part in split(whole, len(names))):
            usable, reasons = self._screen(batch)
            weights = batch.values[self.weights[0], "numbers"] if self.weights else None
            groups = hash_labels(*(batch.values[column, "labels"] for column in self.groups)) if self.groups else None
            index = np.arange(batch.start, batch.start + batch.size)
            arrays = (index, self.encoding.x(batch, strict=False), self.encoding.y(batch), weights, groups)
            rows = usable_rows(names, *(a if a is None or usable.all() else a[usable] for a in arrays))  # type: ignore[arg-type]
            yield replace(rows, n_dropped=batch.size - len(rows.index), reasons=reasons + rows.reasons)

    def _learn_levels(self, factors: list[Variable]) -> list[str]:
        """Only usable rows count: a level seen in none of them would make a column of zeros."""
        counts, reasons = [Counter[str]() for _ in factors], Counter[tuple[str, str]]()
        for batch in self.batches:
            usable, left_out = self._screen(batch)
            reasons += left_out
            for factor, tally in zip(factors, counts, strict=True):
                learning.count_levels(factor, batch, usable, tally)
        if not counts[0]:
            raise too_few_rows(0, len(factors), batch.start + batch.size if reasons else 0, reasons)
        return [
            note for factor, tally in zip(factors, counts, strict=True) for note in learning.set_levels(factor, tally)
        ]

    def _screen(self, batch: Batch) -> tuple[np.ndarray, Counter[tuple[str, str]]]:
        faults: dict[tuple[str, str], np.ndarray] = {}
        for (column, _), values in batch.values.items():
            if isinstance(values, Labels):
                faults[column, "missing"] = values.codes < 0
            elif not np.isfinite(values).all():
                faults[column, "missing"], faults[column, "infinite"] = np.isnan(values), np.isinf(values)
        for column in self.weights:
            faults[column, "zero"] = batch.values[column, "numbers"] == 0
        for variable in self.variables:
            if variable.kind == "expression":
                faults |= _undefined(variable, batch, faults)
        usable = ~np.any([np.zeros(batch.size, bool), *faults.values()], axis=0)
        return usable, +Counter({key: int(np.count_nonzero(rows)) for key, rows in faults.items()})


def _undefined(
    variable: Variable, batch: Batch, faults: dict[tuple[str, str], np.ndarray]
) -> dict[tuple[str, str], np.ndarray]:
    """The rows whose columns are fine but whose expression has no finite value."""
    root = variable.expression.root
    value = root.value(batch)
    bad = value.codes < 0 if isinstance(value, Labels) else ~np.isfinite(np.atleast_2d(value)).all(axis=0)
    for (column, reason), rows in faults.items():
        if reason in ("missing", "infinite") and any(column == used for used, _ in root.uses()):
            bad &= ~rows
    found: dict[tuple[str, str], np.ndarray] = {}
    for node in root.walk() if bad.any() else ():
        if node.operation in (np.log, np.log2, np.log10):
            inner: Floats = node.inputs[0].value(batch)
            for reason, rows in (("log of zero", inner == 0), ("log of a negative", inner < 0)):
                found[variable.text, reason] = found.get((variable.text, reason), False) | (bad & rows)
                bad = bad & ~rows
    return found | {(variable.text, "undefined"): bad}


def split(batch: Batch, width: int) -> Iterator[Batch]:
    """A batch in parts that stay small when a few columns expand to `width` covariates."""
    size = max(1, _BLOCK_CELLS // width)
    for start in range(0, batch.size, size):
        rows = slice(start, start + size)
        values = {
            use: Labels(v.codes[rows], v.names) if isinstance(v, Labels) else v[rows] for use, v in batch.values.items()
        }
        yield Batch(batch.start + start, min(size, batch.size - start), values)
