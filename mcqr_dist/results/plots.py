"""The figures of `plot` and of the report. Each draws into a figure, or a part of one, that it is given."""

from itertools import combinations, islice
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from mcqr_dist.inference.regions import Region
from mcqr_dist.results.contours import contour
from mcqr_dist.results.diagnostics import Survey
from mcqr_dist.results.record import Record
from mcqr_dist.text import printable

MAX_RESPONSES, MAX_TERMS, MAX_PANELS = 8, 40, 6

# A name with dollar signs must not be read as mathematics.
STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_INK, _ACCENT, _FAINT = "#1f4e79", "#d95f02", "#8a94a0"


def _short(name: str) -> str:
    return printable(name if len(name) <= 40 else f"{name[:24]}…{name[-15:]}")


def _panels(figure: Any, count: int, across: int, **sharing: Any) -> list[Any]:
    across = min(count, across)
    axes = figure.subplots(-(-count // across), across, squeeze=False, **sharing).ravel()
    for unused in axes[count:]:
        unused.remove()
    for axis in axes[:count]:
        axis.xaxis.set_major_locator(MaxNLocator(4))
    return list(axes[:count])


def _plain_log(axis: Any) -> None:
    """Label a logarithmic axis without mathematical text."""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(NullLocator())


def coefficients_height(fit: Record) -> float:
    return -(-min(len(fit.responses), MAX_RESPONSES) // 4) * (1.1 + 0.22 * min(len(fit.covariates), MAX_TERMS))


def draw_coefficients(figure: Any, fit: Record) -> None:
    terms = np.arange(min(len(fit.covariates), MAX_TERMS))
    for a, axis in enumerate(_panels(figure, min(len(fit.responses), MAX_RESPONSES), 4, sharey=True)):
        axis.axvline(0, color=_FAINT, linewidth=0.6)
        axis.plot(fit.least_squares[a, 1 + terms], terms, "x", color=_ACCENT, markersize=4, label="least squares")
        axis.hlines(terms, fit.ci_lower[a, terms], fit.ci_upper[a, terms], color=_INK)
        axis.plot(
            fit.coef[a, terms], terms, "o", color=_INK, markersize=3.5, label=f"MCQR, {100 * fit.level:g}% interval"
        )
        axis.set(title=_short(fit.responses[a]), ylim=(len(terms) - 0.5, -0.5))
        axis.set_yticks(terms, [_short(name) for name in fit.covariates[: len(terms)]])
    figure.legend(*axis.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)


def residuals_height(fit: Record) -> float:
    return 3.4 if len(fit.responses) == 3 else 6.4 if len(fit.responses) > 3 else 4.5


def draw_residuals(figure: Any, fit: Record, region: Region, rows: Survey | None) -> None:
    """Pairs of residuals under their contours. Without rows, the fit's own contours for its first two responses."""
    d, drawn = len(fit.responses), None if rows is None else rows.residuals[:, rows.random]
    if d == 1:
        [axis] = _panels(figure, 1, 1)
        if drawn is not None:
            axis.hist(drawn[0], 60, range=tuple(np.quantile(drawn[0], [0.005, 0.995])), color=_FAINT)
            grid = np.linspace(axis.get_xlim()[0], axis.get_xlim()[1], 2000)
            inside = grid[region.measure(grid[None])[0] <= region.radius(0.9)]
            axis.axvspan(inside.min(initial=0), inside.max(initial=0), color=_INK, alpha=0.15, label="90% region")
            axis.legend(frameon=False)
        axis.set(xlabel=f"residual of {_short(fit.responses[0])}", ylabel="rows in the sample")
        return
    pairs = list(islice(combinations(range(min(d, 4)), 2), 1 if drawn is None else MAX_PANELS))
    for pair, axis in zip(pairs, _panels(figure, len(pairs), 3), strict=True):
        own = d > 2 and drawn is not None
        shape, along = (Region.around(drawn[list(pair)]), (0, 1)) if own and drawn is not None else (region, pair)
        for level, colour in zip((0.5, 0.75, 0.9), (_INK, "#1b9e77", _ACCENT), strict=True):
            for number, line in enumerate(contour(shape, shape.radius(level), along)):
                axis.plot(*line.T, color=colour, linewidth=1.3, label=None if number else f"{level:.0%}")
        axis.margins(0.25)
        axis.set(xlim=axis.get_xlim(), ylim=axis.get_ylim())
        if drawn is not None:
            axis.plot(*drawn[list(pair)], ".", color=_FAINT, markersize=2.5, alpha=0.5, markeredgewidth=0, zorder=1)
        axis.set(
            xlabel=f"residual of {_short(fit.responses[pair[0]])}",
            ylabel=f"residual of {_short(fit.responses[pair[1]])}",
        )
    axis.legend(frameon=False, title="region")


def draw_rows(figure: Any, rows: Survey) -> None:
    by_order, by_leverage = figure.subplots(1, 2, sharey=True)
    size = np.maximum(rows.distance, 1e-2)
    by_order.plot(
        rows.index[rows.random], size[rows.random], ".", color=_INK, markersize=3, alpha=0.4, markeredgewidth=0
    )
    by_order.set(xlabel="row", ylabel="standardised residual length", yscale="log")
    by_order.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    by_leverage.plot(rows.leverage, size, ".", color=_INK, markersize=3, alpha=0.4, markeredgewidth=0)
    if (aside := rows.set_aside).any():
        for axis, across in ((by_order, rows.index), (by_leverage, rows.leverage)):
            axis.plot(across[aside], size[aside], "x", color=_ACCENT, markersize=4, label="set aside")
        by_leverage.legend(frameon=False)
    by_leverage.set(xlabel="leverage", xscale="log")
    _plain_log(by_order.yaxis)
    _plain_log(by_leverage.xaxis)


def draw_convergence(figure: Any, fit: Record) -> None:
    axis = figure.subplots()
    stages = np.array([step["stage"] for step in fit.history])
    sizes = np.maximum(np.array([step["moment_residual"] for step in fit.history], float), 1e-8)
    for stage in dict.fromkeys(stages):
        axis.plot(1 + np.flatnonzero(stages == stage), sizes[stages == stage], "o-", markersize=3, label=_short(stage))
    axis.axhline(fit.options["tol"], color=_FAINT, linestyle="--", label="tol")
    axis.set(xlabel="pass", ylabel="UᵀπX, in standard errors", yscale="log")
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    _plain_log(axis.yaxis)
    axis.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


def draw_bootstrap(figure: Any, fit: Record) -> None:
    assert fit.draws is not None
    chosen = [(a, j) for j in range(len(fit.covariates)) for a in range(len(fit.responses))][: 2 * 4]
    for (a, j), axis in zip(chosen, _panels(figure, len(chosen), 4), strict=True):
        axis.hist(fit.draws[:, a, j], 25, color=_FAINT, histtype="stepfilled")
        axis.axvspan(fit.ci_lower[a, j], fit.ci_upper[a, j], color=_INK, alpha=0.12)
        axis.axvline(fit.coef[a, j], color=_INK)
        axis.set(title=f"{_short(fit.responses[a])}\n{_short(fit.covariates[j])}", yticks=[])
        axis.xaxis.set_major_locator(MaxNLocator(2))


def overview(fit: Record, region: Region, rows: Survey | None) -> Figure:
    """The coefficients, above the residuals' contours."""
    with rc_context(STYLE):
        heights = [coefficients_height(fit), *[residuals_height(fit)] * (len(fit.responses) > 1 or rows is not None)]
        figure = Figure((9, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights).ravel()
        draw_coefficients(parts[0], fit)
        if len(parts) > 1:
            draw_residuals(parts[1], fit, region, rows)
    return figure
