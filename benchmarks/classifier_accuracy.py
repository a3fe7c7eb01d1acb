"""The classifier's error and bounds beside those that Mazuelas, Zanoni and Pérez (2020) published.

A second table puts each kind of features beside logistic regression, on those data sets and scikit-learn's wine and
breast cancer. The folder holds the UCI data sets as NAME.csv, each with a column `label`.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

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


FEATURES = ("thresholds", "linear", "gaussian")


def read(path):
    x = pd.read_csv(path)
    return x, x.pop("label").to_numpy()


def folds(repeats):
    return RepeatedStratifiedKFold(n_splits=10, n_repeats=repeats, random_state=0)


def logistic_error(x, y, repeats):
    model = make_pipeline(SimpleImputer(strategy="median"), StandardScaler(), LogisticRegression(max_iter=1000))
    return 1 - cross_val_score(model, x, y, cv=folds(repeats)).mean()


def measure(x, y, repeats, features):
    """The bounds of a fit to all rows, and the errors of both rules over ten stratified folds, in each shuffle."""
    errors = []
    for train, test in folds(repeats).split(x, y):
        fold = MinimaxRiskClassifier(features=features).fit(x.iloc[train], y[train])
        right = fold.predict_proba(x.iloc[test])[fold.classes_ == y[test, None]]
        errors.append((1 - right.sum() / len(test), 1 - fold.score(x.iloc[test], y[test])))
    randomised, argmax = np.reshape(errors, (repeats, 10, 2)).mean(axis=1).T
    whole = MinimaxRiskClassifier(features=features).fit(x, y)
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
    arguments = parser.parse_args()
    data = {name: read(arguments.folder / f"{name}.csv") for name in PUBLISHED}
    for name, load in (("wine", load_wine), ("breast cancer", load_breast_cancer)):
        data[name] = load(as_frame=True).data, load().target
    found, baseline = {}, {}
    header("argmax error (randomised rule's lower bound, error, upper bound)", "logistic regression", *FEATURES)
    for name, (x, y) in data.items():
        baseline[name] = logistic_error(x, y, arguments.repeats)
        found[name] = {features: measure(x, y, arguments.repeats, features) for features in FEATURES}
        cells = (f"{argmax[1]:.3f} ({figures(ours)})" for ours, argmax, _ in found[name].values())
        row(name, f"{baseline[name]:.3f}", *cells)
    header("lower bound, error, upper bound", "published", "randomised rule", "least and most error", "argmax")
    for name, published in PUBLISHED.items():
        ours, argmax, spread = found[name]["thresholds"]
        row(name, figures(published, 2), figures(ours), figures(spread), figures(argmax))
    for name, published in PUBLISHED.items():
        difference = np.abs(np.subtract(found[name]["thresholds"][0], published)).max()
        target(f"{name} is within 0.03 of the published figures", difference, difference <= 0.03)
    for name in ("wine", "breast cancer"):
        (lower, error, upper), (_, argmax, _), _ = found[name]["gaussian"]
        excess = argmax - baseline[name]
        target(f"Gaussian features are within 0.02 of logistic regression on {name}", excess, excess <= 0.02)
        target(f"their bounds hold the randomised rule's error on {name}", error, lower <= error <= upper)
