"""Hypotheses as users write them, and the result of testing one."""

import re
from dataclasses import asdict, dataclass
from difflib import get_close_matches

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.inference.wald import CovarianceNoise, wald
from mcqr_dist.results.record import Record
from mcqr_dist.results.tables import INTERCEPT
from mcqr_dist.text import printable

_SHOWN_EQUATIONS = 6


@dataclass(frozen=True)
class WaldTest:
    """An F test that all of `equations` hold."""

    hypothesis: str
    statistic: float  # F
    df: int
    df_denominator: float
    p_value: float
    equations: list[str]

    def to_dict(self) -> dict[str, object]:
        return asdict(self)

    def __str__(self) -> str:
        p = "< 1e-300" if self.p_value < 1e-300 else f"= {self.p_value:.3g}"
        degrees = f"{self.df_denominator:.0f}" if self.df_denominator >= 10 else f"{self.df_denominator:.2g}"
        lines = [f"{self.hypothesis}: F({self.df}, {degrees}) = {self.statistic:.4g}, p {p}"]
        lines += ["Tested jointly:" if len(self.equations) > 1 else "Tested:"]
        lines += [f"  {equation}" for equation in self.equations[:_SHOWN_EQUATIONS]]
        if (more := len(self.equations) - _SHOWN_EQUATIONS) > 0:
            lines.append(f"  and {more:,} more")
        return "\n".join(map(printable, lines))


def test_hypothesis(fit: Record, hypothesis: str) -> WaldTest:
    fit = fit.narrowed()
    matrix, values = _restrictions(fit, hypothesis)
    names = np.array([f"{response}[{term}]" for response in fit.responses for term in (INTERCEPT, *fit.covariates)])
    estimates, errors, noise = fit.estimates.ravel(), fit.all_std_errors.ravel(), _noise(fit)
    used = np.flatnonzero(matrix.any(axis=0))
    own = np.isnan(estimates + errors + noise.degrees.ravel() + noise.shape)[used]
    if len(unknown := used[own if own.any() else np.isnan(fit.correlation[np.ix_(used, used)]).any(axis=0)]):
        reasons = fit.errors.get("withheld") or [None]
        reason = reasons[unknown[0] % len(reasons)] or "the fit does not say how uncertain it is"
        raise InputError(f"{names[unknown[0]]} cannot be tested, because {reason}.")
    equations = [_equation(row, names, value) for row, value in zip(matrix, values, strict=True)]
    return WaldTest(hypothesis, *wald(matrix, values, estimates, errors, fit.correlation, noise), equations)


def _noise(fit: Record) -> CovarianceNoise:
    """A bootstrap's covariance is noisier than the sandwich's, by as much in every entry."""
    saved, drawn = fit.errors, 0.0 if fit.replicates is None else 1 / (fit.replicates - 1)
    overlap = np.array(saved.get("overlap", 1 / saved["degrees_of_freedom"])) + drawn
    return CovarianceNoise(fit.all_degrees_of_freedom, overlap, saved.get("curvature_noise", 0.0), saved["shape_noise"])


def _equation(weights: Floats, names: np.ndarray, value: float) -> str:
    parts = (
        ("- " if weight < 0 else "+ ") + ("" if abs(weight) == 1 else f"{abs(weight):g}*") + name
        for weight, name in zip(weights[weights != 0], names[weights != 0], strict=True)
    )
    return f"{' '.join(parts).removeprefix('+ ')} = {value + 0:g}"


def _squeezed(text: str) -> str:
    return re.sub(r"[\s`]", "", text).replace('"', "'")


def _names(fit: Record) -> dict[str, list[int]]:
    """Every name that a hypothesis may use, with the positions of the estimates that it stands for."""
    width = 1 + len(fit.covariates)
    terms: dict[str, list[int]] = {}
    nicknames: dict[str, set[str]] = {}  # such as g and C(g) for C(g, reference='a'), or x and bs(x) for bs(x, df=5)
    for position, covariate in enumerate(fit.encoding["covariates"] if fit.encoding else [], 1):
        terms.setdefault(term := covariate["term"], []).append(position)
        if call := re.fullmatch(r"(C|bs|cr|poly)\(([^,()]*)(,((?!\):).)*)?\)", term):
            for nickname in (call[2], f"{call[1]}({call[2]})"):
                nicknames.setdefault(nickname, set()).add(term)
    terms = {nickname: terms[meant.pop()] for nickname, meant in nicknames.items() if len(meant) == 1} | terms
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
    number = r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
    # A frame may name its columns 0, 1 and so on. In an equation a bare number is still a constant.
    usable = [name for name in names if "=" not in hypothesis or not re.fullmatch(number, name)]
    labels = "|".join(map(re.escape, sorted(usable, key=len, reverse=True)))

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
    if not np.any(rows):
        raise InputError(f"{hypothesis!r} says nothing about the coefficients.")
    return np.array(rows), np.array(values, float)
