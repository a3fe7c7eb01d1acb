"""`fit_by`."""

import time
import warnings
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Unpack

import numpy as np

from mcqr_dist.api.fitting import fit_quietly
from mcqr_dist.data.formulas.syntax import parse_formula
from mcqr_dist.data.splitting import Split, split_table
from mcqr_dist.errors import InputError, MCQRWarning, SolverError
from mcqr_dist.execution.jobs import run_jobs
from mcqr_dist.execution.placement import runner_at
from mcqr_dist.files import PathLike
from mcqr_dist.model.terms import own_reference
from mcqr_dist.options import FitOptions, ReadOptions, WhereOptions, declared, fit_options, has_own_reference
from mcqr_dist.progress import Listener, Progress, silent
from mcqr_dist.results.by_group import GroupFits, guard_table
from mcqr_dist.results.fit import Fit

# A job takes about a tenth of a second: so many small groups, or fewer with so many rows between them.
_JOB_GROUPS, _JOB_ROWS = 16, 50_000


def fit_by(
    data: object,
    formula: str,
    *,
    by: str | Sequence[str],
    out: PathLike | None = None,
    progress: Listener = silent,
    **options: Unpack[FitOptions],
) -> GroupFits:
    """A fit for each group of a table's rows, with the numbers that `fit` gives for those rows alone.

    Parameters
    ----------
    data, formula, progress, **options
        As for `fit`, but `data` must be a table. Its used columns are held in memory.
    by : str or sequence of str
        The column whose values make the groups, or several, as a list or as "a,b".
    out : path, optional
        Where to save the table of all the fits: a .csv, .parquet or .json file.

    Returns
    -------
    GroupFits
        Maps each group to its `Fit`, and has `to_frame()`. Groups that cannot be fitted are in its `failed`.
    """
    settings, columns = fit_options(options), _columns(by)
    if out is not None:
        guard_table(out, data)
    model = _for_each_group(settings, formula)
    split, n_ungrouped = split_table(data, formula, columns, settings, progress)
    cost = np.arange(len(split.edges)) / _JOB_GROUPS + split.edges / _JOB_ROWS
    starts = np.unique(cost[:-1].astype(int), return_index=True)[1].tolist()
    jobs = [partial(_fit_each, split.some(*ends), formula, model) for ends in pairwise([*starts, len(split.keys)])]
    outcomes: list[Fit | str] = [""] * len(split.keys)
    with runner_at(settings) as runner:
        done, began = 0, time.monotonic()
        for at, fits in run_jobs(runner, jobs):
            outcomes[starts[at] : starts[at] + len(fits)] = fits
            done += len(fits)
            left = (time.monotonic() - began) * (len(outcomes) / done - 1)
            progress(step := Progress("fitting groups", done, len(outcomes), seconds_left=left))
            runner.report(split.table.name, step)
    result = GroupFits(columns, dict(zip(split.keys, outcomes, strict=True)), n_ungrouped)
    if not result:
        group, why = next(iter(result.failed.items()))
        raise InputError(f"None of the {len(outcomes):,} groups can be fitted. For {group!r}: {why}")
    if out is not None:
        result.save(out)
    for note in result.notes:
        warnings.warn(note, MCQRWarning, stacklevel=2)
    return result


def _columns(by: object) -> list[str]:
    names = [name.strip() for name in by.split(",")] if isinstance(by, str) else by
    if not (isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names)):
        raise InputError(f"by must name a column of the table, or several, not a {type(by).__name__} like this.")
    return list(dict.fromkeys(names))


def _for_each_group(settings: FitOptions, formula: str) -> FitOptions:
    """The table has been read and the place chosen by then, and workers need not see a reference's file."""
    spent = declared(ReadOptions).keys() | declared(WhereOptions).keys()
    model = {name: value for name, value in settings.items() if name not in spent}
    if has_own_reference(settings):
        model["reference"] = own_reference(settings, len(parse_formula(formula).responses))
    return fit_options(model)


def _fit_each(split: Split, formula: str, options: FitOptions) -> list[Fit | str]:
    outcomes: list[Fit | str] = []
    for table in split.tables():
        try:
            outcomes.append(fit_quietly(table, formula, options))
        except (InputError, SolverError, np.linalg.LinAlgError) as error:
            outcomes.append(str(error))
    return outcomes
