"""The report's pictures of what a model misses. Each function lists panels, which `draw_panels` lays out."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from scipy.special import stdtrit

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.formulas.encoding import Encoding, Variable
from mcqr_dist.data.formulas.splines import spline_basis
from mcqr_dist.inference.regions import Region
from mcqr_dist.results.diagnostics import CHECKED_LEVEL, Survey
from mcqr_dist.results.drawing import FAINT, GREEN, INK, legend_below, panels, scatter, short
from mcqr_dist.results.record import Record

Panel = Callable[[Axes], None]
View = Literal["fitted", "numbers", "levels"]

MAX_CHECKED, MAX_PANELS = 4, 24  # responses, and panels in a figure
_MOST_BINS, _ROWS_PER_BIN, _NAMED_LEVELS = 20, 10, 20


def _across(count: int) -> int:
    return 2 if count <= 4 else 3 if count % 2 else 4


def height(drawers: Sequence[Panel]) -> float:
    across = _across(len(drawers))
    return 0.3 * bool(drawers) + -(-len(drawers) // across) * (1.2 + 3.6 / across)


def draw_panels(figure: FigureBase, drawers: Sequence[Panel]) -> None:
    axes = panels(figure, len(drawers), _across(len(drawers)))
    for draw, axis in zip(drawers, axes, strict=True):
        draw(axis)
    legend_below(figure, axes)


def against_fitted(fit: Record, region: Region, rows: Survey) -> Sequence[Panel]:
    """For each response, its residuals against its fitted value, and the coverage along that."""

    def residuals(a: int, axis: Axes) -> None:
        _residuals(axis, rows, a, rows.shown.fitted[a], rows.random.fitted[a], "fitted")
        axis.set(xlabel=f"fitted {short(fit.responses[a])}", ylabel="residual")

    def coverage(a: int, axis: Axes) -> None:
        drawn = rows.random
        fifths = np.array_split(np.argsort(drawn.fitted[a], kind="stable"), min(5, len(drawn.index)))
        places, sizes = 1 + np.arange(len(fifths)), np.array([*map(len, fifths)])
        chance = 200 * np.sqrt(CHECKED_LEVEL * (1 - CHECKED_LEVEL) / sizes.mean())
        axis.axhspan(100 * CHECKED_LEVEL - chance, 100 * CHECKED_LEVEL + chance, color=FAINT, alpha=0.2, linewidth=0)
        axis.axhline(100 * CHECKED_LEVEL, color=FAINT, linewidth=0.6)
        held = {"region": (drawn.radius <= region.radius(CHECKED_LEVEL), "s-", INK)}
        if region.ends is not None:
            lower, upper = drawn.ends[:, a]
            held["interval"] = ((lower <= drawn.residuals[a]) & (drawn.residuals[a] <= upper), "o-", GREEN)
        for name, (inside, style, colour) in held.items():
            shares = [100 * inside[fifth].mean() for fifth in fifths]
            axis.plot(places, shares, style, color=colour, markersize=4, label=f"in the {CHECKED_LEVEL:.0%} {name}")
        axis.set(xlabel=f"fifth of the fitted {short(fit.responses[a])}", ylabel="% of rows", xticks=places)
        axis.set_ylim(min(75, axis.get_ylim()[0]), 101)

    return [partial(draw, a) for a in range(min(len(fit.responses), MAX_CHECKED)) for draw in (residuals, coverage)]


def against_covariates(fit: Record, rows: Survey) -> Sequence[Panel]:
    """Each response's residuals against each column that the covariates are made of."""
    variables = [] if fit.encoding is None else Encoding.from_dict(fit.encoding).variables
    orders = {variable.expression.root.uses()[0][0]: variable.levels for variable in variables if variable.levels}

    def draw(name: str, a: int, axis: Axes) -> None:
        shown, sampled = rows.shown.variables[name], rows.random.variables[name]
        if shown.dtype == object:
            present = {*shown, *sampled}
            levels = [*dict.fromkeys([level for level in orders.get(name, []) if level in present] + sorted(present))]
            codes = {level: code for code, level in enumerate(levels)}
            shown, sampled = (np.array([codes[label] for label in labels], float) for labels in (shown, sampled))
            shown += np.random.default_rng(0).uniform(-0.25, 0.25, len(shown))
            named = [short(level, 12) for level in levels] if len(levels) <= _NAMED_LEVELS else []
            axis.set_xticks(range(len(named)), named, fontsize=7, rotation=90 if len("".join(named)) > 20 else 0)
            _residuals(axis, rows, a, shown, sampled, "levels")
        else:
            _residuals(axis, rows, a, shown, sampled, "numbers")
        axis.set(xlabel=short(name, 30), ylabel=f"residual of {short(fit.responses[a], 18)}")

    made = {variable.text for variable in variables if _is_spline(variable)}
    names, responses = [name for name in rows.shown.variables if name not in made], fit.responses[:MAX_CHECKED]
    return [partial(draw, name, a) for name in names[:MAX_PANELS] for a in range(len(responses))][:MAX_PANELS]


def splines(fit: Record, rows: Survey) -> Sequence[Panel]:
    """Each spline's curve for each response, and for each thing that it is multiplied by."""
    if fit.encoding is None:
        return []
    encoding, curves = Encoding.from_dict(fit.encoding), defaultdict(list)
    for column, covariate in enumerate(encoding.covariates):
        for at, component in covariate.parts:
            if _is_spline(encoding.variables[at]):
                curves[at, tuple(part for part in covariate.parts if part[0] != at)].append((column, component))

    def described(at: int, component: int | None) -> str:
        variable = encoding.variables[at]
        which = component if variable.levels is None or component is None else variable.levels[component]
        return variable.text if component is None else f"{variable.text}[{which}]"

    return [
        partial(
            _curve, fit, rows, a, encoding.variables[at], [described(*part) for part in others], np.array(columns).T
        )
        for (at, others), columns in curves.items()
        for a in range(min(len(fit.responses), MAX_CHECKED))
    ][:MAX_PANELS]


def _is_spline(variable: Variable) -> bool:
    return variable.expression.root.operation in ("bs", "cr")


def _curve(fit: Record, rows: Survey, a: int, spline: Variable, times: list[str], parts: Integers, axis: Axes) -> None:
    """`parts` (2, k) holds the spline's covariates, and the column of its basis that each is."""
    node, (columns, components) = spline.expression.root, parts
    assert node.state is not None
    knots, mean = node.state, 0 if times else np.array(fit.design["mean"])[columns, None]

    def basis(x: Floats) -> Floats:
        return spline_basis(str(node.operation), knots, node.width, x)[components] - mean

    grid, at = np.linspace(knots[0], knots[-1], 200), a * (1 + len(fit.covariates)) + 1 + columns
    scaled = basis(grid) * fit.std_error[a, columns, None]
    error = np.sqrt(np.maximum(np.sum(scaled * (fit.correlation[np.ix_(at, at)] @ scaled), axis=0), 0))
    curve, half = fit.coef[a, columns] @ basis(grid), error * stdtrit(fit.degrees_of_freedom, (1 + fit.level) / 2)
    if not times and spline.text in rows.random.variables:
        x = rows.random.variables[spline.text]
        middle, median = _binned(rows, x, rows.random.residuals[a] + fit.coef[a, columns] @ basis(x))[0]
        axis.plot(middle, median, "o", color=GREEN, markersize=4, label="curve plus median residual")
    band = f"{100 * fit.level:g}% band"
    axis.fill_between(grid, curve - half, curve + half, color=INK, alpha=0.25, linewidth=0, label=band, zorder=3)
    axis.plot(grid, curve, color=INK, label="curve", zorder=4)
    axis.set(xlabel=" × ".join(short(name, 30) for name in (spline.text, *times)), ylabel=short(fit.responses[a], 24))


def _binned(rows: Survey, across: Floats, *values: Floats, levels: bool = False) -> Floats:
    """The median and the quartiles (3, 1 + len(values), bins) of the random rows that are kept, in bins of `across`."""
    aside = rows.random.set_aside
    columns = np.vstack([across, *values])[:, ~aside | aside.all()]
    columns = columns[:, np.argsort(columns[0], kind="stable")]
    count = int(np.clip(columns.shape[1] // _ROWS_PER_BIN, 1, _MOST_BINS))
    # Tied values share a bin, and the outer bins are split again, since that is where models fail.
    shares = np.r_[np.arange(count) / count, [0.01, 0.99] * (columns.shape[1] > 200 * _ROWS_PER_BIN)]
    edges = np.unique(columns[0]) if levels else np.quantile(columns[0], shares, method="lower")
    bins = np.split(columns, np.unique(np.searchsorted(columns[0], edges))[1:], axis=1)
    return np.stack([np.quantile(part, [0.5, 0.25, 0.75], axis=1) for part in bins], axis=-1)


def _drawn_in(values: Floats, lines: Floats, room: float) -> Floats:
    """Values brought to within `room` times the range of some lines from them, so that the lines are not flattened."""
    low, high = np.nanmin(lines), np.nanmax(lines)
    return np.clip(values, low - room * (high - low), high + room * (high - low)) if high > low else values


def _residuals(axis: Axes, rows: Survey, a: int, shown: Floats, sampled: Floats, view: View) -> None:
    """Residuals against a variable. Their medians lie between their intervals' ends if it is the fitted value."""
    binned = _binned(rows, sampled, rows.random.residuals[a], *rows.random.ends[:, a], levels=view == "levels")
    (middle, median, *ends), has_ends = binned[0], view == "fitted" and np.isfinite(binned).all()
    bounds, name = (np.array(ends), f"{CHECKED_LEVEL:.0%} interval") if has_ends else (binned[1:, 1], "quartiles")
    up = _drawn_in(rows.shown.residuals[a], np.r_[median, bounds.ravel()], 0.5 if has_ends else 1.5)
    scatter(axis, rows, shown if view == "levels" else _drawn_in(shown, middle, 4), up, 5 if view == "fitted" else 3)
    axis.axhline(0, color="black", linewidth=0.6)
    style = "_" if view == "levels" or len(middle) == 1 else "-"
    axis.plot(middle, median, style, color=INK, markersize=9, mew=2, linewidth=1.8, label="median")
    axis.plot(middle, bounds.T, style, color=GREEN, markersize=9, linewidth=1, label=name)
