"""A formula's terms, and which of their factors drop a level.

formulaic parses the text, and the algebra is done here: where its operators would quietly absorb or drop what was
written, as in x + x^2 or y - z ~ x, the formula is refused with the spelling that does what it seems to say.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, product
from typing import NamedTuple, TypeGuard

import numpy as np
import pandas as pd
from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Token

from mcqr_dist.data.factors import MAX_FACTORS
from mcqr_dist.data.formulas.expressions import parse_expression
from mcqr_dist.data.tables.table import matching, quoted
from mcqr_dist.errors import InputError
from mcqr_dist.options import MAX_COVARIATES

_MAX_POWER = 4
_MAX_PRODUCTS = 20 * MAX_COVARIATES  # in one step; a model within the limit needs under 5 for each of its terms

type Tree = ASTNode | Token


class Name(NamedTuple):
    text: str
    is_column: bool  # or else an expression


FormulaTerm = tuple[Name, ...]
Terms = dict[frozenset[Name], FormulaTerm]  # as first written, by the names as the table spells them


class Syntax(NamedTuple):
    responses: list[Name]
    terms: list[FormulaTerm]
    nestings: dict[str, list[Name]]  # each a/b, with its names; between numbers it was surely meant as a ratio
    removed: list[Name]  # by a minus sign
    factors: list[FormulaTerm]  # after the |, to be absorbed

    def names(self) -> list[Name]:
        return list(dict.fromkeys([*self.responses, *(name for term in self.terms for name in term)]))

    def columns(self) -> list[str]:
        """Every column that is named, and so must exist."""
        names = [*self.names(), *self.removed, *(name for factor in self.factors for name in factor)]
        return list(dict.fromkeys(column for name in names for column in columns_of(name)))


def columns_of(name: Name) -> list[str]:
    return [name.text] if name.is_column else [column for column, _ in parse_expression(name.text).root.uses()]


def parse_formula(formula: str, others: Sequence[str] = ()) -> Syntax:
    """`others` are the columns that a full stop may stand for, if the responses do not use them."""
    if not isinstance(formula, str) or "~" not in formula:
        raise InputError(f'A formula reads "responses ~ covariates", such as "y1 + y2 ~ x + C(g)", not {formula!r}.')
    return _parsed(formula, tuple(others))


@lru_cache(maxsize=4)  # a fit for each of many groups asks again and again
def _parsed(formula: str, others: tuple[str, ...]) -> Syntax:
    if conversion := re.search(r"\bas\.(factor|character|numeric)\(([^()]*)\)", formula):  # Python cannot parse "as"
        ours = "I" if conversion[1] == "numeric" else "C"
        raise InputError(f"In the formula, {conversion[0]} is not allowed. Write {ours}({conversion[2]}).")
    try:
        parser = DefaultFormulaParser(include_intercept=False)
        tree = _tree(parser, formula)
        if not isinstance(tree, ASTNode) or _symbol(tree) != "~" or len(tree.args) != 2:
            raise InputError(f"The formula {formula!r} has no response before its ~.")
        left, right = tree.args
        algebra = _Algebra(others)
        right, *absorbed = right.args if isinstance(right, ASTNode) and _symbol(right) == "|" else [right]
        responses, factors = algebra.responses(left), algebra.factors(absorbed[0]) if absorbed else []
        taken = {algebra.spelling(column) for name in chain(responses, *factors) for column in columns_of(name)}
        algebra.others = [Name(column, True) for column in others if column and column not in taken]
        terms = algebra.added(right)
    except InputError:
        raise
    except (FormulaicError, SyntaxError, ValueError, KeyError, RecursionError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise InputError(
            f"The formula {formula!r} cannot be understood: {cause}. Put a name with spaces in `backticks`."
        ) from error
    for name in responses:
        if any(algebra.key([name]) <= key for key in chain(terms, map(algebra.key, factors))):
            raise InputError(f"{name.text} is on both sides of the formula.")
    return Syntax(responses, sorted(terms.values(), key=len), algebra.nestings, algebra.removed, factors)


def _tree(parser: DefaultFormulaParser, formula: str) -> Tree | None:
    operators = "".join(token.token for token in parser.get_tokens(formula) if token.kind is Token.Kind.OPERATOR)
    if "|" not in operators:
        return parser.get_ast(formula)
    if operators.count("|") == 1 and operators.find("~") < operators.find("|"):
        with suppress(FormulaicError):
            return parser.get_ast(formula)
    raise InputError(
        f"The formula {formula!r} cannot be understood. It may have one |, before the factors to absorb, as in "
        '"y ~ x | firm + year". There are no random effects or instruments; for dependent rows, use --groups.'
    )


class _Algebra:
    def __init__(self, columns: Sequence[str]) -> None:
        self.columns, self.exact = columns, set(columns)
        self.others: list[Name] = []
        self.nestings: dict[str, list[Name]] = {}
        self.removed: list[Name] = []

    def spelling(self, column: str) -> str:
        return column if column in self.exact else [*matching(column, self.columns), column][0]

    def key(self, term: Sequence[Name]) -> frozenset[Name]:
        return frozenset(Name(self.spelling(name.text), True) if name.is_column else name for name in term)

    def responses(self, side: Tree) -> list[Name]:
        names = {}
        for sign, part in _summands(side):
            if sign == "-" or not _is_name(part):
                wanted = _spelt(side if sign == "-" or isinstance(part, Token) else part)
                raise InputError(f"Responses are joined by + alone. To compute one, write I({wanted}).")
            name = _name(part)
            if not name.is_column and parse_expression(name.text).width:
                raise InputError(f"The response {name.text} must be one column of numbers.")
            names[self.key([name])] = name
        return list(names.values())

    def factors(self, side: Tree) -> list[FormulaTerm]:
        factors = {}
        for sign, part in _summands(side):
            if sign == "-":
                raise InputError(f"The factors after the | are joined by + alone. Leave out - {_spelt(part)}.")
            names = _combination(part)
            factors[self.key(names)] = names
        if len(factors) > MAX_FACTORS:
            raise InputError(
                f"The formula absorbs {len(factors)} factors, and the limit is {MAX_FACTORS}. "
                "Write the one with fewest levels as C(g) before the |."
            )
        return list(factors.values())

    def terms(self, tree: Tree) -> Terms:
        match _symbol(tree), getattr(tree, "args", ()):
            case "", _ if _is_name(tree):
                return {self.key([_name(tree)]): (_name(tree),)}
            case ".", _:
                return {frozenset([name]): (name,) for name in self.others}
            case "+" | "-", _:
                return self.added(tree)
            case "^" | "**", [base, exponent]:
                return self.raised(tree, base, exponent)
            case "*" | ":" | "/", [left, right] if not any(map(_is_number, (left, right))):
                return self.crossed(tree, left, right)
            case "in", [inner, outer]:
                advice = f"To nest, write {_spelt(outer)} / {_spelt(inner)}"
                raise InputError(f"A formula cannot use %in%. {advice}; to test a value, write I(g == 'west').")
        raise _arithmetic(tree, "holds a number")

    def added(self, tree: Tree) -> Terms:
        terms: Terms = {}
        alone, stop, previous = set[frozenset[Name]](), False, ""
        for sign, part in _summands(tree):
            if _spelt(part) == "1":
                if sign == "-":
                    raise InputError(
                        "The intercept is always fitted, because the loss ignores shifts. Remove the 0 or -1; "
                        "for arithmetic, write I(x - 1)."
                    )
            elif _is_number(part):
                raise _arithmetic(tree, "holds a number")
            elif sign == "+":
                added = self.terms(part)
                terms |= {key: term for key, term in added.items() if key not in terms}
                alone.update(added if _symbol(part) in ("", ":") and len(added) == 1 else ())
                stop, previous = stop or _has_stop(part), f"{_spelt(part)} "
            else:
                for key, term in self.terms(part).items():
                    self.removed += term
                    # A full stop never holds the responses, weights or groups, and to remove them too is harmless.
                    harmless = stop and all(name.is_column for name in term)
                    if key in alone or (terms.pop(key, None) is None and self.columns and not harmless):
                        cause = "cancels a term that was just added" if key in alone else "removes no term"
                        raise InputError(
                            f"In the formula, - {':'.join(name.text for name in term)} {cause}. "
                            f"Leave it out or, to subtract, write I({previous}- {_spelt(part, 200)})."
                        )
        return terms

    def raised(self, tree: Tree, base: Tree, exponent: Tree) -> Terms:
        terms = single = self.terms(base)
        order = int(exponent.token) if _is_number(exponent) and exponent.token.isdigit() else 0
        if order > _MAX_POWER and (len(single) > 1 or _has_stop(base)):
            raise _arithmetic(tree, f"asks for interactions of order {order}, and they go up to {_MAX_POWER}")
        for _ in range(min(order, _MAX_POWER) - 1):
            terms = _products(terms, single)
        if not order or (order > 1 and len(terms) == len(single) and not _has_stop(base)):
            raise _arithmetic(tree, "would add nothing, because a power there asks for interactions")
        return terms

    def crossed(self, tree: Tree, left: Tree, right: Tree) -> Terms:
        outer, inner = self.terms(left), self.terms(right)
        outer_names, inner_names = (frozenset[Name]().union(*side) for side in (outer, inner))
        if outer_names & inner_names and not _has_stop(tree):
            raise _arithmetic(tree, "has a name twice, and an interaction counts it once")
        if _symbol(tree) == "/":
            self.nestings[_spelt(tree)] = [name for term in (outer | inner).values() for name in term]
            common = {outer_names: tuple(dict.fromkeys(name for term in outer.values() for name in term))}
            return _joined(outer, _products(common, inner))
        return _joined(outer, inner, _products(outer, inner)) if _symbol(tree) == "*" else _products(outer, inner)


def _combination(tree: Tree) -> FormulaTerm:
    """The names in an absorbed factor such as state:year, which fixest spells state^year."""
    if isinstance(tree, ASTNode) and _symbol(tree) in (":", "^"):
        return tuple(dict.fromkeys(name for part in tree.args for name in _combination(part)))
    if _is_name(tree):
        name = _name(tree)
        if name.is_column or ((found := parse_expression(name.text)).is_factor and not found.root.learners()):
            return (name,)
    raise InputError(
        f"{_spelt(tree)} cannot be absorbed. After the | come columns of labels, and combinations such as state:year."
    )


def _joined(*parts: Terms) -> Terms:
    terms: Terms = {}
    for key, term in (item for part in parts for item in part.items()):
        terms.setdefault(key, term)
    return terms


def _products(left: Terms, right: Terms) -> Terms:
    if len(left) * len(right) > _MAX_PRODUCTS:
        raise InputError(f"The formula's interactions make too many covariates: the limit is {MAX_COVARIATES:,}.")
    terms: Terms = {}
    for one, other in product(left, right):
        terms.setdefault(one | other, tuple(dict.fromkeys(left[one] + right[other])))
    return terms


def _symbol(tree: Tree) -> str:
    return tree.operator.symbol if isinstance(tree, ASTNode) else ""


def _is_number(tree: Tree) -> TypeGuard[Token]:
    return isinstance(tree, Token) and tree.kind is Token.Kind.VALUE


def _is_name(tree: Tree) -> TypeGuard[Token]:
    return isinstance(tree, Token) and tree.kind is not Token.Kind.VALUE


def _name(token: Token) -> Name:
    return Name(token.token, token.kind is Token.Kind.NAME)


def _summands(tree: Tree) -> list[tuple[str, Tree]]:
    """The parts of a sum with their signs. It is a loop because a sum of a thousand names is a thousand deep."""
    parts = []
    while isinstance(tree, ASTNode) and _symbol(tree) in ("+", "-"):
        *before, last = tree.args
        parts.append((_symbol(tree), last))
        if not before:
            return parts[::-1]
        [tree] = before
    return [("+", tree), *parts[::-1]]


def _has_stop(tree: Tree) -> bool:
    waiting = [tree]
    while waiting and _symbol(waiting[-1]) != ".":
        waiting += getattr(waiting.pop(), "args", ())
    return bool(waiting)


def _spelt(tree: Tree, binding: float = 0) -> str:
    """A part of a formula as arithmetic, in brackets if it binds less tightly than `binding`."""
    if isinstance(tree, Token):
        return quoted(tree.token) if tree.kind is Token.Kind.NAME else tree.token
    own = tree.operator.precedence
    if _symbol(tree) in ("+", "-"):
        text = " ".join(f"{sign} {_spelt(part, own + 1)}" for sign, part in _summands(tree)).removeprefix("+ ")
    else:
        sign = {"^": "**", "**": "**", ":": " * "}.get(_symbol(tree), f" {_symbol(tree)} ")
        text = sign.join(_spelt(part, own + at) for at, part in enumerate(tree.args)) or "."
    return f"({text})" if own < binding else text


def _arithmetic(tree: Tree, cause: str) -> InputError:
    return InputError(f"In the formula, {_spelt(tree)} {cause}. For arithmetic, write I({_spelt(tree)}).")


def full_rank_parts(terms: list[FormulaTerm], factors: set[Name]) -> list[list[list[tuple[Name, bool]]]]:
    """For each term, the products that span it. True marks a factor whose reference level is left out."""
    if not factors:
        return [[[(name, False) for name in term]] for term in terms]
    plain = [term for term in terms if factors.isdisjoint(term) and len(term) == 1]
    crossed = {name for term in terms if len(term) > 1 for name in term}
    if apart := {term for term in plain if term[0] not in crossed}:  # formulaic is slow on thousands of columns
        others = iter(full_rank_parts([term for term in terms if term not in apart], factors))
        return [[[(term[0], False)]] if term in apart else next(others) for term in terms]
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
