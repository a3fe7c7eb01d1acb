"""Many responses: the default pairs beside one joint matching, coordinate-wise CQR and least squares."""

from itertools import product

import numpy as np

import mcqr_dist
from benchmarks.common import header, row, target
from benchmarks.studies import squared_error, study
from mcqr_dist.data.simulation import Design, toeplitz

ROWS, COVARIATES = 2000, 5


def trial(d, noise, seed):
    """The squared errors of the default, the joint matching, coordinate-wise CQR and least squares; the coverage."""
    design = Design(COVARIATES, d, noise, seed=seed)
    data = design.draw(ROWS)
    rivals, joint = mcqr_dist.compare(data), mcqr_dist.fit(data, coupling="joint", tol=0.1)
    assert rivals.converged
    assert joint.converged
    estimates = rivals.coef["mcqr"], joint.coef, rivals.coef["coordinatewise_cqr"], rivals.coef["least_squares"]
    covered = (rivals.fit.ci_lower <= design.coef) & (design.coef <= rivals.fit.ci_upper)
    return [*(squared_error(coef, design.coef, toeplitz(0.5, COVARIATES)) for coef in estimates), covered.mean()]


if __name__ == "__main__":
    header("noise", "d", "default", "joint", "coordinate-wise CQR", "least squares", "default covers, %")
    found = {}
    with study(__doc__, 60) as repeat:
        for noise, d in product(("gaussian", "t2"), (5, 8, 16, 32)):
            *errors, covered = found[noise, d] = repeat(trial, d, noise, share=min(1, 16 / d)).mean(axis=0)
            row(noise, d, *(float(error) * ROWS / (d * COVARIATES) for error in errors), 100 * float(covered))
    print("\nThe errors are n × the mean squared error of one coefficient, so least squares has 1 on Gaussian noise.")
    efficiency = min(errors[3] / errors[0] for (noise, _), errors in found.items() if noise == "gaussian")
    target("lowest Gaussian efficiency", efficiency, efficiency >= 0.9)
    ratio = max(errors[0] / min(errors[1:3]) for (noise, d), errors in found.items() if noise == "t2" and d >= 8)
    target("t2, from 8 responses: largest error against the better of joint and coordinate-wise", ratio, ratio < 1)
    covered = 100 * np.array([errors[-1] for errors in found.values()])
    target("lowest coverage", covered.min(), covered.min() >= 93)
    target("highest coverage", covered.max(), covered.max() <= 98)
