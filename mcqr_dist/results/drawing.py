"""What the figures share: their style, their layout, and how rows are marked."""

from contextlib import AbstractContextManager

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.results.diagnostics import Survey
from mcqr_dist.text import printable

INK, ACCENT, GREEN, FAINT = "#1f4e79", "#d95f02", "#1b9e77", "#8a94a0"


def styled() -> AbstractContextManager[None]:
    """A name with dollar signs must not be read as mathematics."""
    return rc_context(
        {
            "text.parse_math": False,
            "text.usetex": False,
            "font.size": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
        }
    )


def short(name: str, length: int = 40) -> str:
    return printable(name if len(name) <= length else f"{name[: 3 * length // 5]}…{name[-(3 * length // 8) :]}")


def panels(figure: FigureBase, count: int, across: int, sharey: bool = False) -> list[Axes]:
    across = min(count, across)
    axes = figure.subplots(-(-count // across), across, squeeze=False, sharey=sharey).ravel()
    for unused in axes[count:]:
        unused.remove()
    for axis in axes[:count]:
        axis.xaxis.set_major_locator(MaxNLocator(4))
    return list(axes[:count])


def legend_below(figure: FigureBase, axes: list[Axes]) -> None:
    """One legend for all that the panels have labelled."""
    found = {label: mark for axis in axes for mark, label in zip(*axis.get_legend_handles_labels(), strict=True)}
    if found:
        figure.legend(found.values(), found, loc="outside lower center", ncols=5, frameon=False)


def scatter(axis: Axes, rows: Survey, across: Floats | Integers, up: Floats, labelled: int = 5) -> None:
    """The shown rows, with crosses for those that are set aside and the numbers of the `labelled` worst."""
    aside, few = rows.shown.set_aside, len(up) < 300
    axis.plot(
        across[~aside], up[~aside], ".", color=FAINT, markersize=7 if few else 3, alpha=0.9 if few else 0.5, mew=0
    )
    if aside.any():
        axis.plot(across[aside], up[aside], "x", color=ACCENT, markersize=4, mew=0.8, label="set aside")
    worst = np.flatnonzero(np.isin(rows.shown.index, [outlier["row"] for outlier in rows.outliers[:labelled]]))
    worst = worst[np.argsort(across[worst], kind="stable")]
    # The worst rows crowd together, so their numbers are spread along the nearer edge.
    high = up[worst] >= np.median(up)
    # Clipping each line at its label and its point would take a fifth of a report's time.
    line = {"arrowstyle": "-", "color": FAINT, "linewidth": 0.4, "patchA": None, "shrinkA": 0, "shrinkB": 0}
    for near, edge, start in ((worst[high], 1.0, 0), (worst[~high], 0.01, 1)):
        for place, at in enumerate(near):
            axis.annotate(
                str(rows.shown.index[at]),
                (across[at], up[at]),
                ((place + 0.5) / len(near), edge),
                textcoords="axes fraction",
                ha="center",
                va="bottom",
                fontsize=7,
                arrowprops=line | {"relpos": (0.5, start)},
            )
    axis.margins(y=0.12)
