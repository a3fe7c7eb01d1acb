"""Hypotheses as users write them, and the result of testing one."""

import re
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.inference.wald import wald
from mcqr_dist.results.record import Record
from mcqr_dist.results.tables import INTERCEPT
from mcqr_dist.text import printable


@dataclass(frozen=True)
class WaldTest:
    hypothesis: str
    statistic: float  # F
    df: int
    df_denominator: float
    p_value: float

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        p = "< 1e-300" if self.p_value < 1e-300 else f"= {self.p_value:.3g}"
        return f"{printable(self.hypothesis)}: F({self.df}, {self.df_denominator:.0f}) = {self.statistic:.4g}, p {p}"


def test_hypothesis(fit: Record, hypothesis: str) -> WaldTest:
    matrix, values = _restrictions(fit, hypothesis)
    estimates, errors = fit.estimates.ravel(), fit.all_std_errors.ravel()
    freedom, noise = fit.degrees_of_freedom, fit.errors["shape_noise"]
    return WaldTest(hypothesis, *wald(matrix, values, estimates, errors, fit.correlation, freedom, noise))


def _squeezed(text: str) -> str:
    return re.sub(r"[\s`]", "", text).replace('"', "'")


def _names(fit: Record) -> dict[str, list[int]]:
    """Every name that a hypothesis may use, with the positions of the estimates that it stands for."""
    width = 1 + len(fit.covariates)
    terms: dict[str, list[int]] = {}
    for position, covariate in enumerate(fit.encoding["covariates"] if fit.encoding else [], 1):
        terms.setdefault(covariate["term"], []).append(position)
    terms = {
        re.sub(r"^C\(([^,()]*).*\)$", short, term): at for short in (r"\1", r"C(\1)") for term, at in terms.items()
    } | terms
    terms |= {"intercept": [0], "Intercept": [0], INTERCEPT: [0]} | {
        name: [j] for j, name in enumerate(fit.covariates, 1)
    }
    names = {term: [a * width + j for a in range(len(fit.responses)) for j in at] for term, at in terms.items()}
    for a, response in enumerate(fit.responses):
        names |= {f"{response}[{term}]": [a * width + j for j in at] for term, at in terms.items()}
    return {_squeezed(name): positions for name, positions in names.items()}


def _restrictions(fit: Record, hypothesis: str) -> tuple[Floats, Floats]:
    """A name for several estimates makes an equation for each of them, and a lone name is equated to zero."""
    from formulaic.errors import FormulaicError
    from formulaic.utils.constraints import LinearConstraints

    names, found = _names(fit), list[list[int]]()
    labels = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))

    def stand_in(match: re.Match[str]) -> str:
        if match["name"]:
            found.append(names[match["name"]])
            return f"v{len(found) - 1}"
        if match["number"]:
            return np.format_float_positional(float(match[0]), trim="0")
        near = get_close_matches(match[0], names, 1)
        advice = f"Did you mean {near[0]}?" if near else f"Write a term or response[term], as in {list(names)[-1]}."
        raise InputError(f"The fit has nothing named {match[0]!r}. {advice}")

    ends = r"(?![^-+*/=,;)])"
    number = r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
    tokens = rf"(?P<name>{labels}){ends}|(?P<number>{number}){ends}|[^-+*/=,;()][^-+*/=,;]*"
    text = re.sub(tokens, stand_in, _squeezed(hypothesis))
    rows, values = [], []
    for chain in re.split("[,;]", text):
        sides = re.split("==?", chain) if "=" in chain else [chain, "0"]
        for left, right in zip(sides, sides[1:], strict=False):
            try:
                linear = LinearConstraints.from_spec(f"({left})-({right})", [f"v{i}" for i in range(len(found))])
                used = np.flatnonzero(linear.constraint_matrix[0])
                positions = np.broadcast_arrays(*(found[i] for i in used))
            except (FormulaicError, RuntimeError, ValueError, KeyError, IndexError, ZeroDivisionError) as error:
                raise InputError(
                    f"{hypothesis!r} is neither a term nor linear equations such as {list(names)[-1]} = 0."
                ) from error
            for at in zip(*positions, strict=True):
                rows.append(np.bincount(at, linear.constraint_matrix[0, used], fit.estimates.size))
                values.append(linear.constraint_values[0])
    if not rows:
        raise InputError(f"{hypothesis!r} says nothing about the coefficients.")
    return np.array(rows), np.array(values, float)
