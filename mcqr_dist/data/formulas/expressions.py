"""The expressions inside a formula. They are parsed into a tree of listed operations and never run as code."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.data.formulas.splines import spline_basis
from mcqr_dist.data.rows import label_of
from mcqr_dist.data.tables.batches import Batch, Use
from mcqr_dist.data.tables.cells import Labels
from mcqr_dist.data.tables.table import fold
from mcqr_dist.errors import InputError

MAX_DEGREE = 10
MAX_SPLINE_DF = 100
_MAX_LENGTH = 1000

_FUNCTIONS: dict[str, np.ufunc] = {
    name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos", "floor")
}
_OPERATORS: dict[type, np.ufunc] = {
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
_COMPARISONS: dict[type, np.ufunc] = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_ALLOWED = ", ".join([*_FUNCTIONS, "center", "scale", "poly", "bs", "cr", "days", "C", "lower", "I", "Q"])
_OUR_SPELLINGS = {  # of what R and others call these, for the first argument and for all of them joined by +
    **dict.fromkeys(("factor", "ordered", "c"), "C({first})"),
    **dict.fromkeys(("ns", "s", "rcs"), "cr({first}, df=5)"),
    "cbind": "{joined}",
    "relevel": "C({first}, reference='level')",
    "ln": "log({first})",
    "offset": "I(y - {first}) as the response",
}


@dataclass(eq=False)
class Node:
    """One operation. `state` is what center, scale, poly, bs and cr learnt from the whole table."""

    operation: str | np.ufunc  # a function of the inputs, or one of the words that `value` knows
    inputs: list["Node"] = field(default_factory=list)
    detail: Any = None  # a column's use, a constant, a label, a comparison, or the shape of `state`
    state: Floats | None = None
    width: int = 0  # how many columns poly, bs or cr makes

    def walk(self) -> Iterator["Node"]:
        for item in self.inputs:
            yield from item.walk()
        yield self

    def uses(self) -> list[Use]:
        return [node.detail for node in self.walk() if node.operation == "column"]

    def learners(self) -> list["Node"]:
        return [node for node in self.walk() if node.operation in ("center", "scale", "poly", "bs", "cr")]

    def value(self, batch: Batch) -> Any:
        """Numbers (n,), labels, or for poly, bs and cr an array (columns, n)."""
        inputs = [item.value(batch) for item in self.inputs]
        with np.errstate(all="ignore"):
            match self.operation:
                case "column":
                    return batch.values[self.detail]
                case "constant":
                    return np.broadcast_to(self.detail, batch.size)
                case "center" | "scale" | "poly" | "bs" | "cr":
                    return self._learnt(inputs[0])
                case "lower":
                    return Labels.of(inputs[0].codes, [*map(fold, inputs[0].names)], ordered=inputs[0].ordered)
                case "levels":
                    levels, codes = np.unique(inputs[0], return_inverse=True)
                    return Labels.of(codes, [label_of(v) if np.isfinite(v) else None for v in levels.tolist()])
                case "is":
                    return np.array([name == self.detail for name in inputs[0].names] + [np.nan])[inputs[0].codes]
                case "compare":
                    return np.where(np.isnan(inputs[0]) | np.isnan(inputs[1]), np.nan, self.detail(*inputs))
            assert isinstance(self.operation, np.ufunc)
            return self.operation(*inputs)

    def _learnt(self, x: Floats) -> Floats:
        assert self.state is not None
        match self.operation:
            case "center":
                return x - self.state[0]
            case "scale":
                return (x - self.state[0]) / self.state[1]
            case "poly":
                return self.state @ powers(x, self.width)
        return spline_basis(str(self.operation), self.state, self.width, x)


def powers(values: Floats, degree: int) -> Floats:
    return np.vander(values, degree + 1, increasing=True).T


@dataclass(frozen=True)
class Expression:
    root: Node
    is_factor: bool = False
    reference: str | None = None
    match_case: bool = False

    @property
    def width(self) -> int:
        """How many columns it makes if it is a basis, and otherwise 0."""
        return self.root.width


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
                case "lower", [_], keywords if not keywords:
                    return Expression(self.labels(tree), True)
                case "poly", [subject, *rest], keywords if len(given := [*rest, *keywords.values()]) == 1:
                    degree = ast.literal_eval(given[0])
                    if keywords.keys() - {"degree"} or degree not in range(1, MAX_DEGREE + 1):
                        raise self.refuse(f"needs a degree from 1 to {MAX_DEGREE}")
                    scaled = Node("scale", [self.numbers(subject)], (2,))
                    return Expression(Node("poly", [scaled], (degree, degree + 1), width=int(degree)))
                case "bs" | "cr" as kind, [subject, *rest], keywords:
                    return Expression(self.spline(kind, subject, rest, keywords))
            return Expression(self.numbers(tree))
        except InputError:
            raise
        except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError) as error:
            raise self.refuse("cannot be understood. Put a name with spaces or signs in `backticks`") from error

    def spline(self, kind: str, subject: ast.expr, rest: list[ast.expr], keywords: dict[str, ast.expr]) -> Node:
        degree = ast.literal_eval(keywords.pop("degree")) if kind == "bs" and "degree" in keywords else 3
        given = [*rest, *keywords.values()]
        if len(given) > 1 or keywords.keys() - {"df"} or degree not in (1, 2, 3):
            raise self.refuse("takes only df, as in bs(x, df=5), and for bs a degree of 1, 2 or 3")
        df, least = ast.literal_eval(given[0]) if given else 5, degree if kind == "bs" else 2
        if df not in range(int(least), MAX_SPLINE_DF + 1):
            raise self.refuse(f"needs df, its number of columns, from {least} to {MAX_SPLINE_DF}")
        knots = df + 2 - degree if kind == "bs" else df + 1
        return Node(kind, [self.numbers(subject)], (int(knots),), width=int(df))

    def factor(self, subject: ast.expr, rest: list[ast.expr], keywords: dict[str, ast.expr]) -> Expression:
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
            case "lower", [subject], keywords if not keywords:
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
            case ast.BinOp(op=ast.BitXor()):
                raise self.refuse(f"uses ^ for a power. Write {self.text.replace('^', '**').replace(' ** ', '**')}")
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
                    return Node("center" if function == "center" else "scale", [self.numbers(subject)], (2,))
                if function in _FUNCTIONS:
                    return Node(_FUNCTIONS[function], [self.numbers(subject)])
        match _call(tree):
            case function, [_, *_] as given, _ if function in _OUR_SPELLINGS:
                parts = [*map(ast.unparse, given)]
                ours = _OUR_SPELLINGS[function].format(first=parts[0], joined=" + ".join(parts))
                raise self.refuse(f"is not allowed. Write {ours}")
            case "poly" | "bs" | "cr" as function, _, _:
                raise self.refuse(f"is not allowed. {function}(x, 3) takes one column, and goes inside no function")
        raise self.refuse(
            f"is not allowed. A formula may use arithmetic, comparisons and {_ALLOWED}. "
            "Put a name with spaces or signs in `backticks`"
        )


def _dotted(tree: ast.expr) -> str | None:
    parts = []
    while isinstance(tree, ast.Attribute):
        parts.append(tree.attr)
        tree = tree.value
    return ".".join([tree.id, *reversed(parts)]) if isinstance(tree, ast.Name) else None


def _call(tree: ast.expr) -> tuple[str, list[ast.expr], dict[str, ast.expr]] | None:
    if isinstance(tree, ast.Call) and (name := _dotted(tree.func)):
        return name, tree.args, {keyword.arg or "**": keyword.value for keyword in tree.keywords}
    return None


def _column_name(tree: ast.expr) -> str | None:
    match _call(tree):
        case "Q", [ast.Constant(value=str() as name)], {}:
            return name
    return _dotted(tree)
