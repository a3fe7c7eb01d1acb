"""A formula applied to a table: its encoding, and its usable rows as a stream."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, groupby
from operator import attrgetter

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.data.formulas import learning
from mcqr_dist.data.formulas.encoding import Encoding, Variable
from mcqr_dist.data.formulas.levels import AbsorbedTerm
from mcqr_dist.data.formulas.syntax import Name, Syntax, parse_formula
from mcqr_dist.data.rows import (
    GROUPINGS,
    Policy,
    Rows,
    groupings,
    hash_labels,
    make_rows,
    require_few_classes,
    require_labels,
    too_few_rows,
)
from mcqr_dist.data.tables.batches import Batch, Replay, Use, column_kinds
from mcqr_dist.data.tables.cells import Labels
from mcqr_dist.data.tables.table import Table, fold, matching
from mcqr_dist.errors import InputError
from mcqr_dist.options import require_shape
from mcqr_dist.progress import Listener

_BLOCK_CELLS = 2**22


class Encoded:
    """Learns the encoding on construction, with as few passes over the table as the formula allows."""

    def __init__(
        self,
        table: Table,
        formula: str,
        weights: list[str],
        groups: list[str],
        policy: Policy,
        cleanup: ExitStack,
        listener: Listener,
        learn: bool = True,
    ) -> None:
        """Without `learn`, it only finds the variables and how to read their columns."""
        self.name, self.weights, self.groups, self.policy = table.name, weights, groups, policy
        self.groupings = groupings(groups, lambda name: matching(name, table.columns + table.indexes))
        groups = [column for columns in self.groupings for column in columns]
        extras = {table.find(column) for column in weights + groups}
        syntax = parse_formula(formula, [column for column in table.columns if column not in extras])
        if syntax.factors and policy.labels:
            raise InputError("The classifier cannot absorb effects. Leave out the |, and write each factor as C(g).")
        self.absorbed = [*map(AbsorbedTerm, syntax.factors)]
        named = _variables(table, syntax, policy)
        self.variables = list(named.values())
        factors = [variable for variable in self.variables if variable.expression.is_factor]
        uses: list[Use] = [use for variable in self.variables for use in variable.expression.root.uses()]
        uses += [(column, "numbers") for column in weights] + [(column, "labels") for column in groups]
        uses += [use for term in self.absorbed for use in term.uses()]
        again = bool(factors) or any(variable.expression.root.learners() for variable in self.variables)
        self.batches = Replay(table, list(dict.fromkeys(uses)), again, cleanup, listener)
        if not learn:
            return
        learning.learn_constants(self.variables, self.batches)
        self.notes = self._learn_levels(factors) if factors else []
        responses = list(range(len(syntax.responses)))
        covariates = learning.make_covariates(syntax, named, policy.wide)
        self.encoding = Encoding(formula, self.variables, responses, covariates)
        self.covariates = [covariate.name for covariate in self.encoding.covariates]
        self.responses = self.encoding.response_names
        self.classes = typed_labels(self.variables[0].levels or []) if policy.labels else None

    def rows(self) -> Iterator[Rows]:
        """Rows are left out jointly, and counted by the table's columns and not by the covariates made from them."""
        names, label = self.covariates + self.responses, self.variables[0]
        for batch in (part for whole in self.batches for part in split(whole, len(names))):
            usable, reasons = self._screen(batch)
            run: dict[str, np.ndarray] = {"rows": np.arange(batch.start, batch.start + batch.size)}
            if self.policy.keeps_gaps:
                run["X"] = covariates_with_gaps(self.encoding, batch)
            else:
                run["X"] = self.encoding.x(batch, strict=False)
            if self.policy.labels:
                run["Y"] = label.codes(label.expression.root.value(batch), batch.start, strict=False)
            else:
                run["Y"] = self.encoding.y(batch)
            if self.weights:
                run["weights"] = batch.values[self.weights[0], "numbers"]
            for name, columns in zip(GROUPINGS, self.groupings, strict=False):
                groups = [batch.values[column, "labels"] for column in columns]
                run[name] = hash_labels(*((labels.codes, labels.names) for labels in groups))
            if self.absorbed:
                run["levels"] = np.column_stack([term.numbers(batch) for term in self.absorbed])
            rows = make_rows(run if usable.all() else {key: run[key][usable] for key in run}, names, self.policy)
            yield replace(rows, n_dropped=batch.size - len(rows.index), reasons=reasons + rows.reasons)

    def _learn_levels(self, factors: list[Variable]) -> list[str]:
        """Only usable rows count: a level seen in none of them would make a column of zeros."""
        counts, reasons = {factor: Counter[str]() for factor in factors}, Counter[tuple[str, str]]()
        label, n_rows = factors[0] if self.policy.labels else None, 0
        for batch in self.batches:
            usable, left_out = self._screen(batch)
            reasons, n_rows = reasons + left_out, n_rows + batch.size
            for factor, tally in counts.items():
                if factor is label:
                    _count_classes(label, batch, tally)
                elif self.policy.keeps_gaps:
                    learning.count_levels(factor, batch, factor.expression.root.value(batch).codes >= 0, tally)
                else:
                    learning.count_levels(factor, batch, usable, tally)
        if label is not None:
            _set_classes(label, counts.pop(label), self.name)
        for factor, tally in counts.items():
            if not tally and self.policy.keeps_gaps:
                raise InputError(f"{factor.text} is missing in every row. Leave it out.")
            if not tally:
                raise too_few_rows(0, len(factors), n_rows, reasons)
        return [note for factor, tally in counts.items() for note in learning.set_levels(factor, tally)]

    def _screen(self, batch: Batch) -> tuple[np.ndarray, Counter[tuple[str, str]]]:
        if self.policy.keeps_gaps:
            return np.ones(batch.size, bool), Counter()
        faults: dict[tuple[str, str], np.ndarray] = {}
        for (column, _), values in batch.values.items():
            if isinstance(values, Labels):
                faults[column, "missing"] = values.codes < 0
            elif not np.isfinite(values).all():
                faults[column, "missing"], faults[column, "infinite"] = np.isnan(values), np.isinf(values)
        for column in self.weights:
            faults[column, "zero"] = batch.values[column, "numbers"] == 0
        for variable in chain(self.variables, *(term.variables for term in self.absorbed)):
            if variable.kind == "expression":
                faults |= _undefined(variable, batch, faults)
        usable = ~np.any([np.zeros(batch.size, bool), *faults.values()], axis=0)
        return usable, +Counter({key: int(np.count_nonzero(rows)) for key, rows in faults.items()})


def _variables(table: Table, syntax: Syntax, policy: Policy) -> dict[Name, Variable]:
    """The formula's variables, with the responses first. Only a label is a factor among those."""
    if policy.labels and len(syntax.responses) != 1:
        raise InputError(f"The classifier takes one label before the ~, not {len(syntax.responses)}.")
    if policy.labels and not syntax.terms:
        raise InputError("The formula has no covariates, and the classifier needs at least one.")
    require_shape(len(syntax.terms), len(syntax.responses), policy.wide)
    for column in syntax.columns():
        table.find(column)
    kinds = column_kinds(table, [n.text for n in syntax.names() if n.is_column and n not in syntax.responses])
    response = "labels" if policy.labels else "numbers"
    named = {n: Variable(n.text, kinds.get(n.text, response) if n.is_column else "expression") for n in syntax.names()}
    for name in syntax.responses:
        if policy.labels and not named[name].expression.is_factor:
            named[name] = Variable(f"C({name.text})", "expression")
        elif not policy.labels and named[name].expression.is_factor:
            raise InputError(f"The response {name.text} must be one column of numbers.")
    return named


def _count_classes(label: Variable, batch: Batch, classes: Counter[str]) -> None:
    labels = label.expression.root.value(batch)
    require_labels(labels.codes < 0, label.text, batch.start)
    classes.update(labels.names[code] for code in np.unique(labels.codes))
    require_few_classes(len(classes), label.text)


def _set_classes(label: Variable, classes: Counter[str], where: str) -> None:
    if not classes:
        raise InputError(f"There are no rows in {where}.")
    if len({*map(fold, classes)}) < len(classes):  # the factors' check knows what to advise
        learning.set_levels(label, classes)
    label.levels = sorted(classes)


def typed_labels(levels: list[str]) -> np.ndarray:
    """A table's cells are read as text. Labels that all spell whole numbers, or truth values, become those."""
    if {*levels} == {"False", "True"}:
        return np.array(levels) == "True"
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", level) for level in levels)
    return np.array([*map(int, levels)] if whole else levels)


def covariates_with_gaps(encoding: Encoding, batch: Batch) -> Floats:
    """The covariates (n, p), with NaN only in the terms that use a missing value. An unknown level is an error."""
    x = encoding.x(batch, strict=True)
    if not np.isnan(x[:, :1]).any():  # a missing category blanks its whole row
        return x
    terms = [replace(encoding, covariates=list(run)) for _, run in groupby(encoding.covariates, attrgetter("term"))]
    return np.vstack([term.x(batch, strict=True).T for term in terms]).T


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
    size = max(1, _BLOCK_CELLS // max(width, 1))
    for start in range(0, batch.size, size):
        rows = slice(start, start + size)
        values = {use: column[rows] for use, column in batch.values.items()}
        yield Batch(batch.start + start, min(size, batch.size - start), values)
