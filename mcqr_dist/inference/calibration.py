"""From a solution to its regions. Most fits are never asked for them, so the work waits until one is."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.threads import single_blas_thread
from mcqr_dist.files import plain
from mcqr_dist.inference.regions import Region
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.problem import Problem
from mcqr_dist.saved import SavedTransport
from mcqr_dist.solvers.solve import Solution


def deferred_transport(problem: Problem, solution: Solution) -> SavedTransport:
    """The `transport` of a fit, which is worked out when it is first read."""
    terms = [
        (term.points, end.prices - term.points @ solution.centre[term.columns])
        for term, end in zip(problem.terms, solution.terms, strict=True)
    ]
    calibration = _Calibration(
        problem.unscreened, solution.slopes, solution.centre, problem.pilot.whitener, terms, problem.n_effective
    )
    return cast(SavedTransport, _Deferred(calibration))


@dataclass(frozen=True)
class _Calibration:
    sample: Residuals
    slopes: Floats
    centre: Floats
    whitener: Floats
    terms: list[tuple[Floats, Floats]]
    n: float

    def region(self) -> Region:
        """Calibrate on the sample's residuals, enlarged to what they would be had each row been left out."""
        sample = self.sample
        white = sample.y - self.centre[:, None] - self.slopes @ sample.z
        white *= 1 + np.minimum((1 + sample.squares) / self.n, 1)
        return Region.fit(self.whitener, white, sample.weights, self.terms)


class _Deferred(Mapping[str, object]):
    """Holds the sample until it is first read, and only the result from then on."""

    def __init__(self, calibration: _Calibration) -> None:
        self._held: _Calibration | dict[str, object] = calibration

    def _saved(self) -> dict[str, object]:
        if isinstance(held := self._held, dict):
            return held
        with single_blas_thread():
            saved: dict[str, object] = plain(held.region().to_dict())
        self._held = saved
        return saved

    def __getitem__(self, key: str) -> object:
        return self._saved()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._saved())

    def __len__(self) -> int:
        return len(self._saved())

    def __repr__(self) -> str:
        return repr(self._saved())
