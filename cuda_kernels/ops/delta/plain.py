"""The delta rule for any size: one kernel prepares every token's step, and another takes the steps in order."""

import math
from functools import cache
from typing import NamedTuple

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
from cuda_kernels.ops.delta.inputs import Inputs, decay_and_strength, key_head_of, unit_gain
from cuda_kernels.reductions import quad_sum, warp_sum
from cuda_kernels.runtime import ceil_div, empty, launch
from refimpl.ops.types import Array

QUAD = 4
COLUMNS = WARP // QUAD  # of a head's memory, for each warp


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
    gain *= unit_gain(warp_sum(squares))
    for dim in range(thread_index(), len(x), WARP):
        out[dim] = x[dim] * gain


@cuda.jit
def delta_steps_kernel(inputs: Inputs, steps: Steps) -> None:
    """A warp for each token and head."""
    token, head, _ = block_index()
    key_head, key_size = key_head_of(inputs, head), inputs.k.shape[2]
    _normalise(inputs.q[token, key_head], ONE / math.sqrt(float32(key_size)), steps.q[token, head])
    _normalise(inputs.k[token, key_head], ONE, steps.k[token, head])
    if thread_index() == 0:
        steps.decay[token, head], steps.strength[token, head] = decay_and_strength(inputs, token, head)


def prepare_steps(inputs: Inputs) -> Steps:
    tokens, heads = inputs.a.shape
    steps = Steps(*empty(2, tokens, heads, inputs.k.shape[2]), *empty(2, tokens, heads))
    launch(delta_steps_kernel, (tokens, heads), WARP, inputs, steps)
    return steps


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


def run(inputs: Inputs, new_state: Array, out: Array) -> None:
    heads, key_size, value_size = new_state.shape
    kernel, grid = make_delta_rule_kernel(key_size), (ceil_div(value_size, COLUMNS), heads)
    launch(kernel, grid, WARP, prepare_steps(inputs), inputs.v, inputs.state, new_state, out)
