"""The result that users hold."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack, cast

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.files import PathLike, guard_output, write_text
from mcqr_dist.options import ReadOptions, require_count, require_known, require_level
from mcqr_dist.progress import Listener, silent
from mcqr_dist.results import tables, uncertainty
from mcqr_dist.results.hypotheses import WaldTest, test_hypothesis
from mcqr_dist.results.record import Record

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from mcqr_dist.inference.regions import Region
    from mcqr_dist.results.applying import Application, Applied

MAX_OUTLIERS = 100_000


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Fit(Record):
    """A fitted model, y ≈ intercept + coef·x. Every key of the saved JSON is an attribute.

    Methods that take `data` take anything that `fit` does, and `predict` also X alone. They stream, and accept
    `progress` and `allow_missing_chunks`. A row with a missing value gives NaN, and lies in no region.
    """

    @property
    def covariance(self) -> Floats:
        """Of all estimates, in the order of `to_frame`: each response's intercept, then its slopes."""
        errors = self.all_std_errors.ravel()
        return self.correlation * np.outer(errors, errors)

    def with_intervals(self, level: float | None = None, kind: str | None = None) -> "Fit":
        """The same fit with intervals at another level, or of another kind: percentile, normal or simultaneous."""
        return uncertainty.with_intervals(self, level, kind)

    def test(self, hypothesis: str) -> WaldTest:
        """Test that a term is zero for every response ("C(g)"), or linear equations ("y1[x] = y2[x], y1[z] = 1")."""
        return test_hypothesis(self, hypothesis)

    def summary(self, format: str = "table") -> str:
        """The coefficients beside least squares, as "table", "csv", "markdown" or "latex"."""
        return tables.render(self, format)

    def to_frame(self) -> "pd.DataFrame":
        """One row for each response and term."""
        import pandas as pd

        return pd.DataFrame(tables.columns(self))

    def predict(self, data: Any, **reading: Any) -> Floats:
        """intercept + coef·x for each row (n, d)."""
        return self._each_row(data, reading, False, lambda rows: rows.predictions.T).reshape(-1, len(self.responses))

    def write_predictions(self, data: Any, out: PathLike, **reading: Any) -> int:
        """Stream row numbers, predictions, residuals and ranks to .csv, .parquet or .zarr. Returns the row count."""
        guard_output(out, "predictions", data)
        return self._apply(data, **reading).write(out)

    def ranks(self, data: Any, **reading: Any) -> Floats:
        """Each row's centre-outward rank (n,): about the share of the fitted rows that lie further in."""
        return self._each_row(data, reading, True, lambda rows: self._region.rank(rows.measures[0]))

    def in_region(self, data: Any, level: float = 0.9, **reading: Any) -> Any:
        """Whether each row's responses lie in the bounded region that holds `level` of rows like the fitted ones."""
        require_level(level)
        return self._each_row(data, reading, True, lambda rows: rows.measures[0] <= self._region.radius(level)) > 0

    def contours(self, level: float = 0.9, responses: tuple[str, str] | None = None) -> list[Floats]:
        """The region's outline as closed curves (points, 2) of two responses' residuals, with any others at zero."""
        from mcqr_dist.results.contours import contour

        require_level(level)
        names = self.responses[:2] if responses is None else list(responses)
        if len(set(names) & set(self.responses)) != 2 or len(names) != 2:
            raise InputError(f"Contours need two different responses from among {', '.join(self.responses)}.")
        return contour(self._region, level, (self.responses.index(names[0]), self.responses.index(names[1])))

    def outliers(self, data: Any, top: int = 10, **reading: Any) -> list[dict[str, Any]]:
        """The worst rows, worst first: `row`, `rank`, `distance`, the `response` at fault, `residuals` and `values`."""
        from mcqr_dist.results.diagnostics import find_outliers

        require_count("top", top, 1, MAX_OUTLIERS)
        return find_outliers(self, self._apply(data, **reading), top)

    def plot(self, data: Any = None, **reading: Any) -> "Figure":
        """A matplotlib figure of the coefficients and the regions, with the residuals of `data` if it is given."""
        from mcqr_dist.results.diagnostics import survey
        from mcqr_dist.results.plots import overview

        return overview(self, self._region, None if data is None else survey(self, self._apply(data, **reading), 1))

    def report(self, data: Any, out: PathLike, **reading: Any) -> None:
        """Write one self-contained HTML page about the fit on `data`."""
        from mcqr_dist.results.diagnostics import survey
        from mcqr_dist.results.pages import report_page

        guard_output(out, "report", data)
        write_text(out, report_page(self, self._region, survey(self, self._apply(data, **reading), 15)))

    @cached_property
    def _region(self) -> "Region":
        from mcqr_dist.inference.regions import Region

        return Region.from_dict(dict(self.transport), len(self.responses))

    def _apply(self, data: Any, progress: Listener = silent, **reading: Unpack[ReadOptions]) -> "Application":
        from mcqr_dist.results.applying import Application, Model

        require_known(ReadOptions, reading, "The reading")
        model = Model(self.covariates, self.responses, cast(Any, self.encoding))
        return Application(data, model, self.estimates, self._region, reading, progress)

    def _each_row(self, data: Any, reading: dict[str, Any], responses: bool, value: Callable[["Applied"], Any]) -> Any:
        return np.concatenate([*self._apply(data, **reading).map(value, responses)] or [[]])

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        from mcqr_dist.results.pages import notebook_view

        return notebook_view(self)


def load(path: PathLike) -> Fit:
    """Read a saved fit. Nothing in the file is ever run as code."""
    return Fit.read(path)
