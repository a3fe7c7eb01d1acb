"""A formula with its levels and learnt constants: all that is needed to turn any table's rows into X and Y."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.formulas.expressions import Expression, column, parse_expression
from mcqr_dist.data.tables.batches import Batch, Use
from mcqr_dist.data.tables.cells import Labels
from mcqr_dist.data.tables.table import matching
from mcqr_dist.errors import InputError


@dataclass(eq=False)
class Variable:
    """One name in a formula: a column or an expression. A factor's first level is its reference."""

    text: str
    kind: str  # "numbers" or "labels" for a bare column, otherwise "expression"
    levels: list[str] | None = None

    def __post_init__(self) -> None:
        bare = Expression(column(self.text, self.kind), self.kind == "labels")
        self.expression = parse_expression(self.text) if self.kind == "expression" else bare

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
    parts: list[tuple[int, int | None]]  # a product of variables, each with its level or degree if it has several


@dataclass(frozen=True)
class Encoding:
    formula: str
    variables: list[Variable]
    responses: list[int]  # positions in `variables`
    covariates: list[Covariate]

    @classmethod
    def of_columns(cls, responses: list[str], covariates: list[str]) -> "Encoding":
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

    def to_dict(self) -> dict[str, Any]:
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
        return {"formula": self.formula, "variables": variables, "responses": self.responses, "covariates": covariates}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Encoding":
        """Rebuild a saved encoding. It may come from anyone, so its expressions go through the same parser."""
        try:
            variables = []
            for item in saved["variables"]:
                if item["kind"] not in ("numbers", "labels", "expression"):
                    raise ValueError(f"unknown kind {item['kind']!r}")
                variables.append(variable := Variable(item["text"], item["kind"], item["levels"]))
                if variable.expression.is_factor != isinstance(variable.levels, list):
                    raise ValueError(f"the levels of {variable.text} do not suit it")
                for node, state in zip(variable.expression.root.learners(), item["learnt"], strict=True):
                    node.state = np.array(state, float).tolist()
            encoding = cls(
                saved["formula"], variables, saved["responses"], [Covariate(**c) for c in saved["covariates"]]
            )
            encoding.uses(encoding.predictors + encoding.responses)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise InputError(f"The saved formula is damaged: {error!r}.") from error
        return encoding
