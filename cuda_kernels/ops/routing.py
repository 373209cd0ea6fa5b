"""Choosing each token's experts. A warp takes a token, and holds its scores in registers: every 32nd in each lane."""

import math
from typing import Literal

import numpy as np

from cuda_kernels.checks import expect, expect_choice, require
from cuda_kernels.dialect import (
    INFINITY,
    NAN,
    WARP,
    ZERO,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    int32,
    specialised,
    thread_index,
    uint32,
)
from cuda_kernels.ops.activations import sigmoid
from cuda_kernels.primitives import bits_of_float, float_from_bits, highest_word, shuffle_xor
from cuda_kernels.reductions import warp_max, warp_sum
from cuda_kernels.runtime import backend, ceil_div, empty, launch
from refimpl.ops.types import Array

MAX_EXPERTS = 1024

Candidate = tuple[float, float]  # a merit, and an expert's number; shuffles take floats


@device_function
def _better(best: Candidate, other: Candidate) -> Candidate:
    """The lower number wins a tie, and NaN never wins."""
    wins = (other[0] > best[0]) | (other[0] == best[0]) & (other[1] < best[1])  # `or` would branch
    return other if wins else best


@device_function
def _winner_by_shuffles(best: Candidate) -> float:
    for step in range(5):
        best = _better(best, (shuffle_xor(best[0], 16 >> step), shuffle_xor(best[1], 16 >> step)))
    return best[1]


@device_function
def _winner_by_words(best: Candidate) -> float:
    """From sm_80 on, one instruction finds a warp's highest word. So the floats become words that sort as they do."""
    bits = bits_of_float(best[0] + ZERO)  # -0 becomes 0
    merit = uint32(bits ^ 0xFFFFFFFF if bits >> 31 else bits | 0x80000000)
    earliness = uint32(bits_of_float(best[1]) ^ 0xFFFFFFFF) if highest_word(merit) == merit else uint32(0)
    return float_from_bits(highest_word(earliness) ^ 0xFFFFFFFF)


@specialised
def make_route_kernel(scoring: str, experts: int, by_words: bool) -> Kernel:
    softmax, each = scoring == "softmax", ceil_div(experts, WARP)
    winner = _winner_by_words if by_words else _winner_by_shuffles

    @device_function
    def own_expert(index: int) -> int:
        return index * WARP + thread_index() % WARP

    @device_function
    def load_scores(logits: Array, scores: Array) -> None:
        top, total = -INFINITY, ZERO
        for index in range(each):
            scores[index] = logits[own_expert(index)] if own_expert(index) < experts else -INFINITY
        for index in range(each):
            top = max(top, scores[index])
        top = warp_max(top) if softmax else top
        for index in range(each):
            scores[index] = math.exp(scores[index] - top) if softmax else sigmoid(scores[index])
            total += scores[index]
        if softmax:
            total = warp_sum(total)
            for index in range(each):
                scores[index] /= total

    @device_function
    def best_left(merits: Array) -> float:
        best = -INFINITY, INFINITY
        for index in range(each):
            best = _better(best, (merits[index], float32(own_expert(index))))
        return winner(best)

    @cuda.jit
    def route_kernel(logits: Array, bias: Array | None, scales: Array | None, chosen: Array, shares: Array) -> None:
        """There is no sort: it takes the best K times over. A merit of NaN marks an expert that cannot be taken."""
        scores, merits = cuda.local.array(each, float32), cuda.local.array(each, float32)
        token, ranks, total = block_index()[0], cuda.local.array(each, int32), ZERO
        for index in range(each):
            merits[index] = ZERO if bias is None else bias[min(own_expert(index), experts - 1)]
        load_scores(logits[token], scores)
        for index in range(each):
            merit = merits[index] + scores[index]
            merits[index] = NAN if own_expert(index) >= experts else merit if merit == merit else -INFINITY
            ranks[index] = -1

        for rank in range(chosen.shape[1]):
            best = best_left(merits)
            for index in range(each):
                if float32(own_expert(index)) == best:
                    merits[index], ranks[index] = NAN, rank
                    total += scores[index]

        total = warp_sum(total)
        for index in range(each):
            if ranks[index] >= 0:
                expert, share = own_expert(index), scores[index] / total
                chosen[token, ranks[index]] = expert
                shares[token, ranks[index]] = share if scales is None else share * scales[expert]

    return route_kernel


def route(
    logits: Array,
    top_k: int,
    scoring: Literal["softmax", "sigmoid"],
    bias: Array | None = None,
    expert_scales: Array | None = None,
) -> tuple[Array, Array]:
    """Router logits [T, X] -> the chosen experts, int32 [T, K], and their shares [T, K]."""
    tokens, experts = expect("logits", logits, (None, None))
    require(experts <= MAX_EXPERTS, f"the GPU router takes at most {MAX_EXPERTS} experts, not {experts}")
    require(1 <= top_k <= experts, f"top_k must lie in 1..{experts}, not be {top_k}")
    expect_choice("scoring", scoring, ["softmax", "sigmoid"])
    for name, vector in [("bias", bias), ("expert_scales", expert_scales)]:
        if vector is not None:
            expect(name, vector, (experts,))
    chosen, shares = empty(tokens, top_k, dtype=np.int32), empty(tokens, top_k)
    kernel = make_route_kernel(scoring, experts, backend().capability >= (8, 0))
    launch(kernel, (tokens,), WARP, logits, bias, expert_scales, chosen, shares)
    return chosen, shares
