"""Learning an encoding from a whole table: constants, levels, and then the covariates that they make."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product
from math import prod

import numpy as np

from mcqr_dist.data.formulas.encoding import Covariate, Variable
from mcqr_dist.data.formulas.expressions import Node, powers
from mcqr_dist.data.formulas.syntax import Name, Syntax, full_rank_parts
from mcqr_dist.data.tables.batches import Batch
from mcqr_dist.data.tables.table import fold, matching, quoted
from mcqr_dist.errors import InputError
from mcqr_dist.options import MAX_COVARIATES, require_shape

RARE_ROWS = 10


def learn_constants(variables: Iterable[Variable], batches: Iterable[Batch]) -> None:
    """Give center, scale and poly their state, from every finite value. Each level of nesting costs a pass."""
    waiting = [(node, v.text) for v in variables for node in v.expression.root.learners()]
    while waiting:
        ready = [(node, text) for node, text in waiting if all(n.state for n in node.inputs[0].learners())]
        shifts, grams = dict[Node, float](), dict[Node, np.ndarray]()
        for batch in batches:
            for node, _ in ready:
                values = node.inputs[0].value(batch)
                if len(values := values[np.isfinite(values)]):
                    shift = shifts.setdefault(node, 0.0 if node.detail else float(np.median(values)))
                    basis = powers(values - shift, node.detail or 1)
                    grams[node] = grams.get(node, 0) + basis @ basis.T
        for node, text in ready:
            try:
                gram = grams[node]
                factor = np.linalg.cholesky(gram)
            except (KeyError, np.linalg.LinAlgError) as error:
                raise InputError(f"{text} has too few different values in the table.") from error
            if node.operation == "poly":  # orthonormal over the table, as in R
                node.state = np.linalg.inv(factor)[1:].tolist()
            else:
                node.state = [
                    shifts[node] + float(gram[0, 1] / gram[0, 0]),
                    float(factor[1, 1] / np.sqrt(gram[0, 0] - 1)),
                ]
        waiting = [item for item in waiting if item not in ready]


def count_levels(variable: Variable, batch: Batch, usable: np.ndarray, counts: Counter[str]) -> None:
    labels = variable.expression.root.value(batch)
    tally = np.bincount(labels.codes[usable], minlength=len(labels.names))
    counts.update({labels.names[code]: int(tally[code]) for code in np.flatnonzero(tally)})
    if len(counts) > MAX_COVARIATES:
        raise InputError(
            f"{variable.text} has more than {MAX_COVARIATES:,} levels ({len(counts):,} so far), and each would be a "
            "covariate. If it is an identifier, leave it out or give it to --groups; otherwise merge its levels."
        )


def set_levels(variable: Variable, counts: Counter[str]) -> list[str]:
    """Order a factor's levels, reference first. Returns a note on the rare ones, if there are any."""
    try:
        levels = sorted(counts, key=lambda level: (float(level), level))
    except ValueError:
        levels = sorted(counts, key=lambda level: (fold(level), level))
    if len(levels) < 2:
        raise InputError(f"{variable.text} is constant: every usable row has {levels[0]!r}. Leave it out.")
    for one, other in zip(levels, levels[1:], strict=False):
        if fold(one) == fold(other) and not variable.expression.match_case:
            name = quoted(variable.expression.root.uses()[0][0])
            raise InputError(
                f"{variable.text} has both {one!r} and {other!r}. Write C(lower({name})) if they are one level, "
                f"or C({name}, match_case=True) if they are two."
            )
    if (wanted := variable.expression.reference) is not None:
        if len(found := matching(wanted, levels)) != 1:
            raise InputError(f"{variable.text} has no level {wanted!r}. Its levels are {', '.join(levels[:30])}.")
        levels.sort(key=lambda level: level != found[0])
    variable.levels = levels
    rare = [f"{level} ({counts[level]})" for level in levels if counts[level] < RARE_ROWS]
    listed = ", ".join(rare[:8]) + (f" and {len(rare) - 8} more" if len(rare) > 8 else "")
    note = (
        f"Rare levels of {variable.text}, with their rows: {listed}. Their coefficients and intervals are unreliable."
    )
    return [note] if rare else []


def make_covariates(syntax: Syntax, variables: dict[Name, Variable]) -> list[Covariate]:
    position = {name: at for at, name in enumerate(variables)}

    def choices(name: Name, reduced: bool) -> Sequence[tuple[str, tuple[int, int | None]]]:
        variable, at = variables[name], position[name]
        if variable.levels is not None:
            mark = "T." if reduced else ""
            return [(f"{name.text}[{mark}{level}]", (at, j)) for j, level in enumerate(variable.levels)][reduced:]
        if (root := variable.expression.root).operation == "poly":
            return [(f"{name.text}[{j + 1}]", (at, j)) for j in range(root.detail)]
        return [(name.text, (at, None))]

    factors = {name for name, variable in variables.items() if variable.levels is not None}
    products = [
        (":".join(name.text for name in term), [choices(*part) for part in parts])
        for term, spans in zip(syntax.terms, full_rank_parts(syntax.terms, factors), strict=True)
        for parts in spans
    ]
    require_shape(sum(prod(map(len, options)) for _, options in products), len(syntax.responses))
    return [
        Covariate(":".join(label for label, _ in chosen[::-1]), term, [part for _, part in chosen[::-1]])
        for term, options in products
        for chosen in product(*options[::-1])
    ]
