"""Other robust regressions, each fitting one response at a time. They return (seconds, slopes).

The R packages come from Debian: apt-get install r-cran-conquer r-cran-quantreg r-cran-robustbase libopenblas0.
"""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import timed
from mcqr_dist.data.simulation import toeplitz


def uncorrelated(x, y, coef):
    """The same noise and slopes on covariates that are not correlated, where gradient descent is at its best."""
    white = x @ np.linalg.inv(np.linalg.cholesky(toeplitz(0.5, x.shape[1]))).T
    return white, y + (white - x) @ coef.T


def in_r(method, x, y, repeats=3):
    """The faster of one BLAS thread and one for each core. Which that is depends on the shape."""
    counts = ("1", str(os.cpu_count())) if method == "conquer" else (str(os.cpu_count()),)
    return min((_in_r(method, x, y, repeats, count) for count in counts), key=lambda found: found[0])


def _in_r(method, x, y, repeats, threads):
    with tempfile.NamedTemporaryFile() as file:
        np.hstack([x, y]).T.tofile(file.name)
        sizes = map(str, (*x.shape, y.shape[1], repeats))
        command = ["Rscript", Path(__file__).with_suffix(".R"), method, file.name, *sizes]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": threads}
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if "singular" in done.stderr.lower():  # quantreg's subsample can miss a rare level
        return np.inf, np.full((y.shape[1], x.shape[1]), np.nan)
    assert done.returncode == 0, done.stderr
    seconds, *slopes = map(float, done.stdout.split())
    return seconds, np.reshape(slopes, (y.shape[1], -1))


def in_python(method, x, y, repeats=1):
    import statsmodels.api as sm
    from sklearn.linear_model import HuberRegressor

    fit = {
        "huber": lambda column: HuberRegressor().fit(x, column).coef_,
        "quantreg": lambda column: sm.QuantReg(column, sm.add_constant(x)).fit().params[1:],
        "rlm": lambda column: sm.RLM(column, sm.add_constant(x)).fit().params[1:],
    }[method]
    return timed(lambda: np.array([fit(column) for column in y.T]), repeats)


PEERS = {
    "R conquer": partial(in_r, "conquer"),
    "R quantreg pfn": partial(in_r, "quantreg-pfn"),
    "scikit-learn Huber": partial(in_python, "huber"),
    "statsmodels QuantReg": partial(in_python, "quantreg"),
    "statsmodels RLM": partial(in_python, "rlm"),
}
