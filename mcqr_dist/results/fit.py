"""The result that users hold."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Unpack

import numpy as np
from numpy.typing import NDArray

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.files import PathLike, guard_output, write_text
from mcqr_dist.options import IntervalKind, ReadOptions, TableFormat, require_count, require_known, require_level
from mcqr_dist.progress import Listener, silent
from mcqr_dist.results import tables, uncertainty
from mcqr_dist.results.hypotheses import WaldTest, test_hypothesis
from mcqr_dist.results.record import Outlier, Record

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from mcqr_dist.inference.regions import Region
    from mcqr_dist.results.applying import Application, Applied

MAX_OUTLIERS = 100_000


class ApplyOptions(ReadOptions, total=False):
    """The keywords of the methods that take data: how to read it, and what to call as its rows go by."""

    progress: Listener


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Fit(Record):
    """A fitted model, y ≈ intercept + coef·x, for d responses and p covariates.

    Every key of the saved JSON is an attribute; docs/formats.md lists them all. Methods that take `data` take anything
    that `fit` does, and stream it. A row with a missing value gives NaN, and lies in no region.

    Attributes
    ----------
    responses, covariates : list of str
    coef, std_error, ci_lower, ci_upper : ndarray (d, p)
        The slopes in the data's units, their standard errors, and their intervals at `level`.
    intercept : ndarray (d,)
    converged : bool
    n_set_aside : int
        The rows that were taken for gross errors, and left with under half their weight.
    notes : list of str
        The fit's warnings.
    """

    @property
    def covariance(self) -> Floats:
        """Of all estimates, in the order of `to_frame`: each response's intercept, then its slopes."""
        errors = self.narrowed().all_std_errors.ravel()
        return self.correlation * np.outer(errors, errors)

    def with_intervals(self, level: float | None = None, kind: IntervalKind | None = None) -> Fit:
        """The same fit with other confidence intervals.

        Parameters
        ----------
        level : float, optional
            Between 0 and 1. By default it stays.
        kind : {"normal", "percentile", "simultaneous"}, optional
            By default it stays. Percentile intervals need a bootstrap.
        """
        return uncertainty.with_intervals(self.narrowed(), level, kind).widened(self.covariates, self.encoding)

    def test(self, hypothesis: str) -> WaldTest:
        """Wald test of terms or of linear equations.

        Parameters
        ----------
        hypothesis : str
            A term such as "C(g)", which is tested to be zero for every response, or an equation such as
            "y1[x] = y2[x]". Commas join them: "a, b" tests that both are zero, and "a + b" that their sum is.

        Returns
        -------
        WaldTest
            The F statistic, its degrees of freedom, the p-value, and the equations tested.
        """
        return test_hypothesis(self, hypothesis)

    def summary(self, format: TableFormat = "table", *, verbose: bool = False) -> str:
        """The coefficients beside least squares, as "table", "csv", "markdown" or "latex".

        `verbose` adds how the solver ended.
        """
        return tables.render(self, format, verbose)

    def to_frame(self) -> "pd.DataFrame":
        """One row for each response and term."""
        import pandas as pd

        return pd.DataFrame(tables.columns(self))

    def effects(self) -> "pd.DataFrame":
        """The absorbed effects, indexed by factor and level, with a column for each response.

        Each factor's effects have median zero over its levels, and `intercept` holds the rest.
        """
        from mcqr_dist.results.effects import effects_frame

        return effects_frame(self)

    def predict(self, data: object, **reading: Unpack[ApplyOptions]) -> Floats:
        """intercept + coef·x for each row.

        Parameters
        ----------
        data : path, table, store, pair (X, Y), or X alone
        **reading
            `progress`, and the options of `fit` that say how to read data, such as `separator`.

        Returns
        -------
        ndarray (n, d)
        """
        return self._each_row(data, reading, False, lambda rows: rows.predictions.T).reshape(-1, len(self.responses))

    def prediction_intervals(
        self, data: object, level: float = 0.9, **reading: Unpack[ApplyOptions]
    ) -> tuple[Floats, Floats]:
        """For each row and each response on its own, an interval that holds `level` of new rows, with equal tails.

        Parameters
        ----------
        data, **reading
            As for `predict`.
        level : float
            It warns if the fit had too few rows for this level.

        Returns
        -------
        lower, upper : ndarray (n, d)
        """
        ends = self._ends(level)
        both = self._each_row(data, reading, False, lambda rows: rows.intervals(ends).T)
        lower, upper = both.reshape(-1, len(self.responses), 2).transpose(2, 0, 1)
        return lower, upper

    def write_predictions(
        self, data: object, out: PathLike, level: float | None = None, **reading: Unpack[ApplyOptions]
    ) -> int:
        """Stream row numbers and predictions to a file, with residuals and ranks if `data` holds the responses.

        Parameters
        ----------
        data, **reading
            As for `predict`.
        out : path
            Ends in .csv, .parquet or .zarr. An existing file is replaced only if it holds predictions.
        level : float, optional
            Also write each response's prediction interval at this level.

        Returns
        -------
        int
            The number of rows written.
        """
        guard_output(out, "predictions", data)
        return self._apply(data, **reading).write(out, None if level is None else self._ends(level))

    def ranks(self, data: object, **reading: Unpack[ApplyOptions]) -> Floats:
        """Each row's centre-outward rank.

        Returns
        -------
        ndarray (n,)
            From 0 to 1: about the share of the fitted rows that lie further in.
        """
        return self._each_row(data, reading, True, lambda rows: self._region.rank(rows.measures[0]))

    def in_region(self, data: object, level: float = 0.9, **reading: Unpack[ApplyOptions]) -> NDArray[np.bool]:
        """Whether each row's responses lie in the bounded region that holds `level` of rows like the fitted ones.

        Returns
        -------
        ndarray (n,) of bool
        """
        radius = self._radius(level)
        return self._each_row(data, reading, True, lambda rows: rows.measures[0]) <= radius

    def contours(
        self,
        level: float = 0.9,
        responses: tuple[str, str] | None = None,
        at: object = None,
        **reading: Unpack[ApplyOptions],
    ) -> list[Floats]:
        """The outline of the region of residuals. Add a row's predictions to get that of its responses.

        Parameters
        ----------
        level : float
            The share of rows that the region holds.
        responses : pair of str, optional
            By default the first two. The residuals of any others are held at their centre.
        at : data with one row, optional
            The covariates to draw the region at, as for `predict`. By default it has a typical row's size.

        Returns
        -------
        list of ndarray (points, 2)
            Closed curves.
        """
        from mcqr_dist.results.contours import contour

        radius = self._radius(level)
        names = self.responses[:2] if responses is None else list(responses)
        if len(set(names) & set(self.responses)) != 2 or len(names) != 2:
            raise InputError(f"Contours need two different responses from among {', '.join(self.responses)}.")
        pair = self.responses.index(names[0]), self.responses.index(names[1])
        return contour(self._region, radius, pair, None if at is None else self._apply(at, **reading).one_row().local)

    def outliers(self, data: object, top: int = 10, **reading: Unpack[ApplyOptions]) -> list[Outlier]:
        """The `top` rows that the fit explains worst: those that are set aside, and then the others, farthest first.

        Returns
        -------
        list of dict
            Each has `row`, `rank`, `distance`, `set_aside`, the `response` furthest from the fit, the `covariate`
            at fault or None, `residuals` and `values`.
        """
        from mcqr_dist.results.diagnostics import find_outliers

        require_count("top", top, 1, MAX_OUTLIERS)
        return find_outliers(self.narrowed(), self._apply(data, **reading), top)

    def outlier_frame(self, data: object, top: int = 10, **reading: Unpack[ApplyOptions]) -> "pd.DataFrame":
        """`outliers` as a table. If `data` is a pandas frame, or a pair of them, its rows keep their index labels."""
        from mcqr_dist.results.diagnostics import outlier_frame

        return outlier_frame(self.outliers(data, top, **reading), self.responses, data)

    def plot(self, data: object = None, **reading: Unpack[ApplyOptions]) -> "Figure":
        """A matplotlib figure of the coefficients and the regions, with the residuals of `data` if it is given."""
        from mcqr_dist.results.diagnostics import survey
        from mcqr_dist.results.plots import overview

        fit = self.narrowed()
        return overview(fit, self._region, None if data is None else survey(fit, self._apply(data, **reading), 1))

    def report(self, data: object, out: PathLike, **reading: Unpack[ApplyOptions]) -> None:
        """Write one self-contained HTML page about the fit on `data`.

        Parameters
        ----------
        data, **reading
            As for `predict`, but with the responses.
        out : path
            An existing file is replaced only if it is such a report.
        """
        from mcqr_dist.results.diagnostics import survey
        from mcqr_dist.results.pages import report_page

        guard_output(out, "report", data)
        write_text(out, report_page(self, self._region, survey(self.narrowed(), self._apply(data, **reading), 15)))

    @cached_property
    def _region(self) -> "Region":
        from mcqr_dist.inference.regions import Region

        return Region.from_dict(self.transport, len(self.responses), self.narrowed().covariates)

    def _radius(self, level: float) -> float:
        require_level(level)
        self._region.warn_if_too_few(level, tails=1)
        return self._region.radius(level)

    def _ends(self, level: float) -> Floats:
        require_level(level)
        ends = self._region.interval(level)
        self._region.warn_if_too_few(level, tails=2)
        return ends

    def _apply(self, data: object, progress: Listener = silent, **reading: Unpack[ReadOptions]) -> "Application":
        from mcqr_dist.data.blocks import ModelColumns
        from mcqr_dist.model.screening import Screen
        from mcqr_dist.results.applying import Application
        from mcqr_dist.results.effects import factor_effects

        require_known(ReadOptions, reading, "The reading")
        fit = self.narrowed()
        model = ModelColumns(fit.covariates, fit.responses, fit.encoding, self.covariates, factor_effects(fit))
        screen = Screen.from_dict(fit.screen, len(fit.responses), len(fit.covariates)) if fit.screen else None
        return Application(data, model, fit.estimates, lambda: self._region, screen, reading, progress)

    def _each_row(
        self, data: object, reading: ApplyOptions, responses: bool, value: Callable[["Applied"], Floats]
    ) -> Floats:
        return np.concatenate([*self._apply(data, **reading).map(value, responses)] or [np.empty(0)])

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        from mcqr_dist.results.pages import notebook_view

        return notebook_view(self)


def load(path: PathLike) -> Fit:
    """Read a saved fit. Nothing in the file is ever run as code."""
    return Fit.read(path)
