"""The experts' products for a batch, on the tensor cores.

Each choice of an expert by a token is a *pick*. The picks are sorted by expert, so that an expert's weights are read
once for 16 of them, and not once for each.
"""

from typing import NamedTuple

import numpy as np

from cuda_kernels.dialect import (
    WARP,
    ZERO,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    specialised,
    thread_index,
    uint32,
)
from cuda_kernels.ops.products.terms import TERMS
from cuda_kernels.primitives import MMA, address, keep, load_words, quad_and_member
from cuda_kernels.runtime import allows_wide_loads, backend, ceil_div, element, empty, launch, launch_per_element
from refimpl.ops.types import Array

WARPS = 4
SERVERS = 8  # thread blocks that share a queue, as a popular expert would otherwise keep the whole card waiting
ROWS, PICKS, DEPTH = 32, 16, 32  # a warp multiplies so many rows of weights by so many picks, so many inputs a step
STACKS, EIGHTHS, HALVES = ROWS // 16, ROWS // 8, PICKS // 8  # an mma takes 16 rows and 8 picks

load_weights, load_terms = load_words(4, once=True), load_words(4)


class Queues(NamedTuple):
    lengths: Array  # int32 [X]
    picks: Array  # int32 [X, T * K]: places in the flattened choices


@cuda.jit
def queue_kernel(chosen: Array, queues: Queues) -> None:
    """The order within a queue varies from run to run. No result depends on it."""
    token, rank = element()
    if rank < chosen.shape[1] and 0 <= chosen[token, rank] < len(queues.lengths):
        expert = chosen[token, rank]
        queues.picks[expert, cuda.atomic.add(queues.lengths, expert, 1)] = token * chosen.shape[1] + rank


def queue_up(chosen: Array, experts: int) -> Queues:
    queues = Queues(backend().arrays.zeros(experts, np.int32), empty(experts, chosen.size, dtype=np.int32))
    launch_per_element(queue_kernel, *chosen.shape, chosen, queues)
    return queues


def serves(weights: Array) -> bool:
    fits = weights.itemsize == 2 and weights.shape[2] % DEPTH == 0 and allows_wide_loads(weights)
    return fits and backend().capability >= (8, 0)


@specialised
def make_grouped_product_kernel(dtype: str, sharing: int) -> Kernel:
    """`sharing` picks in a row have the same input."""
    mma = MMA[dtype]

    @device_function
    def accumulate(upper: Array, lower: Array, x: Array, c: Array) -> None:
        for word in range(0, 4, 2):
            a0, a1, a2, a3 = upper[word], lower[word], upper[word + 1], lower[word + 1]
            keep(mma(a0, a1, a2, a3, x[word], x[word + 1], c[0], c[1], c[2], c[3]), c)

    @device_function
    def multiply(weights: Array, first_row: int, terms: Array, picks: Array, sums: Array) -> None:
        """A lane loads 8 inputs side by side. A dot product does not mind their order, as both sides agree on it."""
        quad, member = quad_and_member()
        a, b = cuda.local.array((EIGHTHS, 4), uint32), cuda.local.array((HALVES, TERMS, 4), uint32)
        sources = picks[min(quad, len(picks) - 1)] // sharing, picks[min(quad + 8, len(picks) - 1)] // sharing
        for offset in range(16 * member, 2 * weights.shape[1], 2 * DEPTH):  # in bytes
            for eighth in range(EIGHTHS):
                row = min(first_row + 8 * eighth + quad, len(weights) - 1)
                keep(load_weights(address(weights[row]) + offset), a[eighth])
            for half in range(HALVES):
                for term in range(TERMS):
                    keep(load_terms(address(terms[term, sources[half]]) + offset), b[half, term])
            for stack in range(STACKS):
                for half in range(HALVES):
                    for term in range(TERMS):
                        accumulate(a[2 * stack], a[2 * stack + 1], b[half, term], sums[stack, half])

    @cuda.jit
    def grouped_product_kernel(terms: Array, queues: Queues, weights: Array, out: Array) -> None:
        (server, part, expert), (quad, member) = block_index(), quad_and_member()
        first_row, length = (part * WARPS + thread_index() // WARP) * ROWS, queues.lengths[expert]
        sums = cuda.local.array((STACKS, HALVES, 4), float32)
        for first in range(server * PICKS, length if first_row < out.shape[1] else 0, SERVERS * PICKS):
            for stack in range(STACKS):
                for half in range(HALVES):
                    keep((ZERO, ZERO, ZERO, ZERO), sums[stack, half])
            picks = queues.picks[expert, first : min(first + PICKS, length)]
            multiply(weights[expert], first_row, terms, picks, sums)
            for stack in range(STACKS):
                for half in range(HALVES):
                    for index in range(4):
                        row, pick = first_row + 16 * stack + 8 * (index // 2) + quad, 8 * half + 2 * member + index % 2
                        if row < out.shape[1] and pick < len(picks):
                            out[picks[pick], row] = sums[stack, half, index]

    return grouped_product_kernel


def grouped_product(terms: Array, queues: Queues, weights: Array) -> Array:
    """terms [2, T or T * K, in], weights [X, out, in] -> each pick's product [T * K, out]."""
    (experts, outputs, _), picks = weights.shape, queues.picks.shape[1]
    kernel, out = make_grouped_product_kernel(weights.dtype.name, picks // terms.shape[1]), empty(picks, outputs)
    servers = min(SERVERS, ceil_div(picks, PICKS))
    launch(kernel, (servers, ceil_div(outputs, WARPS * ROWS), experts), WARPS * WARP, terms, queues, weights, out)
    return out
