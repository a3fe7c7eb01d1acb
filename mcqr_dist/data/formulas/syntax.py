"""A formula's terms, and which of their factors drop a level. formulaic does the algebra and sees no data."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser

from mcqr_dist.data.formulas.expressions import parse_expression
from mcqr_dist.errors import InputError

_MAX_POWER = 4


class Name(NamedTuple):
    text: str
    is_column: bool  # or else an expression


Term = tuple[Name, ...]


class Syntax(NamedTuple):
    responses: list[Name]
    terms: list[Term]

    def names(self) -> list[Name]:
        return list(dict.fromkeys([*self.responses, *(name for term in self.terms for name in term)]))

    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for name in self.names() for column in columns_of(name)))


def columns_of(name: Name) -> list[str]:
    return [name.text] if name.is_column else [column for column, _ in parse_expression(name.text).root.uses()]


def parse_formula(formula: str, others: Sequence[str] = ()) -> Syntax:
    """`others` are the columns that a full stop may stand for, if the responses do not use them."""
    if not isinstance(formula, str) or "~" not in formula:
        raise InputError(f'A formula reads "responses ~ covariates", such as "y1 + y2 ~ x + C(g)", not {formula!r}.')
    if any(int(power) > _MAX_POWER for power in re.findall(r"\)\s*(?:\*\*|\^)\s*(\d+)\s*(?:$|[-+])", formula)):
        raise InputError(f"Interactions go up to order {_MAX_POWER}. For a power of a number, write I(x**5).")

    def parsed(available: Sequence[str]) -> Any:
        try:
            sides = Formula(
                formula,
                _parser=DefaultFormulaParser(feature_flags={"twosided"}),
                _ordering="none",
                _context={"__formulaic_variables_available__": available},
            )
        except (FormulaicError, SyntaxError, ValueError, KeyError, RecursionError) as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise InputError(
                f"The formula {formula!r} cannot be understood: {cause}. Put a name with spaces in `backticks`."
            ) from error
        if not hasattr(sides, "lhs"):
            raise InputError(f"The formula {formula!r} has no response before its ~.")
        return sides

    responses = _terms(parsed(()).lhs)
    if any(len(term) != 1 for term in responses):
        raise InputError("Join the responses with +. For a product or ratio, write I(a * b).")
    taken = {column.casefold() for [name] in responses for column in columns_of(name)}
    terms = _terms(parsed([column for column in others if column and column.casefold() not in taken]).rhs)
    if () not in terms:
        raise InputError("The intercept is always fitted, because the loss ignores shifts. Remove the 0 or -1.")
    return Syntax([name for [name] in responses], sorted((term for term in terms if term), key=len))


def _terms(side: Any) -> list[Term]:
    terms = []
    for term in side:
        kinds = [factor.eval_method.value for factor in term.factors]
        if "literal" in kinds and str(term) != "1":
            raise InputError(f"In the formula, {term} holds a number. For arithmetic, write I(2 * x).")
        terms.append(
            tuple(
                Name(f.expr, kind == "lookup") for f, kind in zip(term.factors, kinds, strict=True) if kind != "literal"
            )
        )
    return terms


def full_rank_parts(terms: list[Term], factors: set[Name]) -> list[list[list[tuple[Name, bool]]]]:
    """For each term, the products that span it. True marks a factor whose reference level is left out."""
    if not factors:
        return [[[(name, False) for name in term]] for term in terms]
    keys = {name: f"v{number}" for number, name in enumerate(dict.fromkeys(name for term in terms for name in term))}
    names = {key: name for name, key in keys.items()}
    stand_ins = pd.DataFrame(
        {key: pd.Categorical(["a", "b"]) if name in factors else np.arange(2.0) for name, key in keys.items()}
    )
    formula = Formula(["1", *(":".join(keys[name] for name in term) for term in terms)], _ordering="none")
    structure = formula.get_model_matrix(stand_ins, output="numpy", context={}).model_spec.structure
    return [
        [[(names[part.factor.expr], part.reduced) for part in product.factors] for product in row.scoped_terms]
        for row in structure[1:]
    ]
