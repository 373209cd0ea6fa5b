"""A small paged attention kernel with bugs to switch on, by which a learner's properties of a kernel are graded.

It needs Numba's simulator.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from hypothesis import is_hypothesis_test

from cuda_kernels.dialect import LOWEST, ONE, ZERO, cuda, float32
from refimpl.course.grading.verdicts import exercise, require
from refimpl.course.property_exercises import failure_of, grade
from refimpl.ops.types import Array

HINTS = {
    "it ignores the block table": "Do your cases shuffle the blocks?",
    "it reads all of the last chunk": "Do your cases have a length that is not a multiple of 4?",
    "old sums do not shrink": "That is still a weighted mean, with the wrong weights. Compare with an oracle.",
    "the maximum starts at 0": "That shows only when every score is below about -104, where exp gives 0 in float32.",
    "hidden rows get a weight of 0": "That is harmless until one of them holds NaN.",
    "it stops after 8 chunks": "Kernels work in tiles. Do your cases go beyond 32 tokens?",
    "it sums in the order of the blocks": "That changes only the last bits. Compare two placements with no tolerance.",
}
NO_TABLE, WHOLE_CHUNK, NO_SHRINKING, FROM_ZERO, ZERO_WEIGHT, ONE_TILE, BLOCK_ORDER = HINTS


def attention_with(bug: str | None) -> Callable[..., np.ndarray]:
    """`attend(q, keys, values, blocks, length)`, with one of the bugs in `HINTS`, or with none.

    q [D], keys and values [B, C, D], the block of each chunk [N], and the text's length -> [D].
    """

    @cuda.jit
    def kernel(q: Array, keys: Array, values: Array, blocks: Array, order: Array, length: int, out: Array) -> None:
        dim, chunk = cuda.threadIdx.x, keys.shape[1]
        top, total, weighted = ZERO if bug == FROM_ZERO else LOWEST, ZERO, ZERO
        for entry in order:
            block, visible = entry if bug == NO_TABLE else blocks[entry], min(chunk, length - entry * chunk)
            for row in range(chunk if bug in (WHOLE_CHUNK, ZERO_WEIGHT) else visible):
                score = ZERO
                for index in range(len(q)):
                    score += q[index] * keys[block, row, index]
                if bug == ZERO_WEIGHT and row >= visible:
                    score = LOWEST
                new_top = max(top, score)
                shrink = ONE if bug == NO_SHRINKING else float32(math.exp(top - new_top))
                weight = float32(math.exp(score - new_top))
                top, total = new_top, total * shrink + weight
                weighted = weighted * shrink + weight * values[block, row, dim]
        if total > 0:
            out[dim] = weighted / total

    def attend(q: Array, keys: Array, values: Array, blocks: Array, length: int) -> np.ndarray:
        order = np.argsort(blocks) if bug == BLOCK_ORDER else np.arange(len(blocks))[: 8 if bug == ONE_TILE else None]
        out = np.full(len(q), np.nan, np.float32)
        kernel[1, len(q)](q, keys, values, blocks, order, length, out)
        return out

    return attend


@exercise
def check_kernel_property(test: Callable[[Any], None]) -> None:
    require(is_hypothesis_test(test), "the test needs @given above it.")
    grade(lambda bug: failure_of(partial(test, attention_with(bug))), HINTS)
