"""A formula with its levels and learnt constants: all that is needed to turn any table's rows into X and Y."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.formulas.expressions import Expression, column, parse_expression
from mcqr_dist.data.tables.batches import Batch, Use
from mcqr_dist.data.tables.cells import Labels
from mcqr_dist.data.tables.table import matching
from mcqr_dist.errors import InputError
from mcqr_dist.files import plain
from mcqr_dist.loading import checked
from mcqr_dist.saved import SavedEncoding, SavedVariable


@dataclass(eq=False)
class Variable:
    """One name in a formula: a column or an expression. A factor's first level is its reference."""

    text: str
    kind: str  # "numbers" or "labels" for a bare column, otherwise "expression"
    levels: list[str] | None = None

    def __post_init__(self) -> None:
        bare = Expression(column(self.text, self.kind), self.kind == "labels")
        self.expression = parse_expression(self.text) if self.kind == "expression" else bare
        self.order: dict[str, None] = {}  # the levels as an ordered Categorical declares them, while they are learnt

    def codes(self, labels: Labels, start: int, strict: bool) -> Integers:
        """Each row's position among the levels, or -1. If `strict`, a label that is no level is an error."""
        assert self.levels is not None
        known = {level: code for code, level in enumerate(self.levels)}
        for name in labels.names:
            if strict and name not in known and len(same := matching(name, self.levels)) == 1:
                known[name] = known[same[0]]
        codes = np.array([known.get(name, -1) for name in labels.names] + [-1])[labels.codes]
        if strict and len(unseen := np.flatnonzero((codes < 0) & (labels.codes >= 0))):
            shown = ", ".join(self.levels[:12]) + (", …" if len(self.levels) > 12 else "")
            raise InputError(
                f"Row {start + unseen[0]} has the level {labels.names[labels.codes[unseen[0]]]!r} of {self.text}, "
                f"which the fit never saw. Its levels are {shown}."
            )
        return codes


class Covariate(NamedTuple):
    name: str
    term: str
    parts: list[tuple[int, int | None]]  # a product of variables, each with its level or column if it has several


@dataclass(frozen=True)
class Encoding:
    formula: str
    variables: list[Variable]
    responses: list[int]  # positions in `variables`
    covariates: list[Covariate]

    @classmethod
    def of_columns(cls, responses: list[str], covariates: list[str]) -> Encoding:
        """Take each response and covariate from the numeric column of that name."""
        variables = [Variable(name, "numbers") for name in responses + covariates]
        made = [Covariate(name, name, [(at, None)]) for at, name in enumerate(covariates, len(responses))]
        return cls("", variables, list(range(len(responses))), made)

    @property
    def response_names(self) -> list[str]:
        return [self.variables[at].text for at in self.responses]

    @property
    def predictors(self) -> list[int]:
        return sorted({at for covariate in self.covariates for at, _ in covariate.parts})

    def uses(self, positions: list[int]) -> list[Use]:
        return list(dict.fromkeys(use for at in positions for use in self.variables[at].expression.root.uses()))

    def x(self, batch: Batch, strict: bool) -> Floats:
        """The covariates (n, p), with NaN where a value is missing."""
        values = {}
        for at in self.predictors:
            variable = self.variables[at]
            value = variable.expression.root.value(batch)
            values[at] = value if variable.levels is None else variable.codes(value, batch.start, strict)
        x = np.ones((len(self.covariates), batch.size))
        with np.errstate(all="ignore"):
            for row, covariate in zip(x, self.covariates, strict=True):
                for at, component in covariate.parts:
                    if self.variables[at].levels is not None:
                        row *= values[at] == component
                    else:
                        row *= values[at] if component is None else values[at][component]
        for at, value in values.items():
            if self.variables[at].levels is not None and (value < 0).any():
                x[:, value < 0] = np.nan
        return x.T

    def y(self, batch: Batch) -> Floats:
        return np.array([self.variables[at].expression.root.value(batch) for at in self.responses]).T

    def to_dict(self) -> SavedEncoding:
        variables = [
            {
                "text": v.text,
                "kind": v.kind,
                "levels": v.levels,
                "learnt": [n.state for n in v.expression.root.learners()],
            }
            for v in self.variables
        ]
        covariates = [covariate._asdict() for covariate in self.covariates]
        return plain(vars(self) | {"variables": variables, "covariates": covariates})

    @classmethod
    def from_dict(cls, given: Mapping[str, object]) -> Encoding:
        """Rebuild a saved encoding. It may come from anyone, so its expressions go through the same parser."""
        saved = checked(given, SavedEncoding, "The encoding", "a saved formula")
        try:
            variables = [*map(_variable, saved["variables"])]
            covariates = [
                Covariate(item["name"], item["term"], [_part(variables, part) for part in item["parts"]])
                for item in saved["covariates"]
            ]
            if any(at >= len(variables) or variables[at].expression.width for at in saved["responses"]):
                raise ValueError("a response is not one of its variables")
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"The saved formula is damaged: {error}.") from error
        return cls(saved["formula"], variables, saved["responses"], covariates)


def _variable(saved: SavedVariable) -> Variable:
    variable = Variable(saved["text"], saved["kind"], saved["levels"])
    if variable.expression.is_factor != (variable.levels is not None):
        raise ValueError(f"the levels of {variable.text} do not suit it")
    for node, state in zip(variable.expression.root.learners(), saved["learnt"], strict=True):
        node.state = np.array(state, float)
        if node.state.shape != node.detail or (node.operation in ("bs", "cr") and min(np.diff(node.state)) <= 0):
            raise ValueError(f"the constants of {variable.text} do not suit it")
    return variable


def _part(variables: list[Variable], saved: list[int | None]) -> tuple[int, int | None]:
    at, component = saved
    if at is None or at >= len(variables):
        raise ValueError("a covariate is not made of its variables")
    count = len(variables[at].levels or ()) or variables[at].expression.width
    if component not in (range(count) if count else [None]):
        raise ValueError(f"{variables[at].text} has no column {component}")
    return at, component
