"""Mixture of experts. The choice stays on the device, so the launches are the same whichever experts are chosen."""

import math
from typing import Literal

import numpy as np

from cuda_kernels.checks import INT32, WEIGHT_TYPES, expect, expect_choice, require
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
    specialised,
    thread_index,
)
from cuda_kernels.ops.activations import ACTIVATIONS, sigmoid
from cuda_kernels.ops.dot import make_dot, plan_dot
from cuda_kernels.reductions import block_sum, warp_max
from cuda_kernels.runtime import ceil_div, element, empty, launch, launch_per_element, threads_for
from refimpl.ops.types import Activation, Array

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


@specialised
def make_expert_up_kernel(dtype: str, wide: bool, threads: int, activation: Activation) -> Kernel:
    dot, activate = make_dot(dtype, wide, threads), ACTIVATIONS[activation]

    @cuda.jit
    def expert_up_kernel(x: Array, chosen: Array, gate_proj: Array, up_proj: Array, inner: Array) -> None:
        row, rank, token = block_index()
        expert = chosen[token, rank]
        gate = up = NAN
        if 0 <= expert < len(up_proj):
            gate, up = dot(x[token], gate_proj[expert, row], up_proj[expert, row])
        if cuda.threadIdx.x == 0:
            inner[token, rank, row] = up * activate(gate)

    return expert_up_kernel


@specialised
def make_expert_down_kernel(dtype: str, wide: bool, threads: int) -> Kernel:
    dot = make_dot(dtype, wide, threads)

    @cuda.jit
    def expert_down_kernel(inner: Array, chosen: Array, down_proj: Array, outputs: Array) -> None:
        pair, rank, token = block_index()
        first, second = 2 * pair, min(2 * pair + 1, down_proj.shape[1] - 1)
        expert = chosen[token, rank]
        sums = NAN, NAN
        if 0 <= expert < len(down_proj):
            sums = dot(inner[token, rank], down_proj[expert, first], down_proj[expert, second])
        if cuda.threadIdx.x == 0:
            outputs[token, rank, first], outputs[token, rank, second] = sums

    return expert_down_kernel


@cuda.jit
def expert_sum_kernel(outputs: Array, shares: Array, out: Array) -> None:
    """A launch of its own, since atomic additions would come in a different order on each run."""
    token, column = element()
    if column < out.shape[1]:
        total = ZERO
        for rank in range(shares.shape[1]):
            total += shares[token, rank] * outputs[token, rank, column]
        out[token, column] = total


def mix_experts(
    x: Array,
    chosen: Array,
    shares: Array,
    gate_proj: Array,
    up_proj: Array,
    down_proj: Array,
    activation: Activation,
) -> Array:
    """x [T, E], chosen and shares [T, K], gate_proj and up_proj [X, F, E], down_proj [X, E, F] -> [T, E]."""
    tokens, width = expect("x", x, (None, None))
    _, top_k = expect("chosen", chosen, (tokens, None), INT32)
    expect("shares", shares, (tokens, top_k))
    experts, inner_width, _ = expect("gate_proj", gate_proj, (None, None, width), WEIGHT_TYPES)
    expect("up_proj", up_proj, gate_proj.shape, [gate_proj.dtype])
    expect("down_proj", down_proj, (experts, width, inner_width), WEIGHT_TYPES)
    expect_choice("activation", activation, ACTIVATIONS)
    inner, outputs, out = empty(tokens, top_k, inner_width), empty(tokens, top_k, width), empty(tokens, width)

    plan = plan_dot(x, gate_proj, up_proj)
    kernel = make_expert_up_kernel(*plan, activation)
    launch(kernel, (inner_width, top_k, tokens), plan.threads, x, chosen, gate_proj, up_proj, inner)

    plan = plan_dot(inner, down_proj)
    kernel = make_expert_down_kernel(*plan)
    launch(kernel, (ceil_div(width, 2), top_k, tokens), plan.threads, inner, chosen, down_proj, outputs)

    launch_per_element(expert_sum_kernel, tokens, width, outputs, shares, out)
    return out
