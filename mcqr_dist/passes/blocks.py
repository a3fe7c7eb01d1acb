"""The pass of the block stage: one exact transport for each block."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.partitions import add_all
from mcqr_dist.passes.frame import Residuals
from mcqr_dist.passes.prices import clipped_gain
from mcqr_dist.passes.terms import Term
from mcqr_dist.transport.exact import match_block


class BlockSums(NamedTuple):
    value: float  # the blocks' losses, each times its mass
    gain: float  # the same with far residuals at their true size
    moment: Floats  # (k, p): UᵀπZ
    mass: Floats  # (m,)
    prices: Floats  # (m,): the blocks' mean prices


@dataclass(frozen=True)
class BlockQuery:
    """Match each run of about `size` rows exactly, under these slopes (k, p).

    The warm start is an argument, never worker state, because it decides how `emd` breaks ties.
    """

    term: Term
    slopes: Floats
    warm: Floats | None
    size: int

    def __call__(self, rows: Residuals) -> BlockSums:
        edges = np.linspace(0, len(rows), -(-len(rows) // self.size) + 1).astype(int)
        return add_all(*(self._block(rows[a:b]) for a, b in zip(edges, edges[1:], strict=False)))

    def _block(self, rows: Residuals) -> BlockSums:
        residuals = rows.y[self.term.columns] - self.slopes @ rows.z
        matching = match_block(residuals, rows.weights, self.term.points, self.warm)
        weighted, share = matching.matched * rows.weights, rows.weights.sum()
        value = float(np.vdot(weighted, residuals))
        gain = value + clipped_gain(weighted, rows, self.term)
        return BlockSums(value, gain, weighted @ rows.z.T, share * matching.mass, share * matching.prices)
