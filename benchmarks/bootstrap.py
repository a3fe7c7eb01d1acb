"""What a bootstrap replicate costs, and whether the multiplier's Gaussian draws match real perturbed sums."""

from unittest.mock import patch

import numpy as np
from scipy.stats import ks_2samp

import mcqr_dist
from benchmarks.common import header, row, target, timed
from benchmarks.peers import in_r
from mcqr_dist.api.fitting import opened
from mcqr_dist.data.simulation import Design
from mcqr_dist.inference import scores
from mcqr_dist.inference.sandwich import infer
from mcqr_dist.model.problem import prepare
from mcqr_dist.options import fit_options
from mcqr_dist.progress import silent
from mcqr_dist.solvers.solve import solve


def against_a_fit():
    data = Design(7, 2, "t2", seed=103).draw(10**6)
    fit, _ = timed(lambda: mcqr_dist.fit(data), 5)
    multiplier, _ = timed(lambda: mcqr_dist.bootstrap(data, replicates=1000, kind="multiplier"))
    refit, _ = timed(lambda: mcqr_dist.bootstrap(data, replicates=40, kind="refit"), 1)
    header("1,000,000 rows", "seconds", "fits")
    row("fit", fit, 1)
    row("fit and 1,000 multiplier replicates", multiplier, multiplier / fit)
    row("one refit replicate, of 40", each := (refit - fit) / 40, each / fit)
    target("1,000 multiplier replicates cost at most 5 fits", multiplier / fit, multiplier <= 5 * fit)
    target("a refit replicate costs at most half a fit", each / fit, each <= fit / 2)


def against_conquer():
    x, y = Design(7, 2, "t2", seed=104).draw(10_000)
    header("10,000 rows, 200 replicates", "seconds")
    row("mcqr-dist, refit", timed(lambda: mcqr_dist.bootstrap((x, y), replicates=200, kind="refit"))[0])
    row("R conquer, each response", in_r("conquer-bootstrap", x, y)[0])


def against_real_multipliers(replicates=4000):
    """Multiply each row's score by ±1, add, and carry the sum to the coefficients as the sandwich does.

    Giving the sandwich the square of one such sum as its meat makes it return the sum's absolute effect.
    """
    data = Design(3, 2, "t2", seed=105).draw(2000)
    drawn = mcqr_dist.bootstrap(data, replicates=replicates, kind="multiplier")
    rng = np.random.default_rng(105)

    def perturbed(values):
        total = values @ rng.choice([-1.0, 1.0], values.shape[1])
        return np.outer(total, total)

    with opened(data, None, fit_options({}), silent) as dataset, patch.object(scores, "gram", perturbed):
        problem = prepare(dataset, {})
        solution = solve(problem)
        real = np.array([infer(problem, solution).std_error[:, 1:].ravel() for _ in range(replicates)])
    ours = np.abs(drawn.draws - drawn.coef).reshape(replicates, -1)
    ratios = np.quantile(ours, 0.95, axis=0) / np.quantile(real, 0.95, axis=0)
    header(f"2,000 rows, {replicates:,} draws of each kind", "least", "most")
    row("half-width of a 95% interval, Gaussian draws over real sums", float(ratios.min()), float(ratios.max()))
    p_values = ks_2samp(ours, real).pvalue
    row("Kolmogorov-Smirnov p-value of a coefficient", float(p_values.min()), float(p_values.max()))
    target("the two agree: least p-value times their number", p_values.min() * 6, p_values.min() * 6 > 0.01)


if __name__ == "__main__":
    against_a_fit()
    against_conquer()
    against_real_multipliers()
