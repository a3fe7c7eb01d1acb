"""The result that users hold."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.files import PathLike
from mcqr_dist.results import tables, uncertainty
from mcqr_dist.results.hypotheses import WaldTest, test_hypothesis
from mcqr_dist.results.record import Record

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Fit(Record):
    """A fitted model, y ≈ intercept + coef·x. Every key of the saved JSON is an attribute."""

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

    def summary(self) -> str:
        """The coefficient table, with the facts needed to read it."""
        return tables.as_text(self)

    def to_frame(self) -> "pd.DataFrame":
        """One row for each response and term."""
        import pandas as pd

        return pd.DataFrame(tables.columns(self))

    def __repr__(self) -> str:
        return self.summary()


def load(path: PathLike) -> Fit:
    """Read a saved fit. Nothing in the file is ever run as code."""
    return Fit.read(path)
