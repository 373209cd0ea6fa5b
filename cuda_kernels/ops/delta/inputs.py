"""What the delta rule is given, and the part of it that does not depend on the memory."""

import math
from typing import NamedTuple

from cuda_kernels.checks import expect, expect_groups, expect_head_size
from cuda_kernels.dialect import ONE, device_function, float32
from cuda_kernels.ops.activations import sigmoid, softplus
from refimpl.ops.types import Array


class Inputs(NamedTuple):
    q: Array  # [T, G, Dk]
    k: Array
    v: Array  # [T, H, Dv]
    a: Array  # [T, H]
    b: Array
    a_log: Array  # [H]
    dt_bias: Array
    state: Array  # [H, Dk, Dv]


def checked_inputs(
    q: Array, k: Array, v: Array, a: Array, b: Array, a_log: Array, dt_bias: Array, state: Array
) -> Inputs:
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
    return Inputs(q, k, v, a, b, a_log, dt_bias, state)


@device_function
def key_head_of(inputs: Inputs, head: int) -> int:
    return head * inputs.k.shape[1] // inputs.v.shape[1]


@device_function
def log_decay_and_strength(inputs: Inputs, token: int, head: int) -> tuple[float, float]:
    a, b, a_log, dt_bias = inputs.a[token, head], inputs.b[token, head], inputs.a_log[head], inputs.dt_bias[head]
    return -math.exp(a_log) * softplus(a + dt_bias), sigmoid(b)


@device_function
def decay_and_strength(inputs: Inputs, token: int, head: int) -> tuple[float, float]:
    log_decay, strength = log_decay_and_strength(inputs, token, head)
    return math.exp(log_decay), strength


@device_function
def unit_gain(squares: float) -> float:
    """What brings a vector with this sum of squares to length 1."""
    return ONE / math.sqrt(squares + float32(1e-6))
