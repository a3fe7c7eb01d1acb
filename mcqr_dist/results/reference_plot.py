"""The figure of an adaptive fit's learnt reference."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from mcqr_dist.results.drawing import FAINT, INK, short
from mcqr_dist.results.record import Record, SavedReference
from mcqr_dist.transport.references import make_reference

HEIGHT = 3.2
_MOST_PANELS = 4


def draw_reference(figure: FigureBase, fit: Record) -> None:
    """The first few terms' references over the Gaussian one, in whitened units. The fit must be adaptive."""
    assert fit.adaptive is not None
    shown = list(zip(fit.terms or [], fit.adaptive["references"][:_MOST_PANELS], strict=False))
    for at, (term, reference) in enumerate(shown):
        axis = figure.add_subplot(1, len(shown), at + 1, title=short(", ".join(term["responses"]), 36))
        _draw_term(axis, reference, len(term["responses"]))
    figure.legend(*axis.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)


def _draw_term(axis: Axes, reference: SavedReference, k: int) -> None:
    if reference["points"] is None:
        lengths, images = np.transpose(reference["profile"] or [[0, 0]])
        axis.plot(lengths, lengths, color=FAINT, label="Gaussian")
        axis.plot(lengths, images, color=INK, label="learnt")
        axis.set(xlabel="length of a residual", ylabel="length of its score")
        axis.set(xlim=(0, 3 * np.sqrt(k)), ylim=(0, 3 * np.sqrt(k)))
        return
    points = np.array(reference["points"])
    gaussian = make_reference("gaussian", len(points), k, 0)
    for values, colour, label in ((gaussian, FAINT, "Gaussian"), (points, INK, "learnt")):
        if k == 1:
            axis.plot((np.arange(len(values)) + 0.5) / len(values), np.sort(values[:, 0]), color=colour, label=label)
            axis.set(xlabel="rank of a residual", ylabel="its score")
        else:
            axis.plot(values[:, 0], values[:, 1], "o", color=colour, markersize=2.5, label=label)
            axis.set(xlabel="first score", ylabel="second score", aspect="equal", adjustable="datalim")
