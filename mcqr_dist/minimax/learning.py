"""Learning a classifier from partitions, and bounding the error of a rule."""

import math
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from itertools import count
from operator import itemgetter

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.data.rows import Rows, Source
from mcqr_dist.execution.partitions import Partitions
from mcqr_dist.execution.runner import Runner
from mcqr_dist.minimax.cuts import Cuts, Point, Support, bounding_cuts, learning_cuts
from mcqr_dist.minimax.features import Features, choose_gaussian, choose_scales, choose_thresholds, imputed
from mcqr_dist.minimax.model import Model
from mcqr_dist.minimax.options import ClassifierOptions, require_size
from mcqr_dist.minimax.program import Intervals, Maximum, maximise
from mcqr_dist.minimax.rules import with_rule
from mcqr_dist.minimax.survey import Overview, survey
from mcqr_dist.progress import Listener, Progress

_MIN_CUTS = 100  # a pass brings this many constraints, or half as many as there are features


class Programs:
    """The linear programs over one set of features and intervals. It counts their passes and their failures."""

    def __init__(self, features: Features, intervals: Intervals, max_passes: int, report: Listener) -> None:
        self.features, self.intervals, self.max_passes, self.report = features, intervals, max_passes, report
        self.room = max(_MIN_CUTS, intervals.low.size // 2)
        self.passes, self.converged = 0, True

    def learn(self, support: Partitions[Support]) -> tuple[Point, float]:
        """The minimax rule's μ and ν, and the upper bound on its error."""
        solution = self._solve("learning", support, partial(learning_cuts, self.features, self.room))
        return solution.point, _share(-solution.value)

    def bound(self, support: Partitions[Support], sign: int, stage: str) -> float:
        """For the support's rule h, the lower bound κ(1 - h) if `sign` is 1, or the upper bound -κ(h - 1) if -1."""
        return _share(sign * self._solve(stage, support, partial(bounding_cuts, self.features, self.room, sign)).value)

    def _solve(self, stage: str, support: Partitions[Support], find: Callable[[Point, Support], Cuts]) -> Maximum:
        passes = count(1)

        def search(point: Point) -> Cuts:
            self.report(Progress(stage, next(passes)))
            return support.total(partial(find, point))

        solution = maximise(self.features, self.intervals, search, self.max_passes)
        self.passes += solution.passes
        self.converged &= solution.converged
        return solution


def learn(source: Source, runner: Runner, options: ClassifierOptions, listener: Listener) -> Model:
    def report(progress: Progress) -> None:
        listener(progress)
        runner.report(source.name, progress)

    if source.probe is not None:
        runner.require_same(source.probe, source.name)
    report(Progress("choosing features"))
    found, rows = survey(source, Partitions[Rows].of(runner, source.pieces), options["seed"])
    labels, classes = _classes(found, source)
    require_size(options, len(source.covariates), len(classes))
    medians = found.medians()
    features = _choose_features(found, medians, source.n_rows, options)

    report(Progress("feature means"))
    pattern_bytes = features.patterns(medians[None]).nbytes
    fits = source.n_rows * (2 * pattern_bytes + 8 * len(classes) + 16) <= runner.cache_bytes(source.in_memory)

    def keep[T](partitions: Partitions[T]) -> Partitions[T]:
        return partitions.kept() if fits else partitions

    reduced = keep(rows.map(partial(_reduce, features, medians, labels)))
    totals = reduced.total(itemgetter(0))
    means, widths = totals / source.n_rows, _widths(features, found, source.n_rows, options)
    intervals = Intervals(means - widths, means + widths)

    support, programs = reduced.map(itemgetter(1)), Programs(features, intervals, options["max_passes"], report)
    point, upper = programs.learn(support)
    lower = programs.bound(keep(support.map(partial(with_rule, features, point, False))), 1, "lower bound")
    argmax = keep(support.map(partial(with_rule, features, point, True)))
    argmax_lower, argmax_upper = (programs.bound(argmax, sign, "bounds of the argmax") for sign in (1, -1))
    return Model(
        label=source.responses[0],
        classes=classes,
        class_counts=totals[:, 0].astype(int).tolist(),
        covariates=source.covariates,
        lower_bound=min(lower, upper),  # they can cross by the solver's tolerance
        upper_bound=upper,
        argmax_lower_bound=min(argmax_lower, argmax_upper),
        argmax_upper_bound=argmax_upper,
        n_rows=source.n_rows,
        n_imputed=int(found.missing.sum()),
        converged=programs.converged,
        passes=programs.passes,
        medians=medians,
        features=features,
        point=point,
        intervals=intervals,
        encoding=source.origin.encoding,
        options=options,
        versions={name: version(name) for name in ("mcqr-dist", "highspy")},
    )


def _classes(found: Overview, source: Source) -> tuple[np.ndarray, np.ndarray]:
    """The labels as the partitions hold them and as the user knows them, both in the order of the latter."""
    known = found.labels if source.classes is None else source.classes[found.labels]
    order = np.argsort(known)
    return found.labels[order], known[order]


def _choose_features(found: Overview, medians: Floats, n_rows: int, options: ClassifierOptions) -> Features:
    x = imputed(found.x, medians)
    if options["features"] == "linear":
        return choose_scales(x, found.low, found.high, n_rows)
    y, count = np.searchsorted(found.labels, found.y), options["max_features"] // len(found.labels) - 1
    if options["features"] == "thresholds":
        return choose_thresholds(x, y, count)
    # Sorted before it is shuffled, so that the order of the rows changes nothing.
    order = np.random.default_rng(options["seed"]).permutation(np.lexsort([y, *x.T]))
    chosen = order[: _spent_rows(n_rows, options) or None]
    return choose_gaussian(x[chosen], y[chosen], found.low, found.high, n_rows, count)


def _spent_rows(n_rows: int, options: ClassifierOptions) -> int:
    """For a stated confidence, Gaussian features are chosen on only so many rows, and are independent of the others."""
    return math.isqrt(n_rows) + 1 if options["features"] == "gaussian" and options["confidence"] is not None else 0


def _widths(features: Features, found: Overview, n_rows: int, options: ClassifierOptions) -> Floats:
    if options["confidence"] is None:
        return np.full(features.size, options["width"] / math.sqrt(n_rows))
    # Thresholds and medians come from the same rows. The Dvoretzky-Kiefer-Wolfowitz inequality gives Hoeffding's
    # width for all thresholds at once, for each class, each covariate and each side that missing values can take.
    events = len(found.labels) * max(features.size, 1 + len(found.low) + int(np.count_nonzero(found.missing)))
    hoeffding = math.sqrt(math.log(2 * events / (1 - options["confidence"])) / (2 * n_rows))
    return features.spans(found.low, found.high) * (hoeffding + _spent_rows(n_rows, options) / n_rows)


def _reduce(features: Features, medians: Floats, labels: np.ndarray, rows: Rows) -> tuple[Floats, Support]:
    """All that the programs need of a partition: the sum of Φ, and the distinct patterns."""
    patterns = features.patterns(imputed(rows.x, medians))
    return np.array([features.totals(patterns[:, rows.y[:, 0] == label]) for label in labels]), Support.of(patterns)


def _share(value: float) -> float:
    return min(1.0, max(0.0, value))
