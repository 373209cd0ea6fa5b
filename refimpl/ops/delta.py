"""Gated DeltaNet, a linear attention: a short convolution and a recurrent state, in place of a growing KV cache.

Both ops read one state and write another. The caller decides whether to keep the new one,
so a batch can be rolled back.
"""

import numpy as np

from refimpl.ops.activations import sigmoid, silu, softplus


def causal_conv(x: np.ndarray, weight: np.ndarray, history: np.ndarray, new_history: np.ndarray) -> np.ndarray:
    """A causal depthwise convolution over time, and then SiLU. The last weight multiplies the current token.

    x [T, F], float32 weight [F, conv_size], history [conv_size - 1, F] -> [T, F]. The last inputs go to `new_history`.
    """
    inputs = np.concatenate([history, x])
    new_history[:] = inputs[len(x) :]
    out = np.zeros_like(x)
    for offset in range(weight.shape[1]):
        out += inputs[offset : offset + len(x)] * weight[:, offset]
    return silu(out)


def delta_rule(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    a_log: np.ndarray,
    dt_bias: np.ndarray,
    state: np.ndarray,
    new_state: np.ndarray,
) -> np.ndarray:
    """The gated delta rule: each head's memory decays, is corrected to map k nearer to v, and is then read with q.

    q and k [T, G, Dk], v [T, H, Dv], a and b [T, H], a_log and dt_bias [H], state [H, Dk, Dv] -> [T, H, Dv].
    `a` sets the decay and `b` the correction's strength (beta). The final memory goes to `new_state`.
    """
    group = v.shape[1] // k.shape[1]
    q = np.repeat(_unit(q) * np.float32(q.shape[-1] ** -0.5), group, axis=1)
    k = np.repeat(_unit(k), group, axis=1)
    decay = np.exp(-np.exp(a_log) * softplus(a + dt_bias))
    strength = sigmoid(b)

    memory = new_state
    memory[:] = state
    out = np.empty(v.shape, np.float32)
    for t in range(len(v)):
        memory *= decay[t, :, None, None]
        error = v[t, :, None] - k[t, :, None] @ memory  # [H, 1, Dv]
        memory += k[t, :, :, None] * (strength[t, :, None, None] * error)
        out[t] = (q[t, :, None] @ memory)[:, 0]
    return out


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + np.float32(1e-6))
