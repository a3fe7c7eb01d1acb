"""One term of the loss: a run of whitened responses and the reference that they are matched to."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.options import MAX_REFERENCE_SIZE, ModelOptions, has_own_reference
from mcqr_dist.transport.references import make_reference

MAX_JOINT = 4  # beyond this many responses, one matching is too coarse
COARSE_STEP = 0.4  # whitened; responses this coarse are smoothed so much that a fine reference adds only cost


@dataclass(frozen=True)
class Term:
    columns: slice
    points: Floats  # (m, k): centred, with a mean square of 1 per coordinate
    step: float = 0.0  # the whitened spacing of rounded responses
    scale: float = 1.0  # the reference as given is offset + scale · points
    offset: Floats | float = 0.0

    @property
    def size(self) -> int:
        return len(self.points)

    @property
    def dim(self) -> int:
        return self.points.shape[1]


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


def make_terms(options: ModelOptions, steps: Floats, separate: bool) -> list[Term]:
    """Split the whitened responses into terms. Column a of `steps` (d, d) is one rounding step of response a.

    `separate` makes a term of each response, unless the options ask for a coupling.
    """
    d = len(steps)
    own = own_reference(options, d)
    joint = (
        own is not None or options["coupling"] == "joint" or d <= (MAX_JOINT if options["coupling"] == "auto" else 2)
    )
    width = 1 if separate and own is None and options["coupling"] == "auto" else d if joint else 2
    edges = [*range(0, d, width), d]
    terms = []
    for start, stop in zip(edges, edges[1:], strict=False):
        step = float(np.linalg.norm(steps[start:stop], axis=0).max())
        points = _named_reference(options, stop - start, joint, step) if own is None else own
        offset = points.mean(axis=0)
        scale = float(np.sqrt(np.mean((points - offset) ** 2)))
        terms.append(Term(slice(start, stop), np.ascontiguousarray((points - offset) / scale), step, scale, offset))
    return terms


def _named_reference(options: ModelOptions, dim: int, joint: bool, step: float) -> Floats:
    size = {1: 64, 2: 128 if joint else 64}.get(dim, 256)
    if step > COARSE_STEP and dim <= MAX_JOINT:
        size //= 2 * min(dim, 2)
    size = options["reference_size"] or size
    if size < 2 * dim:
        raise InputError(f"A reference for {dim} responses needs at least {2 * dim} points, not {size}.")
    return make_reference(str(options["reference"] or ("gaussian" if joint else "ball")), size, dim, options["seed"])
