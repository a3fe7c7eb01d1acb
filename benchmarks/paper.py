"""Section 4 of the MCQR paper (Yang and Wang), with its Figures 2 and 3. Writes the plots to docs/figures."""

from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import mcqr_dist
from benchmarks.common import header, row, target
from benchmarks.studies import squared_error, study
from mcqr_dist.data.simulation import Design, toeplitz

FIGURES = Path(__file__).parents[1] / "docs" / "figures"
TOL = 0.1  # standard errors, which adds at most 1% to a squared error
SIZES, SHARES = range(100, 601, 100), np.arange(1, 11) / 20
LONG = {600: 1, 6000: 1, 60_000: 0.3, 10**6: 0.1}  # rows, and the share of the repetitions
STYLES = {
    "MCQR, default": {"color": "#1f4e79", "marker": "o", "linewidth": 2},
    "coordinate-wise CQR": {"color": "#1b9e77", "marker": "s"},
    "spatial median": {"color": "#d95f02", "marker": "^"},
    "least squares": {"color": "#777777", "marker": "x"},
    "MCQR, adaptive": {"color": "#7b3294", "marker": "D"},
    "MCQR, the paper's settings": {"color": "#5aa9e6", "marker": "o", "linestyle": "--"},
}
COMPARED = ("mcqr", "coordinatewise_cqr", "spatial_quantile", "least_squares", "adaptive")
PUBLISHED = {  # at n = 600, d = 2, p = 7, read off Figure 2 to about 0.1, in the order of STYLES
    "gaussian": (-3.8, -3.8, -3.5, -3.8),
    "t2": (-3.05, -3.15, -3.35, -1.75),
    "pareto": (-6.6, -5.8, -4.8, -2.2),
    "banana": (-6.3, -5.2, -4.8, -5.25),
}


def trial(n, d, p, noise, share, seed):
    """Each method's squared error, and then whether all converged. The slopes are the same in every repetition."""
    design = Design(p, d, noise, share)
    data = design.draw(n, seed)
    rivals = mcqr_dist.compare(data, tol=TOL)
    estimates, converged = [rivals.coef[name] for name in COMPARED], rivals.converged
    if n <= max(SIZES):  # without standardising no row is set aside either, so this is the paper's estimator
        settings = {"reference": "iid-gaussian", "reference_size": n, "standardize": False}
        fit = mcqr_dist.fit(data, tol=TOL, seed=seed, **settings)
        estimates, converged = [*estimates, fit.coef], converged and fit.converged
    return [*(squared_error(coef, design.coef, toeplitz(0.5, p)) for coef in estimates), converged]


def log_errors(results):
    unconverged.append(np.sum(results[:, -1] == 0))
    return np.log(results[:, :-1].mean(axis=0))


def draw(name, panels, columns, values, label, scale="linear"):
    """`panels` maps a title to the log errors (values, methods)."""
    rows = len(panels) // columns
    figure = Figure((max(2.9 * columns, 6.5), 2.5 * rows + 0.9), layout="constrained")
    for axis, (title, errors) in zip(figure.subplots(rows, columns, squeeze=False).flat, panels.items(), strict=True):
        for (method, style), curve in zip(STYLES.items(), np.transpose(errors), strict=False):
            axis.plot(values, curve, label=method, markersize=3.5, **style)
        axis.set_title(title, fontsize=10)
        axis.set(xlabel=label, xscale=scale)
    figure.supylabel("ln(mean squared error)", fontsize=10)
    handles = axis.get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=max(columns + 1, 2), frameon=False, fontsize=9)
    FIGURES.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURES / name, dpi=90, metadata={"Software": None})


def tabulate(what, lines):
    header(what, *list(STYLES)[: len(next(iter(lines.values())))])
    for name, errors in lines.items():
        row(name, *(f"{error:.2f}" for error in errors))


if __name__ == "__main__":
    unconverged = []
    with study(__doc__, 100) as repeat:
        by_size = {
            f"{noise}, d = {d}, p = {p}": [log_errors(repeat(trial, n, d, p, noise, None)) for n in SIZES]
            for (d, p), noise in product(((2, 7), (4, 10)), PUBLISHED)
        }
        draw("paper-figure-2.png", by_size, 4, SIZES, "rows")
        tabulate("600 rows", {title: errors[-1] for title, errors in by_size.items()})
        for noise, published in PUBLISHED.items():
            errors = by_size[f"{noise}, d = 2, p = 7"][-1]
            gaps, own = errors[:3] - published[:3], errors[-1] - published[0]
            target(f"{noise}: the paper's estimator less its published value", own, abs(own) <= 0.25)
            target(f"{noise}: the default less the published MCQR", gaps[0], gaps[0] <= 0.25)
            target(f"{noise}: the robust rivals' largest distance", (off := np.abs(gaps[1:]).max()), off <= 0.25)

        by_share = {
            f"{noise}, d = {d}, p = {p}": [log_errors(repeat(trial, 200, d, p, noise, share)) for share in SHARES]
            for noise, (d, p) in product(("pareto-mix", "gaussian-mix"), ((1, 7), (2, 7), (4, 10)))
        }
        draw("paper-figure-3.png", by_share, 3, SHARES, "share of outliers")
        lines = {f"{title}, {SHARES[at]:.0%}": errors[at] for title, errors in by_share.items() for at in (1, 5, 9)}
        tabulate("200 rows", lines)

        long = {f"{n:,}": log_errors(repeat(trial, n, 2, 7, "pareto", None, share=s))[:5] for n, s in LONG.items()}
        draw("million-rows.png", {"pareto, d = 2, p = 7": [*long.values()]}, 1, [*LONG], "rows", "log")
        tabulate("rows", long)
    target("repetitions in which a method did not converge", sum(unconverged), not any(unconverged))
