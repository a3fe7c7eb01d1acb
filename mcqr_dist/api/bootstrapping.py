"""`bootstrap` and `merge`."""

import os
import time
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import numpy as np

from mcqr_dist.api.fitting import announced, fit_dataset, opened
from mcqr_dist.errors import InputError
from mcqr_dist.files import PathLike, guard_output, plain
from mcqr_dist.inference.bootstrap import Draws, multiplier_draws, refit_draws
from mcqr_dist.model.dataset import Dataset
from mcqr_dist.options import (
    BOOTSTRAPS,
    INTERVALS,
    MAX_DRAWN_VALUES,
    FitOptions,
    ReadOptions,
    declared,
    fit_options,
    require_choice,
    require_count,
)
from mcqr_dist.progress import Listener, Progress, silent
from mcqr_dist.results.building import saved_options
from mcqr_dist.results.checkpoints import Checkpoint, differences, identity
from mcqr_dist.results.fit import Fit, load
from mcqr_dist.results.uncertainty import all_draws, with_draws

REFIT_ROWS = 20_000  # the default is `refit` up to this many rows, and `multiplier` beyond


def bootstrap(
    data: Any,
    formula: str | None = None,
    *,
    replicates: int,
    kind: str | None = None,
    interval: str | None = None,
    from_fit: Fit | PathLike | None = None,
    first_replicate: int = 0,
    out: PathLike | None = None,
    progress: Listener = silent,
    **options: Unpack[FitOptions],
) -> Fit:
    """Fit as `fit` does, with standard errors and intervals from bootstrap replicates.

    `kind` is "refit", which solves each replicate again under random weights, or "multiplier", which
    perturbs the scores. Replicates are numbered from `first_replicate`, and each depends only on its number
    and the seed, so `merge` can join separate runs. `from_fit` supplies the formula and options of an earlier
    fit of the same data. With `out`, the result is saved there, and an interrupted call resumes when repeated.
    """
    require_count("replicates", replicates, 2, 10**6)
    require_count("first_replicate", first_replicate, 0, 2**40)
    for name, value, choices in (("kind", kind, BOOTSTRAPS), ("interval", interval, INTERVALS)):
        if value is not None:
            require_choice(name, value, choices)
    given: dict[str, Any] = dict(options)
    if out is not None:
        guard_output(out, "fit", data, from_fit)
    earlier = from_fit if from_fit is None or isinstance(from_fit, Fit) else load(from_fit)
    model = asked = fit_options(given)
    if earlier is not None:
        formula, model = _model_of(earlier, formula, given)
    if model["select"]:
        raise InputError("A bootstrap would ignore the selection. `fit --select --always TERM` gives valid intervals.")
    seed = asked["seed"] if "seed" in given else model["seed"]
    if interval == "percentile" and (replicates + 1) * (1 - model["level"]) < 2 - 1e-9:
        raise InputError(f"{replicates} replicates are too few for percentile intervals at level {model['level']:g}.")
    numbers = range(first_replicate, first_replicate + replicates)

    with opened(data, formula, model, progress, out) as dataset:
        shape = len(dataset.source.responses), 1 + len(dataset.source.covariates)
        if replicates * shape[0] * shape[1] > MAX_DRAWN_VALUES:
            raise InputError(
                f"{replicates:,} replicates of this model pass the limit of {MAX_DRAWN_VALUES:,} drawn values."
            )
        if earlier is not None and earlier.digest != dataset.digest:
            raise InputError(f"The fit given as --from was made from other data than {dataset.source.name}.")
        kind = kind or ("refit" if dataset.moments.n_rows <= REFIT_ROWS else "multiplier")
        if kind == "multiplier" and earlier is not None and earlier.replicates is None:
            base = earlier.with_intervals(model["level"], "normal")
        else:
            base, problem, solution = fit_dataset(dataset, model)
        checkpoint = None
        if dataset.journal is not None:
            checkpoint = Checkpoint(dataset.journal.folder, identity(base, kind, seed), base.estimates.shape)
        finished = {} if checkpoint is None else checkpoint.read()
        draws = {number: finished[number] for number in numbers if number in finished}
        missing = [number for number in numbers if number not in draws]
        if kind == "multiplier":
            draws |= multiplier_draws(base.estimates, base.all_std_errors, base.correlation, seed, missing)
        else:
            batches = refit_draws(dataset, problem, solution, seed, missing)
            for batch in _reported(batches, dataset, len(draws), replicates):
                if checkpoint is not None:
                    checkpoint.append(batch)
                draws |= batch
        result = with_draws(base, kind, seed, draws, interval)
        if out is not None and checkpoint is not None:
            result.save(out)
            checkpoint.discard(draws)
    return announced(result)


def _model_of(earlier: Fit, formula: str | None, given: dict[str, Any]) -> tuple[str | None, FitOptions]:
    """An earlier fit's formula and options. Only the level and the replicates' seed may be changed.

    A fit of format 1 has no `keep_all_rows`, and kept them all.
    """
    saved = {"keep_all_rows": True, **earlier.options} | {
        "formula": earlier.encoding and earlier.encoding["formula"],
        "level": earlier.level,
    }
    typed = {name: value for name, value in plain(saved_options(fit_options(given))).items() if name in given}
    free = ("seed", "level", *declared(ReadOptions))
    fixed = {
        name: value for name, value in (typed | {"formula": formula}).items() if name not in free and value is not None
    }
    if different := differences(saved, fixed):
        raise InputError(f"The fit given as --from and these options differ in {different}.")
    merged: dict[str, Any] = saved | {name: value for name, value in given.items() if name != "seed"}
    return merged.pop("formula"), fit_options(merged)


def _reported(batches: Iterable[Draws], dataset: Dataset, resumed: int, total: int) -> Iterator[Draws]:
    start, done = time.monotonic(), resumed
    dataset.report(Progress("resuming the refit bootstrap" if resumed else "refit bootstrap", done, total))
    for batch in batches:
        yield batch
        done += len(batch)
        left = (time.monotonic() - start) * (total - done) / (done - resumed)
        dataset.report(Progress("refit bootstrap", done, total, seconds_left=left))


def merge(*parts: Fit | PathLike, out: PathLike | None = None) -> Fit:
    """Join bootstraps of the same data and options that hold different replicates, and save that at `out`."""
    if not parts or not all(isinstance(part, Fit | str | os.PathLike) for part in parts):
        raise InputError("merge takes bootstraps or their paths, one to an argument: merge(a, b), or merge(*parts).")
    if out is not None:
        guard_output(out, "fit", *parts)
    names = [f"part {at + 1}" if isinstance(part, Fit) else str(part) for at, part in enumerate(parts)]
    fits = [part if isinstance(part, Fit) else load(part) for part in parts]
    draws: Draws = {}
    holders: dict[int, str] = {}
    settings: list[dict[str, Any]] = []
    for name, fit in zip(names, fits, strict=True):
        if (run := fit.bootstrap) is None:
            raise InputError(f"{name} is a fit without bootstrap replicates.")
        settings.append(identity(fit, run["kind"], run["seed"]) | {"level": fit.level, "interval": run["interval"]})
        if different := differences(settings[0], settings[-1]):
            raise InputError(f"{names[0]} and {name} cannot be merged: they differ in {different}.")
        if np.any(np.abs(fit.coef - fits[0].coef) > np.maximum(fit.std_error, fits[0].std_error) / 2):
            raise InputError(f"{names[0]} and {name} cannot be merged: their estimates differ.")
        own: Draws = dict(zip(run["numbers"], all_draws(fit), strict=True)) | dict.fromkeys(run["failed"])
        if shared := sorted(own.keys() & draws.keys()):
            raise InputError(
                f"{holders[shared[0]]} and {name} overlap: both hold replicate {shared[0]}. "
                "Give each part its own --first-replicate."
            )
        draws |= own
        holders |= dict.fromkeys(own, name)
    result = with_draws(fits[0], settings[0]["kind"], settings[0]["bootstrap seed"], draws, settings[0]["interval"])
    if out is not None:
        result.save(out)
    return announced(result)
