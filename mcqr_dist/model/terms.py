"""One term of the loss: a run of whitened responses and the reference that they are matched to."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.options import MAX_REFERENCE_SIZE, ModelOptions, has_own_reference, is_adaptive
from mcqr_dist.transport.references import make_reference

MAX_JOINT = 4  # beyond this many responses, one matching is too coarse
COARSE_STEP = 0.4  # whitened; the smoothing of a response this coarse would cost the others their efficiency
LINEAR_STEP = 1.0  # from here the smoothed loss is nearly quadratic, with nothing left to match exactly


@dataclass(frozen=True)
class Term:
    columns: slice
    points: Floats  # (m, k): centred, with a mean square of 1 per coordinate
    step: float = 0.0  # the whitened resolution of tied responses
    scale: float = 1.0  # the reference as given is offset + scale · points
    offset: Floats | float = 0.0
    band: float = 0.0  # the least smoothing of every row, which fills in between the points of a learnt reference
    profile: Floats | None = None  # of a round reference, for which `points` only stand in (transport/norms.py)

    @property
    def size(self) -> int:
        return len(self.points)

    @property
    def dim(self) -> int:
        return self.points.shape[1]

    @cached_property
    def whitener(self) -> Floats:
        """Of the points."""
        return np.linalg.inv(np.linalg.cholesky(self.points.T @ self.points / self.size))


def own_reference(options: ModelOptions, d: int) -> Floats | None:
    """The user's reference (m, d), checked, if the options give one."""
    if not has_own_reference(options):
        return None
    given: Any = options["reference"]
    name = "The reference" if np.ndim(given) else f"The reference {given}"
    try:
        points = np.asarray(given) if np.ndim(given) else np.load(given, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{name} cannot be read as an array of numbers: {error}") from error
    if points.dtype.kind not in "fiu":
        raise InputError(f"{name} must hold numbers, not {points.dtype}.")
    points = points[:, None] if points.ndim == 1 else points
    if points.ndim != 2 or points.shape[1] != d:
        raise InputError(f"{name} has shape {points.shape}, but it needs one column for each of {d} responses.")
    if len(points) > MAX_REFERENCE_SIZE:
        raise InputError(f"{name} has {len(points):,} points, and the limit is {MAX_REFERENCE_SIZE:,}.")
    if not np.isfinite(points).all():
        raise InputError(f"{name} holds a missing or infinite value.")
    if len(points) <= d or np.linalg.matrix_rank(points - points.mean(axis=0)) < d:
        raise InputError(f"{name} does not spread in all {d} directions, so some slopes would be undetermined.")
    return np.array(points, float)


def splits_coarse_responses(options: ModelOptions) -> bool:
    return options["standardize"] and options["coupling"] != "joint" and not has_own_reference(options)


def make_terms(options: ModelOptions, steps: Floats, n_fine: int) -> list[Term]:
    """Split the whitened responses into terms: the first `n_fine` together or in pairs, and the others alone.

    Column a of `steps` (d, d) is the whitened resolution of response a.
    """
    d, own, coupling = len(steps), own_reference(options, len(steps)), options["coupling"]
    joint = own is not None or coupling == "joint" or n_fine <= (MAX_JOINT if coupling == "auto" else 2)
    terms = []
    for start, stop in pairwise([*range(0, n_fine, max(n_fine, 1) if joint else 2), *range(n_fine, d + 1)]):
        step = float(np.linalg.norm(steps[start:stop], axis=0).max())
        points = _named_reference(options, stop - start, joint or start >= n_fine, step) if own is None else own
        offset = points.mean(axis=0)
        scale = float(np.sqrt(np.mean((points - offset) ** 2)))
        terms.append(Term(slice(start, stop), np.ascontiguousarray((points - offset) / scale), step, scale, offset))
    return terms


def _named_reference(options: ModelOptions, dim: int, joint: bool, step: float) -> Floats:
    # More points than these no longer lower the error (benchmarks/paper.py and benchmarks/responses.py).
    size = {1: 64, 2: 128 if joint else 64}.get(dim, 256)
    if step > (LINEAR_STEP if dim == 1 else COARSE_STEP) and dim <= MAX_JOINT:  # then most points share every row
        size //= 4
    size = options["reference_size"] or size
    if size < 2 * dim:
        raise InputError(f"A reference for {dim} responses needs at least {2 * dim} points, not {size}.")
    name = None if is_adaptive(options) else options["reference"]
    return make_reference(str(name or ("gaussian" if joint else "ball")), size, dim, options["seed"])
