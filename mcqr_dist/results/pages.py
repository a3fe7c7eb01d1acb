"""A fit as HTML. The templates escape everything that they are given."""

import base64
import io
from collections.abc import Callable
from functools import cache, partial
from typing import Any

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


def report_page(whole: Record, region: Region, rows: Survey) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    from mcqr_dist.results import plots

    fit = whole.narrowed()

    def picture(draw: Callable[[Any], None], height: float) -> str:
        with rc_context(plots.STYLE):
            figure, png = Figure((9, height), layout="constrained"), io.BytesIO()
            draw(figure)
            figure.savefig(png, format="png", dpi=110, metadata={"Software": None}, pil_kwargs={"compress_level": 3})
        return base64.b64encode(png.getvalue()).decode()

    pictures = {
        "coefficients": picture(partial(plots.draw_coefficients, fit=fit), plots.coefficients_height(fit)),
        "residuals": picture(
            partial(plots.draw_residuals, fit=fit, region=region, rows=rows), plots.residuals_height(fit)
        ),
        "rows": picture(partial(plots.draw_rows, rows=rows), 3),
        "convergence": picture(partial(plots.draw_convergence, fit=fit), 2.4),
        "bootstrap": None if fit.draws is None else picture(partial(plots.draw_bootstrap, fit=fit), 4),
    }
    return (
        _templates()
        .get_template("report.html")
        .render(
            fit=fit,
            title=fit.encoding["formula"] if fit.encoding else ", ".join(fit.responses),
            cells=tables.cells(fit),
            facts=tables.facts(whole),
            notes=fit.notes,
            rows=rows,
            coverage=list(zip(LEVELS, rows.inside, strict=True)),
            outliers=outlier_cells(rows.outliers),
            pictures=pictures,
            limits={"responses": plots.MAX_RESPONSES, "terms": plots.MAX_TERMS},
        )
    )
