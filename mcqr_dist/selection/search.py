"""Choosing terms: rounds of the group lasso, in each of which those chosen so far go unpenalised.

The penalty that keeps chance out also shrinks what it lets in, and the signal that is left hides weaker terms. So each
round starts from a fit of the chosen terms, with its own whitening and its own idea of which rows are far.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mcqr_dist.data.rows import Source
from mcqr_dist.errors import InputError, RankError
from mcqr_dist.execution.runner import Runner
from mcqr_dist.kernels import announcing_compilation
from mcqr_dist.model.dataset import Dataset
from mcqr_dist.model.problem import Problem, prepare
from mcqr_dist.options import ModelOptions, completed, covariate_limit, require_shape
from mcqr_dist.progress import Listener, Progress, silent
from mcqr_dist.selection.candidates import Candidates, find_terms, terms_of
from mcqr_dist.selection.rounds import Round
from mcqr_dist.selection.scores import LEVEL, View

_FAR_LEVEL = 0.01  # the chance that a term enters by luck through the far rows, which only huge effects need
_FEW_FAR_ROWS = 3  # cannot carry a term over the penalty
_ROUGH_TOL = 0.2  # standard errors, against a penalty of about 4
# These are set on benchmarks/selection.py.
_CREDIT_ROWS, _MOST_CREDIT = 150, 0.75  # with n rows, the squared scores may fall 150/n short of 1 in all
_MOST_TRIES = 5  # rounds on credit
_CLOSE_CALL = 1.6  # a score that is predicted from the slopes can be this much too high
_TARGETS_AT_ONCE = 8


class SelectedDataset(Dataset):
    """A wide source, cut down to the columns that selection chooses. Only the fit of those is checkpointed."""

    def __init__(
        self,
        source: Source,
        runner: Runner,
        cleanup: ExitStack,
        listener: Listener,
        checkpoint: Path | None,
        options: ModelOptions,
    ) -> None:
        if source.origin.factors:
            raise InputError("--select cannot absorb effects. Write the factor as a term, and keep it with --always.")
        terms = terms_of(source)
        always = find_terms(options["always"], terms, source.covariates)
        require_shape(sum(len(terms[at].columns) for at in always), len(source.responses))
        with announcing_compilation(listener):
            candidates = Candidates(source, terms, runner, listener)
            cut, rows = candidates.cut(candidates.columns(select(candidates, always, options)))
        super().__init__(cut, runner, cleanup, listener, checkpoint, rows)
        self.among, self.always = source, {source.covariates[column] for column in candidates.columns(always)}


def select(candidates: Candidates, always: list[int], options: ModelOptions) -> list[int]:
    """The terms that predict the responses and, for valid errors, those that predict the terms in `always`.

    That is double selection (Belloni, Chernozhukov and Hansen 2014).
    """
    if len(always) == len(candidates.terms):
        return always
    rough: ModelOptions = options | {"method": "auto", "tol": _ROUGH_TOL}
    chosen = set(_Stepwise(candidates, rough, None, always, always).run())
    shared = ("serial", "seed", "tol", "penalty", "keep_all_rows", "max_passes")
    plain = completed(ModelOptions, {name: value for name, value in rough.items() if name in shared})
    for at in always:
        columns, others = candidates.columns([at]), [other for other in always if other != at]
        for start in range(0, len(columns), _TARGETS_AT_ONCE):
            chosen.update(_Stepwise(candidates, plain, columns[start : start + _TARGETS_AT_ONCE], others, always).run())
    return sorted(chosen)


class _Model(NamedTuple):
    terms: list[int]
    dataset: Dataset
    problem: Problem


@dataclass
class _Stepwise:
    candidates: Candidates
    options: ModelOptions
    targets: list[int] | None  # columns that stand in for the responses
    kept: list[int]  # terms that are in from the start
    barred: list[int]  # terms that cannot enter
    _numbers: Iterator[int] = field(default_factory=lambda: count(1))

    def run(self) -> list[int]:
        """Add terms while any passes the penalty, and then drop those that later ones have made weak.

        With few rows, several terms can each hide behind the others' unexplained signal. So the strongest enters on
        credit, and stays if the squared scores of it and its successors average 1, as an extended BIC would ask.
        """
        model, debt, tries = self._model(self.kept), 0.0, 0
        credit = min(_CREDIT_ROWS / model.problem.n_effective, _MOST_CREDIT)
        while True:
            here = self._round(model, not self._keeps_all, LEVEL)
            entering = here.entering()
            if tries == 0:
                settled = model, here
                entering = entering or self._through_far_rows(model, here)
            on_credit = not entering
            if on_credit and here.scores.any():
                entering = [int(here.scores.argmax())]
            if on_credit or tries:
                debt, tries = debt + float(np.sum(1 - here.scores[entering] ** 2)), tries + 1
                if not entering or debt > credit or (debt > 0 and tries > _MOST_TRIES):
                    break
                if debt <= 0:
                    debt, tries = 0.0, 0
            if not self._has_room(model, entering):
                if tries:
                    break
                raise self._too_many(model)
            model = self._grown(model, entering)
        return self._pruned(*settled)

    def _pruned(self, model: _Model, here: Round) -> list[int]:
        """The terms without those that would not enter now. A round without the weakest settles a close call."""
        while weak := here.weak(model.terms, self.kept, 1.0) or here.weak(model.terms, self.kept, _CLOSE_CALL)[:1]:
            smaller = self._model([at for at in model.terms if at not in weak])
            here = self._round(smaller, not self._keeps_all, LEVEL)
            if len(weak) == 1 and here.scores[weak[0]] > 1:
                break
            model = smaller
        return model.terms

    @property
    def _keeps_all(self) -> bool:
        return self.options["keep_all_rows"] or not self.options["standardize"]

    def _through_far_rows(self, model: _Model, near: Round) -> list[int]:
        """A rare level with a huge effect makes just the rows that are trimmed, so look at those too."""
        if self._keeps_all or near.far_rows < _FEW_FAR_ROWS:
            return []
        return self._round(model, False, _FAR_LEVEL).entering()

    def _round(self, model: _Model, trims: bool, level: float) -> Round:
        self.candidates.report(Progress("selecting", next(self._numbers), unit="round"))
        problem, columns = model.problem, self.candidates.columns(model.terms)
        fitted = [columns[place] for place in problem.covariates.columns]
        view = View(fitted, self.targets, problem.basis, problem.pilot, trims)
        return Round(self.candidates, model.dataset, problem, view, self.barred + model.terms, level)

    def _model(self, terms: list[int]) -> _Model:
        source, rows = self.candidates.cut(self.candidates.columns(terms), self.targets)
        with ExitStack() as cleanup:
            dataset = Dataset(source, self.candidates.runner, cleanup, silent, None, rows)
            return _Model(terms, dataset, prepare(dataset, self.options))

    def _grown(self, model: _Model, entering: list[int]) -> _Model:
        """The lasso shares a slope among copies of a column, of which the fit can take only one."""
        try:
            return self._model(model.terms + entering)
        except RankError:
            if len(entering) == 1:
                self.barred = self.barred + entering
                return model
        half = len(entering) // 2
        return self._grown(self._grown(model, entering[:half]), entering[half:])

    def _most(self, model: _Model) -> int:
        by_rows = model.problem.moments.n_rows // 2 + len(self.candidates.columns(self.kept))
        return min(covariate_limit(len(model.dataset.source.responses)), by_rows)

    def _has_room(self, model: _Model, entering: list[int]) -> bool:
        return len(self.candidates.columns(model.terms + entering)) <= self._most(model)

    def _too_many(self, model: _Model) -> InputError:
        return InputError(
            f"More than {self._most(model):,} covariates pass the penalty, which is the most that can be fitted to "
            f"these rows and responses. Raise --penalty from {self.options['penalty']:g}, to keep the strongest."
        )
