"""The design and the six noises of the MCQR paper's experiments (Yang and Wang, section 4)."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.options import NOISES, require_between, require_choice, require_count, require_shape


def toeplitz(base: float, size: int) -> Floats:
    return base ** np.abs(np.subtract.outer(np.arange(size), np.arange(size)))


@dataclass(frozen=True)
class Design:
    """y = coef·x + noise, with x ~ N(0, 2^-|i-j|) and coef drawn once from N(5, 5)."""

    covariates: int
    responses: int
    noise: str
    contamination: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("covariates", "responses", "seed"):
            require_count(name, getattr(self, name), 0)
        require_shape(self.covariates, self.responses)
        require_choice("noise", self.noise, NOISES)
        if self.noise == "banana" and self.responses < 2:
            raise InputError("Banana noise needs at least two responses.")
        if self.contamination is not None:
            require_between("contamination", self.contamination, 0, 1)
            if self.contamination and not self.noise.endswith("-mix"):
                raise InputError(f"contamination applies to pareto-mix and gaussian-mix, not to {self.noise}.")

    @property
    def coef(self) -> Floats:
        return np.random.default_rng([self.seed, 0]).normal(5, np.sqrt(5), (self.responses, self.covariates))

    def draw(self, rows: int, part: int = 0) -> tuple[Floats, Floats]:
        """Independent rows X (rows, p) and Y (rows, d). Each `part` has its own random stream."""
        rng = np.random.default_rng([self.seed, 1, part])
        x = _correlated(rng, rows, self.covariates, 0.5)
        return x, x @ self.coef.T + self._noise(rng, rows)

    def _noise(self, rng: np.random.Generator, n: int) -> Floats:
        d = self.responses

        def pareto(location: float, shape: float, scale: float) -> Floats:
            return location + scale * ndtr(-_correlated(rng, n, d, 0.9)) ** (-1 / shape)

        def mixture(usual: Floats, outlying: Floats) -> Floats:
            return np.where(
                rng.random((n, 1)) < (0.1 if self.contamination is None else self.contamination), outlying, usual
            )

        match self.noise:
            case "gaussian":
                return rng.standard_normal((n, d))
            case "t2":
                return rng.standard_normal((n, d)) / np.sqrt(rng.chisquare(2, (n, 1)) / 2)
            case "pareto":
                return pareto(-2, 2, 1)
            case "banana":
                base = _in_ball(rng, n, d - 1)
                return np.column_stack([base, np.sum(base**2, axis=1) - 2 / (d + 2)]) + 0.3 * _in_ball(rng, n, d)
            case "pareto-mix":
                return mixture(pareto(-10 / 9, 10, 1), pareto(10, 2, 10))
            case _:
                return rng.standard_normal((n, d)) + mixture(np.zeros(1), np.full(1, 100.0))


def _correlated(rng: np.random.Generator, n: int, size: int, base: float) -> Floats:
    return rng.standard_normal((n, size)) @ np.linalg.cholesky(toeplitz(base, size)).T


def _in_ball(rng: np.random.Generator, n: int, dim: int) -> Floats:
    points = rng.standard_normal((n, dim))
    return points * rng.random((n, 1)) ** (1 / dim) / np.linalg.norm(points, axis=1, keepdims=True)
