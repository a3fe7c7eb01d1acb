import numpy as np
import pytest

from mcqr_dist.execution.passes import Passes
from mcqr_dist.solvers.newton import Evaluation, minimise


@pytest.mark.parametrize("wall", [5, 25, 35, 45, 70, 95])
def test_a_long_gentle_slope_is_crossed_quickly_wherever_it_ends(wall):
    def evaluate(point):
        yield len
        past = np.clip(point - wall, 0, None)
        steep = np.minimum(past, 1)
        value = float(np.sum(500 * steep * (2 * past - steep) - point))
        return Evaluation(point, value, 1000 * steep - 1, np.diag(1000.0 * ((past > 0) & (past < 1))), None)

    search = minimise(evaluate, np.zeros(1), np.eye(1), lambda here: abs(here.gradient[0]) < 1e-6, 12)
    [(end, status)] = Passes([0]).run([search])
    assert status == "converged"
    assert end.point == pytest.approx([wall + 0.001])
