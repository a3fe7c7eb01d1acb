"""Learning an encoding from a whole table: constants, levels, and then the covariates that they make."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise, product
from math import prod

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.data.formulas.encoding import Covariate, Variable
from mcqr_dist.data.formulas.expressions import powers
from mcqr_dist.data.formulas.levels import two_spellings
from mcqr_dist.data.formulas.splines import ValueCounts
from mcqr_dist.data.formulas.syntax import Name, Syntax, full_rank_parts
from mcqr_dist.data.tables.batches import Batch
from mcqr_dist.data.tables.table import fold, matching
from mcqr_dist.errors import InputError
from mcqr_dist.options import MAX_CANDIDATES, MAX_COVARIATES, require_shape
from mcqr_dist.text import listed

RARE_ROWS = 10


def learn_constants(variables: Iterable[Variable], batches: Iterable[Batch]) -> None:
    """Give center, scale, poly, bs and cr their state, from every finite value. Each level of nesting costs a pass."""
    waiting = {node: v.text for v in variables for node in v.expression.root.learners()}
    while waiting:
        ready = [node for node in waiting if not waiting.keys() & node.inputs[0].learners()]
        sums = {node: ValueCounts() if node.operation in ("bs", "cr") else _PowerSums(node.width) for node in ready}
        for batch in batches:
            for node in ready:
                values = node.inputs[0].value(batch)
                if len(values := values[np.isfinite(values)]):
                    sums[node].add(values)
        for node, summed in sums.items():
            text = waiting.pop(node)
            if isinstance(summed, _PowerSums):
                node.state = summed.constants(text)
            elif (distinct := summed.distinct()) > node.width:
                node.state = np.array(summed.knots(*node.detail))
            else:
                raise InputError(
                    f"{text} needs {node.width + 1} different values, and the table has {distinct}. "
                    "Lower df, or give each value a level with C()."
                )


class _PowerSums:
    """Sums of products of a column's powers: up to `degree` for poly, or with degree 0 for its mean and spread."""

    def __init__(self, degree: int) -> None:
        self.degree, self.shift = degree, 0.0
        self.gram = np.zeros((max(degree, 1) + 1,) * 2)

    def add(self, values: Floats) -> None:
        if not self.degree and not self.gram.any():
            self.shift = float(np.median(values))
        basis = powers(values - self.shift, self.degree or 1)
        self.gram += basis @ basis.T

    def constants(self, text: str) -> Floats:
        try:
            factor = np.linalg.cholesky(self.gram)
        except np.linalg.LinAlgError as error:
            raise InputError(f"{text} has too few different values in the table.") from error
        if self.degree:  # orthonormal over the table, as in R
            return np.linalg.inv(factor)[1:]
        count, total = self.gram[0]
        return np.array([self.shift + total / count, factor[1, 1] / np.sqrt(count - 1)])


def count_levels(variable: Variable, batch: Batch, usable: np.ndarray, counts: Counter[str]) -> None:
    labels = variable.expression.root.value(batch)
    if labels.ordered:
        variable.order |= dict.fromkeys(labels.names)
    tally = np.bincount(labels.codes[usable], minlength=len(labels.names))
    counts.update({labels.names[code]: int(tally[code]) for code in np.flatnonzero(tally)})
    if len(counts) > MAX_COVARIATES:
        raise InputError(
            f"{variable.text} has more than {MAX_COVARIATES:,} levels ({len(counts):,} so far), and each would be a "
            'covariate. To give each level an effect of its own, absorb it after a |, as in "y ~ x | firm". '
            "Otherwise merge its levels, give it to --groups, or leave it out."
        )


def set_levels(variable: Variable, counts: Counter[str]) -> list[str]:
    """Order a factor's levels, reference first. Returns a note on the rare ones, if there are any."""
    try:
        levels = sorted(counts, key=lambda level: (float(level), level))
    except ValueError:
        levels = sorted(counts, key=lambda level: (fold(level), level))
    if len(levels) < 2:
        raise InputError(f"{variable.text} is constant: every usable row has {levels[0]!r}. Leave it out.")
    for one, other in pairwise(levels):
        if fold(one) == fold(other) and not variable.expression.match_case:
            raise two_spellings(variable, one, other)
    if variable.order.keys() >= counts.keys():
        levels = [level for level in variable.order if level in counts]
    if (wanted := variable.expression.reference) is not None:
        if len(found := matching(wanted, levels)) != 1:
            raise InputError(f"{variable.text} has no level {wanted!r}. Its levels are {', '.join(levels[:30])}.")
        levels.sort(key=lambda level: level != found[0])
    variable.levels = levels
    rare = [f"{level} ({counts[level]})" for level in levels if counts[level] < RARE_ROWS]
    note = (
        f"Rare levels of {variable.text}, with their rows: {listed(rare, 8)}. "
        "Their coefficients and intervals are unreliable."
    )
    return [note] if rare else []


def make_covariates(syntax: Syntax, variables: dict[Name, Variable], wide: bool) -> list[Covariate]:
    limit = MAX_CANDIDATES if wide else MAX_COVARIATES
    position = {name: at for at, name in enumerate(variables)}

    def choices(name: Name, reduced: bool) -> Sequence[tuple[str, tuple[int, int | None]]]:
        variable, at = variables[name], position[name]
        if variable.levels is not None:
            mark = "T." if reduced else ""
            return [(f"{name.text}[{mark}{level}]", (at, j)) for j, level in enumerate(variable.levels)][reduced:]
        if width := variable.expression.width:
            return [(f"{name.text}[{j + 1}]", (at, j)) for j in range(width)]
        return [(name.text, (at, None))]

    factors = {name for name, variable in variables.items() if variable.levels is not None}
    for text, names in syntax.nestings.items():
        if factors.isdisjoint(names):
            raise InputError(f"In the formula, {text} would nest numbers in numbers. For a ratio, write I({text}).")
    spanned, count = {frozenset[Name]()}, 0  # counted first, since finding the parts of too many terms takes minutes
    for term in syntax.terms:
        for part in product(*([(), (name,)] if name in factors else [(name,)] for name in term)):
            if (cell := frozenset(chain(*part))) not in spanned:
                spanned.add(cell)
                count += prod(len(choices(name, True)) for name in cell)
            if len(spanned) > 2 * limit:
                raise InputError(f"The model has over {count - 1:,} covariates, and the limit is {limit:,}.")
    require_shape(count, len(syntax.responses), wide)
    products = [
        (":".join(name.text for name in term), [choices(*part) for part in parts])
        for term, spans in zip(syntax.terms, full_rank_parts(syntax.terms, factors), strict=True)
        for parts in spans
    ]
    return [
        Covariate(":".join(label for label, _ in chosen[::-1]), term, [part for _, part in chosen[::-1]])
        for term, options in products
        for chosen in product(*options[::-1])
    ]
