"""MCQR's slopes beside those of the paper's rivals."""

from dataclasses import dataclass
from typing import Any

from mcqr_dist.arrays import Floats
from mcqr_dist.files import plain
from mcqr_dist.results.fit import Fit
from mcqr_dist.results.tables import shown
from mcqr_dist.text import aligned


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    fit: Fit
    coef: dict[str, Floats]  # (d, p) for mcqr, coordinatewise_cqr, spatial_quantile and least_squares
    converged: bool

    def to_dict(self) -> dict[str, Any]:
        fit = self.fit
        names = {"responses": fit.responses, "covariates": fit.covariates, "n_rows": fit.n_rows}
        return plain(names | {"coef": self.coef, "std_error": fit.std_error, "converged": self.converged})

    def summary(self) -> str:
        rows = [
            ["response", "term", "MCQR std error", "MCQR", "coordinate-wise CQR", "spatial quantile", "least squares"]
        ]
        for a, response in enumerate(self.fit.responses):
            for j, term in enumerate(self.fit.covariates):
                error = self.fit.std_error[a, j]
                rows.append([response, term, *shown(error, error, *(coef[a, j] for coef in self.coef.values()))])
        return aligned(rows, 2) + ("" if self.converged else "\n\nNOT CONVERGED: do not rely on these figures.")

    def __repr__(self) -> str:
        return self.summary()
