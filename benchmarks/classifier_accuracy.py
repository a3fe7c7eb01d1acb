"""The classifier's error and bounds beside those that Mazuelas, Zanoni and Pérez (2020) published.

The folder holds the UCI data sets as NAME.csv, each with a column `label`.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import RepeatedStratifiedKFold

from benchmarks.common import header, row, target
from mcqr_dist import MinimaxRiskClassifier

PUBLISHED = {  # lower bound, error of the randomised rule, upper bound
    "mammographic": (0.16, 0.18, 0.21),
    "haberman": (0.24, 0.27, 0.27),
    "indian-liver": (0.28, 0.29, 0.30),
    "diabetes": (0.22, 0.26, 0.28),
    "credit": (0.12, 0.15, 0.17),
    "glass": (0.22, 0.36, 0.47),
}


def measure(path, repeats):
    """The bounds of a fit to all rows, and the errors of both rules over ten stratified folds, in each shuffle."""
    x = pd.read_csv(path)
    y = x.pop("label").to_numpy()
    errors = []
    for train, test in RepeatedStratifiedKFold(n_splits=10, n_repeats=repeats, random_state=0).split(x, y):
        fold = MinimaxRiskClassifier().fit(x.iloc[train], y[train])
        right = fold.predict_proba(x.iloc[test])[fold.classes_ == y[test, None]]
        errors.append((1 - right.sum() / len(test), 1 - fold.score(x.iloc[test], y[test])))
    randomised, argmax = np.reshape(errors, (repeats, 10, 2)).mean(axis=1).T
    whole = MinimaxRiskClassifier().fit(x, y)
    return (
        (whole.lower_bound_, randomised.mean(), whole.upper_bound_),
        (whole.argmax_lower_bound_, argmax.mean(), whole.argmax_upper_bound_),
        (randomised.min(), randomised.max()),
    )


def figures(values, digits=3):
    return ", ".join(f"{value:.{digits}f}" for value in values)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=10, help="shuffles of the folds")
    arguments, differences = parser.parse_args(), {}
    header("lower bound, error, upper bound", "published", "randomised rule", "least and most error", "argmax")
    for name, published in PUBLISHED.items():
        ours, argmax, spread = measure(arguments.folder / f"{name}.csv", arguments.repeats)
        differences[name] = np.abs(np.subtract(ours, published)).max()
        row(name, figures(published, 2), figures(ours), figures(spread), figures(argmax))
    for name, difference in differences.items():
        target(f"{name} is within 0.03 of the published figures", difference, difference <= 0.03)
