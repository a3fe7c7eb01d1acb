"""MCQR's slopes beside those under a learnt reference and those of the paper's rivals."""

from dataclasses import dataclass

from mcqr_dist.arrays import Floats
from mcqr_dist.files import plain
from mcqr_dist.results import layout, tables
from mcqr_dist.results.fit import Fit

_TITLES = {
    "mcqr": "MCQR",
    "adaptive": "adaptive MCQR",
    "coordinatewise_cqr": "coordinate-wise CQR",
    "spatial_quantile": "spatial quantile",
    "least_squares": "least squares",
}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Slopes and standard errors (d, p) for mcqr, coordinatewise_cqr, spatial_quantile, least_squares and adaptive."""

    fit: Fit
    adaptive: Fit | None  # a model past the limit of an adaptive reference has none
    coef: dict[str, Floats]
    std_errors: dict[str, Floats]
    converged: bool

    @property
    def p_value(self) -> float | None:
        """Of the test that the learnt and the Gaussian reference estimate the same slopes."""
        learnt = self.adaptive and self.adaptive.adaptive
        return learnt["p_value"] if learnt else None

    def to_dict(self) -> dict[str, object]:
        fit = self.fit
        names = {"responses": fit.responses, "covariates": fit.covariates, "n_rows": fit.n_rows}
        figures = {"coef": self.coef, "std_error": fit.std_error, "std_errors": self.std_errors}
        return plain(names | figures | {"p_value": self.p_value, "converged": self.converged})

    def summary(self) -> str:
        methods, rows = [name for name in _TITLES if name in self.coef], []
        for a, response in enumerate(self.fit.responses):
            for j, term in enumerate(self.fit.covariates):
                figures = [by_method[name][a, j] for by_method in (self.coef, self.std_errors) for name in methods]
                cells = tables.shown(self.fit.std_error[a, j], *figures)
                rows.append([response, term, *cells[: len(methods)]])
                rows.append([response, "", *(error and f"({error})" for error in cells[len(methods) :])])
        head = tables.two_lines(["response", "term", *map(_TITLES.__getitem__, methods)])
        return "\n".join(layout.terminal(head, tables.by_response(rows)) + layout.wrapped(self._facts()))

    def _facts(self) -> list[str]:
        lines = [f"Parentheses hold standard errors, for {self.fit.errors['dependence']}."]
        if self.fit.n_set_aside:
            lines.append(f"MCQR set {self.fit.n_set_aside:,} rows aside as gross errors. Its rivals use them all.")
        if self.adaptive is not None:
            lines.append(
                f"Test that the learnt and the Gaussian reference give the same slopes: p = {self.p_value:.2g}."
            )
            lines += [f"Adaptive MCQR: {note}" for note in self.adaptive.notes if note not in self.fit.notes]
        return lines + ["NOT CONVERGED: do not rely on these figures."] * (not self.converged)

    def __repr__(self) -> str:
        return self.summary()
