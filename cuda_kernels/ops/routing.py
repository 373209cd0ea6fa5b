"""Choosing each token's experts."""

import math
from typing import Literal

import numpy as np

from cuda_kernels.checks import expect, expect_choice, require
from cuda_kernels.dialect import (
    INFINITY,
    WARP,
    ZERO,
    Kernel,
    cuda,
    device_function,
    float32,
    specialised,
    thread_index,
)
from cuda_kernels.ops.activations import sigmoid
from cuda_kernels.reductions import block_sum, warp_max
from cuda_kernels.runtime import empty, launch, threads_for
from refimpl.ops.types import Array

MAX_EXPERTS = 1024  # the router gives each a thread of one block


@device_function
def _largest(logits: Array) -> float:
    """Each warp finds it for itself."""
    top = -INFINITY
    for expert in range(thread_index() % WARP, len(logits), WARP):
        top = max(top, logits[expert])
    return warp_max(top)


@specialised
def make_route_kernel(scoring: str, experts: int) -> Kernel:
    softmax = scoring == "softmax"

    @cuda.jit
    def route_kernel(logits: Array, bias: Array | None, scales: Array | None, chosen: Array, shares: Array) -> None:
        """There is no sort: each expert counts those that beat it, and that is its rank."""
        merits = cuda.shared.array(experts, float32)
        token, is_real = cuda.blockIdx.x, thread_index() < experts
        expert = min(thread_index(), experts - 1)  # spare threads must stay for the sums
        if softmax:
            score = math.exp(logits[token, expert] - _largest(logits[token]))
            score /= block_sum(score if is_real else ZERO)
        else:
            score = sigmoid(logits[token, expert])
        merit = score if bias is None else score + bias[expert]
        merit = merit if merit == merit else -INFINITY  # NaN compares with nothing, so ranks would collide
        if is_real:
            merits[expert] = merit
        cuda.syncthreads()

        rank = 0
        for other in range(experts):
            rank += (merits[other] > merit) | (merits[other] == merit) & (other < expert)  # `or` would branch
        is_chosen = is_real and rank < chosen.shape[1]
        share = score / block_sum(score if is_chosen else ZERO)
        if is_chosen:
            chosen[token, rank] = expert
            shares[token, rank] = share if scales is None else share * scales[expert]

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
    threads = threads_for(experts, most=MAX_EXPERTS)
    launch(make_route_kernel(scoring, experts), (tokens,), threads, logits, bias, expert_scales, chosen, shares)
    return chosen, shares
