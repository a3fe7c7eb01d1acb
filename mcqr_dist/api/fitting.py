"""`fit`."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Unpack

from mcqr_dist.api.absorbing import fit_with_effects
from mcqr_dist.api.adapting import fit_adaptively, require_room_to_adapt
from mcqr_dist.data.open import open_data
from mcqr_dist.data.rows import REGRESSION, SELECTION
from mcqr_dist.errors import MCQRWarning
from mcqr_dist.execution.placement import runner_at
from mcqr_dist.files import PathLike, checkpoint_folder, guard_output
from mcqr_dist.inference.summary import Inspection
from mcqr_dist.model.dataset import Dataset
from mcqr_dist.model.problem import Problem, prepare
from mcqr_dist.model.terms import own_reference
from mcqr_dist.options import FitOptions, fit_options, has_own_reference, is_adaptive
from mcqr_dist.progress import Listener, Progress, silent
from mcqr_dist.results.building import build_fit
from mcqr_dist.results.fit import Fit
from mcqr_dist.results.selecting import as_selected
from mcqr_dist.selection.search import SelectedDataset
from mcqr_dist.solvers.solve import Solution, solve


def fit(
    data: object,
    formula: str | None = None,
    *,
    out: PathLike | None = None,
    progress: Listener = silent,
    **options: Unpack[FitOptions],
) -> Fit:
    """Fit y = intercept + coef·x + noise by multiple-output composite quantile regression.

    `coef` (d, p) minimises the largest mean of u·(y - coef·x) among the couplings of the rows with a reference sample
    u, after gross errors are set aside. The intercept is the spatial median of the standardised residuals.

    Parameters
    ----------
    data : path, URL, zarr group, frame, xarray Dataset, or pair (X, Y)
        X is (n, p) and Y is (n, d).
    formula : str, optional
        The model for a table, such as "y1 + y2 ~ x + C(g)".
    out : path, optional
        Where to save the result. A long fit that is interrupted then resumes when repeated.
    progress : callable, optional
        Is given a `Progress` after each pass.
    **options
        Those of `mcqr-dist fit`, with underscores. `client` runs the fit on a `distributed` client.

    Returns
    -------
    Fit

    Raises
    ------
    InputError
        If the data or the options cannot be used.
    """
    return announced(fit_quietly(data, formula, fit_options(options), progress, out))


def fit_quietly(
    data: object, formula: str | None, model: FitOptions, progress: Listener = silent, out: PathLike | None = None
) -> Fit:
    """`fit` for options that have been checked, without its warnings."""
    with opened(data, formula, model, progress, out) as dataset:
        result = fit_dataset(dataset, model)[0]
        if isinstance(dataset, SelectedDataset):
            result = as_selected(result, dataset.among, dataset.always)
        if out is not None:
            result.save(out)
    return result


@contextmanager
def opened(
    data: object, formula: str | None, options: FitOptions, progress: Listener, out: PathLike | None = None
) -> Iterator[Dataset]:
    """The data on its runner. It is opened before any worker starts, and a checkpoint outlives only a failure."""
    with ExitStack() as cleanup:
        checkpoint = None
        if out is not None:
            reference = options["reference"] if has_own_reference(options) else None
            checkpoint = cleanup.enter_context(checkpoint_folder(guard_output(out, "fit", data, reference)))
        source = open_data(data, formula, options, cleanup, progress, SELECTION if options["select"] else REGRESSION)
        own_reference(options, len(source.responses))
        placed = source, cleanup.enter_context(runner_at(source.place(options))), cleanup, progress, checkpoint
        dataset = SelectedDataset(*placed, options) if options["select"] else Dataset(*placed)
        yield dataset
        if dataset.journal is not None:
            dataset.journal.discard()


def fit_dataset(dataset: Dataset, options: FitOptions) -> tuple[Fit, Problem, Solution]:
    if dataset.source.origin.factors:
        return fit_with_effects(dataset, options)
    if adaptive := is_adaptive(options):
        require_room_to_adapt(len(dataset.source.responses), len(dataset.source.covariates))
    for correlated in (True, False):
        inspection = Inspection(problem := prepare(dataset, options, correlated=correlated))
        solution = solve(problem, None, dataset.report, None if adaptive else inspection.board)
        if not problem.spans_two_clusters(solution.slopes):
            break
    if adaptive:
        return fit_adaptively(dataset, problem, solution, options)
    dataset.report(Progress("standard errors"))
    return build_fit(dataset, problem, solution, *inspection.finish(solution), options), problem, solution


def announced(result: Fit) -> Fit:
    for note in result.notes:
        warnings.warn(note, MCQRWarning, stacklevel=3)
    return result
