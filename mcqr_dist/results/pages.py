"""A fit as HTML. The templates escape everything that they are given."""

import base64
import io
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from mcqr_dist.inference.regions import Region
from mcqr_dist.results import tables
from mcqr_dist.results.diagnostics import LEVELS, Survey
from mcqr_dist.results.record import Record
from mcqr_dist.text import outlier_cells


@cache
def _templates() -> Environment:
    return Environment(loader=PackageLoader("mcqr_dist.results"), autoescape=True, undefined=StrictUndefined)


def notebook_view(fit: Record) -> str:
    return (
        _templates()
        .get_template("summary.html")
        .render(cells=tables.cells(fit.narrowed()), facts=tables.facts(fit), notes=fit.notes)
    )


def _followed(fit: Record, region: Region) -> dict[str, list[str]]:
    """The covariates and fitted values that the residuals' centre and their width were found to follow."""
    names = [*fit.covariates, *(f"the fitted {name}" for name in fit.responses)]
    ramps = [] if region.interval_spread is None else region.interval_spread.ramps
    return {
        curve: [names[at] for at in sorted({ramp.variable for ramp in ramps if ramp.heights[parts].any()})]
        for curve, parts in (("centre", slice(0, 1)), ("width", slice(1, 3)))
    }


def report_page(whole: Record, region: Region, rows: Survey) -> str:
    from matplotlib.figure import Figure

    from mcqr_dist.results import checks, plots, reference_plot
    from mcqr_dist.results.drawing import styled

    def picture(draw: Callable[[Figure], None], height: float) -> str | None:
        if height == 0:
            return None
        with styled():
            figure, png = Figure((9, height), layout="constrained"), io.BytesIO()
            draw(figure)
            figure.savefig(png, format="png", dpi=110, metadata={"Software": None}, pil_kwargs={"compress_level": 3})
        return base64.b64encode(png.getvalue()).decode()

    def grid(panels: Sequence[checks.Panel]) -> str | None:
        return picture(partial(checks.draw_panels, drawers=panels), checks.height(panels))

    fit = whole.narrowed()
    has_draws = fit.draws is not None and bool(np.isfinite(fit.draws).all(axis=0).any())
    pictures = {
        "coefficients": picture(
            partial(plots.draw_coefficients, fit=fit), plots.coefficients_height(fit) * bool(fit.covariates)
        ),
        "fitted": grid(checks.against_fitted(fit, region, rows)),
        "covariates": grid(checks.against_covariates(fit, rows)),
        "splines": grid(checks.splines(fit, rows)),
        "residuals": picture(
            partial(plots.draw_residuals, fit=fit, region=region, rows=rows), plots.residuals_height(fit)
        ),
        "rows": picture(partial(plots.draw_rows, fit=fit, rows=rows), 3),
        "reference": picture(
            partial(reference_plot.draw_reference, fit=fit), reference_plot.HEIGHT * bool(fit.adaptive)
        ),
        "convergence": picture(partial(plots.draw_convergence, fit=fit), 2.4 * bool(fit.history)),
        "bootstrap": picture(partial(plots.draw_bootstrap, fit=fit), 4 * has_draws),
    }
    return (
        _templates()
        .get_template("report.html")
        .render(
            fit=fit,
            title=fit.encoding["formula"] if fit.encoding else ", ".join(fit.responses),
            cells=tables.cells(fit),
            facts=tables.facts(whole, verbose=True),
            notes=fit.notes,
            rows=rows,
            coverage=list(zip(LEVELS, rows.inside, strict=True)),
            outliers=outlier_cells(rows.outliers),
            pictures=pictures,
            limits={
                "responses": plots.MAX_RESPONSES,
                "terms": plots.MAX_TERMS,
                "checked": checks.MAX_CHECKED,
                "panels": checks.MAX_PANELS,
            },
            follows=_followed(fit, region),
        )
    )
