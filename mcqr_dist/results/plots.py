"""The figures of `plot`, and those of the report that show the fit itself. Each draws into the figure it is given."""

from itertools import combinations, islice
from typing import cast

import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator, NullLocator

from mcqr_dist.arrays import Floats
from mcqr_dist.inference.regions import Region
from mcqr_dist.results.contours import contour
from mcqr_dist.results.diagnostics import SHOWN_ROWS, Survey
from mcqr_dist.results.drawing import ACCENT, FAINT, GREEN, INK, legend_below, panels, scatter, short, styled
from mcqr_dist.results.record import Record

MAX_RESPONSES, MAX_TERMS, MAX_PANELS = 8, 40, 6
_WILD = 4  # an interval this many times as wide as the usual one, and as its estimate is large, may leave the picture


def _plain_log(axis: Axis) -> None:
    """Label a logarithmic axis without mathematical text."""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(NullLocator())


def coefficients_height(fit: Record) -> float:
    return -(-min(len(fit.responses), MAX_RESPONSES) // 4) * (1.1 + 0.22 * min(len(fit.covariates), MAX_TERMS))


def _limits(coef: Floats, lower: Floats, upper: Floats) -> tuple[float, float]:
    """Room for zero and for every slope with its interval, unless the interval is so wide that it says little."""
    widths = upper - lower
    known = np.sort(widths[np.isfinite(widths)])
    usual = known[(len(known) - 1) // 2] if len(known) else np.inf
    wild = widths > np.maximum(_WILD * usual, np.abs(coef) / 2)
    ends = np.r_[0, coef[~wild], lower[~wild], upper[~wild]]
    low, high = np.nanmin(ends), np.nanmax(ends)
    margin = 0.15 * (high - low) or 1.0
    return low - margin, high + margin


def draw_coefficients(figure: FigureBase, fit: Record) -> None:
    terms = np.arange(min(len(fit.covariates), MAX_TERMS))
    axes = panels(figure, min(len(fit.responses), MAX_RESPONSES), 4, sharey=True)
    for a, axis in enumerate(axes):
        coef, lower, upper = fit.coef[a, terms], fit.ci_lower[a, terms], fit.ci_upper[a, terms]
        linear, (low, high) = fit.least_squares[a, 1 + terms], _limits(coef, lower, upper)
        # Least squares may widen the picture, but not so far as to flatten the rest.
        near = linear[(linear > 2 * low - high) & (linear < 2 * high - low)]
        low, high = min(low, 1.05 * near.min(initial=0)), max(high, 1.05 * near.max(initial=0))
        axis.axvline(0, color=FAINT, linewidth=0.6)
        axis.plot(linear, terms, "x", color=ACCENT, markersize=4, label="least squares")
        axis.hlines(terms, lower, upper, color=INK)
        for colour, least, most in ((ACCENT, linear, linear), (INK, lower, upper)):
            for edge, marker, cut in ((low, "<", terms[least < low]), (high, ">", terms[most > high])):
                if len(cut):
                    axis.plot([edge] * len(cut), cut, marker, color=colour, markersize=4, clip_on=False)
        axis.plot(coef, terms, "o", color=INK, markersize=3.5, label=f"MCQR, {100 * fit.level:g}% interval")
        axis.set(title=short(fit.responses[a]), xlim=(low, high), ylim=(max(len(terms), 1) - 0.5, -0.5))
        axis.set_yticks(terms, [short(name) for name in fit.covariates[: len(terms)]])
    legend_below(figure, axes)


def residuals_height(fit: Record) -> float:
    return 3.4 if len(fit.responses) == 3 else 6.4 if len(fit.responses) > 3 else 4.5


def draw_residuals(figure: FigureBase, fit: Record, region: Region, rows: Survey | None) -> None:
    """Pairs of standardised residuals under their contours. Without rows, the first two responses' contours."""
    d, drawn = len(fit.responses), None
    if rows is not None:
        drawn = rows.random.standardised[:, :: -(-len(rows.random.index) // SHOWN_ROWS)]
        if d == 1:
            _draw_histogram(figure, fit.responses[0], region, drawn[0])
            return
    pairs = list(islice(combinations(range(min(d, 4)), 2), 1 if drawn is None else MAX_PANELS))
    for pair, axis in zip(pairs, panels(figure, len(pairs), 3), strict=True):
        shape, along = (Region.around(drawn[list(pair)]), (0, 1)) if d > 2 and drawn is not None else (region, pair)
        for level, colour in zip((0.5, 0.75, 0.9), (INK, GREEN, ACCENT), strict=True):
            for number, line in enumerate(contour(shape, shape.radius(level), along)):
                axis.plot(*line.T, color=colour, linewidth=1.3, label=None if number else f"{level:.0%}")
        axis.margins(0.25)
        axis.set(xlim=axis.get_xlim(), ylim=axis.get_ylim())
        if drawn is not None:
            axis.plot(*drawn[list(pair)], ".", color=FAINT, markersize=2.5, alpha=0.5, markeredgewidth=0, zorder=1)
        axis.set(
            xlabel=f"residual of {short(fit.responses[pair[0]])}",
            ylabel=f"residual of {short(fit.responses[pair[1]])}",
        )
    if axis.get_legend_handles_labels()[0]:
        axis.legend(frameon=False, title="region")


def _draw_histogram(figure: FigureBase, response: str, region: Region, residuals: Floats) -> None:
    [axis] = panels(figure, 1, 1)
    bins, ends = min(60, 2 + len(residuals) // 2), np.quantile(residuals, [0.005, 0.995])
    axis.hist(residuals, bins, range=tuple(ends), color=FAINT)
    grid = np.linspace(*axis.get_xlim(), 2000)
    inside = grid[region.measure(grid[None])[0] <= region.radius(0.9)]
    axis.axvspan(inside.min(initial=0), inside.max(initial=0), color=INK, alpha=0.15, label="90% region")
    axis.legend(frameon=False)
    axis.set(xlabel=f"residual of {short(response)}", ylabel="rows in the sample")


def draw_rows(figure: FigureBase, fit: Record, rows: Survey) -> None:
    """Distance against row number, and against leverage unless effects were absorbed, which it knows nothing of."""
    drawn, (by_order, *others) = rows.shown, panels(figure, 1 if fit.absorbed else 2, 2, sharey=True)
    distance = np.clip(drawn.distance, 1e-2, 1e9)
    scatter(by_order, rows, drawn.index, distance)
    by_order.set(xlabel="row", ylabel="standardised residual length", yscale="log")
    by_order.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    _plain_log(by_order.yaxis)
    for by_leverage in others:
        scatter(by_leverage, rows, np.minimum(drawn.leverage, 1e9), distance)
        by_leverage.set(xlabel="leverage", xscale="log")
        _plain_log(by_leverage.xaxis)
    legend_below(figure, [by_order])


def draw_convergence(figure: FigureBase, fit: Record) -> None:
    [axis] = panels(figure, 1, 1)
    stages = np.array([step["stage"] for step in fit.history])
    sizes = np.maximum(np.array([step["moment_residual"] for step in fit.history], float), 1e-8)
    for stage in dict.fromkeys(stages):
        axis.plot(1 + np.flatnonzero(stages == stage), sizes[stages == stage], "o-", markersize=3, label=short(stage))
    axis.axhline(cast(float, fit.options["tol"]), color=FAINT, linestyle="--", label="tol")
    axis.set(xlabel="pass", ylabel="UᵀπX, in standard errors", yscale="log")
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    _plain_log(axis.yaxis)
    axis.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


def draw_bootstrap(figure: FigureBase, fit: Record) -> None:
    assert fit.draws is not None
    chosen = np.argwhere(np.isfinite(fit.draws).all(axis=0).T)[: 2 * 4, ::-1]
    for (a, j), axis in zip(chosen, panels(figure, len(chosen), 4), strict=True):
        axis.hist(fit.draws[:, a, j], 25, color=FAINT, histtype="stepfilled")
        axis.axvspan(fit.ci_lower[a, j], fit.ci_upper[a, j], color=INK, alpha=0.12)
        axis.axvline(fit.coef[a, j], color=INK)
        axis.set(title=f"{short(fit.responses[a])}\n{short(fit.covariates[j])}", yticks=[])
        axis.xaxis.set_major_locator(MaxNLocator(2))


def overview(fit: Record, region: Region, rows: Survey | None) -> Figure:
    """The coefficients, above the residuals' contours."""
    with styled():
        heights = [coefficients_height(fit), *[residuals_height(fit)] * (len(fit.responses) > 1 or rows is not None)]
        figure = Figure((9, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights).ravel()
        draw_coefficients(parts[0], fit)
        if len(parts) > 1:
            draw_residuals(parts[1], fit, region, rows)
    return figure
