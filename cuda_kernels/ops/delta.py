"""Gated DeltaNet: a short convolution and a recurrent memory."""

import math
from functools import cache
from typing import NamedTuple

from cuda_kernels.checks import expect, expect_groups, expect_head_size, require
from cuda_kernels.dialect import (
    ONE,
    WARP,
    ZERO,
    DeviceFunction,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    specialised,
    thread_index,
)
from cuda_kernels.ops.activations import sigmoid, silu, softplus
from cuda_kernels.reductions import quad_sum, warp_sum
from cuda_kernels.runtime import ceil_div, element, empty, launch, launch_per_element
from refimpl.ops.types import Array

QUAD = 4
COLUMNS = WARP // QUAD  # of a head's memory, for each warp


@device_function
def _input(history: Array, x: Array, time: int, channel: int) -> float:
    """Row `time` of the history followed by x."""
    return history[time, channel] if time < len(history) else x[time - len(history), channel]


@cuda.jit
def causal_conv_kernel(x: Array, weight: Array, history: Array, new_history: Array, out: Array) -> None:
    """The first T rows of threads make the output, and the rest the new history."""
    time, channel = element()
    if channel >= x.shape[1]:
        return
    if time >= len(x):
        new_history[time - len(x), channel] = _input(history, x, time, channel)
        return
    total = ZERO
    for tap in range(weight.shape[1]):
        total += _input(history, x, time + tap, channel) * weight[channel, tap]
    out[time, channel] = silu(total)


def causal_conv(x: Array, weight: Array, history: Array, new_history: Array) -> Array:
    """x [T, F], float32 weight [F, taps], history and new_history [taps - 1, F] -> [T, F]."""
    tokens, channels = expect("x", x, (None, None))
    _, taps = expect("weight", weight, (channels, None))
    expect("history", history, (taps - 1, channels))
    expect("new_history", new_history, history.shape)
    require(new_history is not history, "new_history must not be history, which other threads are still reading")
    out = empty(tokens, channels)
    launch_per_element(causal_conv_kernel, tokens + taps - 1, channels, x, weight, history, new_history, out)
    return out


class Steps(NamedTuple):
    """What each token does to each head's memory. None of it depends on the memory, so it is all worked out at once."""

    q: Array  # [T, H, Dk], normalised
    k: Array
    decay: Array  # [T, H]
    strength: Array


@device_function
def _normalise(x: Array, gain: float, out: Array) -> None:
    squares = ZERO
    for dim in range(thread_index(), len(x), WARP):
        squares += x[dim] * x[dim]
    gain /= math.sqrt(warp_sum(squares) + float32(1e-6))
    for dim in range(thread_index(), len(x), WARP):
        out[dim] = x[dim] * gain


@cuda.jit
def delta_steps_kernel(q: Array, k: Array, a: Array, b: Array, a_log: Array, dt_bias: Array, steps: Steps) -> None:
    """A warp for each token and head."""
    token, head, _ = block_index()
    _, key_heads, key_size = k.shape
    key_head = head // (len(a_log) // key_heads)
    decay = math.exp(-math.exp(a_log[head]) * softplus(a[token, head] + dt_bias[head]))
    strength = sigmoid(b[token, head])
    _normalise(q[token, key_head], ONE / math.sqrt(float32(key_size)), steps.q[token, head])
    _normalise(k[token, key_head], ONE, steps.k[token, head])
    if thread_index() == 0:
        steps.decay[token, head], steps.strength[token, head] = decay, strength


@device_function
def my_column(value_size: int) -> tuple[int, bool]:
    """The column that this lane works on, and whether it is real. Spare lanes must stay: the shuffles need all 32."""
    column = block_index()[0] * COLUMNS + thread_index() // QUAD
    return (column, True) if column < value_size else (0, False)


@cache
def make_column_functions(key_size: int) -> tuple[int, DeviceFunction, DeviceFunction]:
    """A column of a head's memory [Dk, Dv] never meets the other columns. So four lanes take one, every fourth row
    each, and hold it in registers from the first token to the last. Returns a lane's share, `load_share` and `advance`.
    """
    share = ceil_div(key_size, QUAD)

    @device_function
    def load_share(vector: Array, mine: Array) -> None:
        for index in range(share):
            row = index * QUAD + thread_index() % QUAD
            mine[index] = vector[row] if row < key_size else ZERO

    @device_function
    def dot(left: Array, right: Array) -> float:
        total = ZERO
        for index in range(share):
            total += left[index] * right[index]
        return quad_sum(total)

    @device_function
    def advance(memory: Array, steps: Steps, token: int, head: int, value: float) -> float:
        """Take the column through one token, and return what that token's query reads from it."""
        key, query = cuda.local.array(share, float32), cuda.local.array(share, float32)
        load_share(steps.k[token, head], key)
        load_share(steps.q[token, head], query)
        decay, strength = steps.decay[token, head], steps.strength[token, head]
        correction = strength * (value - decay * dot(key, memory))
        for index in range(share):
            memory[index] = decay * memory[index] + key[index] * correction
        return dot(query, memory)

    return share, load_share, advance


@specialised
def make_delta_rule_kernel(key_size: int) -> Kernel:
    share, load_share, advance = make_column_functions(key_size)

    @cuda.jit
    def delta_rule_kernel(steps: Steps, v: Array, state: Array, new_state: Array, out: Array) -> None:
        head, member = block_index()[1], thread_index() % QUAD
        column, is_real = my_column(v.shape[2])
        memory = cuda.local.array(share, float32)
        load_share(state[head, :, column], memory)
        for token in range(len(v)):
            recalled = advance(memory, steps, token, head, v[token, head, column])
            if is_real and member == 0:
                out[token, head, column] = recalled

        for index in range(share):
            if is_real and index * QUAD + member < key_size:
                new_state[head, index * QUAD + member, column] = memory[index]

    return delta_rule_kernel


def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    a_log: Array,
    dt_bias: Array,
    state: Array,
    new_state: Array,
) -> Array:
    """q and k [T, G, Dk], v [T, H, Dv], a and b [T, H], a_log and dt_bias [H], states [H, Dk, Dv] -> [T, H, Dv]."""
    steps = prepare_steps(q, k, v, a, b, a_log, dt_bias, state)
    heads, key_size, value_size = expect("new_state", new_state, state.shape)
    out, grid = empty(*v.shape), (ceil_div(value_size, COLUMNS), heads)
    launch(make_delta_rule_kernel(key_size), grid, WARP, steps, v, state, new_state, out)
    return out


def prepare_steps(
    q: Array, k: Array, v: Array, a: Array, b: Array, a_log: Array, dt_bias: Array, state: Array
) -> Steps:
    """Check the delta rule's arguments, and do the part of it that needs no memory."""
    tokens, key_heads, key_size = expect("q", q, (None, None, None))
    expect("k", k, q.shape)
    _, heads, value_size = expect("v", v, (tokens, None, None))
    expect_groups(heads, key_heads)
    expect_head_size(key_size)
    expect("a", a, (tokens, heads))
    expect("b", b, (tokens, heads))
    expect("a_log", a_log, (heads,))
    expect("dt_bias", dt_bias, (heads,))
    expect("state", state, (heads, key_size, value_size))

    steps = Steps(*empty(2, tokens, heads, key_size), *empty(2, tokens, heads))
    launch(delta_steps_kernel, (tokens, heads), WARP, q, k, a, b, a_log, dt_bias, steps)
    return steps
