"""The expressions inside a formula. They are parsed into a tree of listed operations and never run as code."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.data.rows import label_of
from mcqr_dist.data.tables.batches import Batch, Use
from mcqr_dist.data.tables.cells import Labels
from mcqr_dist.data.tables.table import fold
from mcqr_dist.errors import InputError

MAX_DEGREE = 10
_MAX_LENGTH = 1000

_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos", "floor")
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_ALLOWED = ", ".join([*_FUNCTIONS, "center", "scale", "poly", "days", "C", "lower", "I", "Q"])


@dataclass(eq=False)
class Node:
    """One operation. `state` is what center, scale and poly learnt from the whole table."""

    operation: Any  # a function of the inputs, or one of the words that `value` knows
    inputs: list["Node"] = field(default_factory=list)
    detail: Any = None
    state: Any = None

    def walk(self) -> Iterator["Node"]:
        for item in self.inputs:
            yield from item.walk()
        yield self

    def uses(self) -> list[Use]:
        return [node.detail for node in self.walk() if node.operation == "column"]

    def learners(self) -> list["Node"]:
        return [node for node in self.walk() if node.operation in ("center", "scale", "poly")]

    def value(self, batch: Batch) -> Any:
        """Numbers (n,), labels, or for poly an array (degree, n)."""
        inputs = [item.value(batch) for item in self.inputs]
        with np.errstate(all="ignore"):
            match self.operation:
                case "column":
                    return batch.values[self.detail]
                case "constant":
                    return np.broadcast_to(self.detail, batch.size)
                case "center":
                    return inputs[0] - self.state[0]
                case "scale":
                    return (inputs[0] - self.state[0]) / self.state[1]
                case "poly":
                    return np.asarray(self.state, float) @ powers(inputs[0], self.detail)
                case "lower":
                    return Labels.of(inputs[0].codes, [*map(fold, inputs[0].names)])
                case "levels":
                    levels, codes = np.unique(inputs[0], return_inverse=True)
                    return Labels.of(codes, [label_of(v) if np.isfinite(v) else None for v in levels.tolist()])
                case "is":
                    return np.array([name == self.detail for name in inputs[0].names] + [np.nan])[inputs[0].codes]
                case "compare":
                    return np.where(np.isnan(inputs[0]) | np.isnan(inputs[1]), np.nan, self.detail(*inputs))
            return self.operation(*inputs)


def powers(values: Floats, degree: int) -> Floats:
    return np.vander(values, degree + 1, increasing=True).T


@dataclass(frozen=True)
class Expression:
    root: Node
    is_factor: bool = False
    reference: str | None = None
    match_case: bool = False


def column(name: str, how: str) -> Node:
    return Node("column", detail=(name, how))


def parse_expression(text: str) -> Expression:
    return _Parser(text).expression()


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text

    def refuse(self, cause: str) -> InputError:
        return InputError(f"In the formula, {self.text[:80]} {cause}.")

    def expression(self) -> Expression:
        if len(self.text) > _MAX_LENGTH:
            raise self.refuse(f"is longer than {_MAX_LENGTH:,} characters")
        try:
            tree = ast.parse(re.sub("`([^`]*)`", lambda name: f"Q({name[1]!r})", self.text).strip(), mode="eval").body
            match _call(tree):
                case "C", [subject, *rest], keywords:
                    return self.factor(subject, rest, keywords)
                case "lower", [_], {}:
                    return Expression(self.labels(tree), True)
                case "poly", [subject, *rest], keywords if len(given := [*rest, *keywords.values()]) == 1:
                    degree = ast.literal_eval(given[0])
                    if keywords.keys() - {"degree"} or degree not in range(1, MAX_DEGREE + 1):
                        raise self.refuse(f"needs a degree from 1 to {MAX_DEGREE}")
                    return Expression(Node("poly", [Node("scale", [self.numbers(subject)])], int(degree)))
            return Expression(self.numbers(tree))
        except InputError:
            raise
        except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError) as error:
            raise self.refuse("cannot be understood. Put a name with spaces or signs in `backticks`") from error

    def factor(self, subject: ast.expr, rest: list[ast.expr], keywords: dict[Any, ast.expr]) -> Expression:
        match_case = "match_case" in keywords and bool(ast.literal_eval(keywords.pop("match_case")))
        given = [*rest, *keywords.values()]
        if len(given) > 1 or keywords.keys() - {"reference", "ref", "base", "contrasts"}:
            raise self.refuse("takes only a reference level, as in C(g, reference='a'), and match_case")
        if given and (contrast := _call(given[0])):  # as patsy and formulaic spell it
            given = [*contrast[1], *contrast[2].values()]
            if contrast[0] not in ("Treatment", "contr.treatment") or len(given) > 1:
                raise self.refuse("asks for a coding other than treatment contrasts")
        reference = label_of(ast.literal_eval(given[0])) if given else None
        return Expression(self.labels(subject), True, reference, match_case)

    def labels(self, tree: ast.expr) -> Node:
        if (name := _column_name(tree)) is not None:
            return column(name, "labels")
        match _call(tree):
            case "lower", [subject], {}:
                return Node("lower", [self.labels(subject)])
        return Node("levels", [self.numbers(tree)])

    def numbers(self, tree: ast.expr) -> Node:
        if (name := _column_name(tree)) is not None:
            return column(name, "numbers")
        match tree:
            case ast.Constant(value=int() | float() as value):
                return Node("constant", detail=float(value))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return Node(_OPERATORS[type(op)], [self.numbers(left), self.numbers(right)])
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return Node(_OPERATORS[type(op)], [self.numbers(operand)])
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [ast.Constant(value=str() as label)]):
                same = Node("is", [self.labels(left)], label)
                return same if isinstance(op, ast.Eq) else Node(np.subtract, [Node("constant", detail=1.0), same])
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                return Node("compare", [self.numbers(left), self.numbers(right)], _COMPARISONS[type(op)])
        match _call(tree):
            case function, [subject], keywords if not keywords:
                function = re.sub(r"^(np|numpy)\.", "", function)
                if function == "I":
                    return self.numbers(subject)
                if function == "days" and (name := _column_name(subject)) is not None:
                    return column(name, "days")
                if function in ("center", "scale", "standardize"):
                    return Node("center" if function == "center" else "scale", [self.numbers(subject)])
                if function in _FUNCTIONS:
                    return Node(_FUNCTIONS[function], [self.numbers(subject)])
        raise self.refuse(
            f"is not allowed. A formula may use arithmetic, comparisons and {_ALLOWED}. "
            "Put a name with spaces or signs in `backticks`"
        )


def _dotted(tree: ast.expr) -> str | None:
    parts = []
    while isinstance(tree, ast.Attribute):
        parts.append(tree.attr)
        tree = tree.value
    return reduce(lambda name, part: f"{name}.{part}", reversed(parts), tree.id) if isinstance(tree, ast.Name) else None


def _call(tree: ast.expr) -> tuple[str, list[ast.expr], dict[Any, ast.expr]] | None:
    if isinstance(tree, ast.Call) and (name := _dotted(tree.func)):
        return name, tree.args, {keyword.arg: keyword.value for keyword in tree.keywords}
    return None


def _column_name(tree: ast.expr) -> str | None:
    match _call(tree):
        case "Q", [ast.Constant(value=str() as name)], {}:
            return name
    return _dotted(tree)
