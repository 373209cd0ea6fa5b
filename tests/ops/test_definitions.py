"""The ops that the dense oracle borrows, against their definitions written out as loops in float64."""

import math

import numpy as np
import pytest
from scripts import assert_close

from refimpl import ops


def normal(*shape, seed):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def test_the_delta_rule():
    """S <- decay * (I - beta k k^T) S + beta k v^T, and the output is S^T q."""
    tokens, key_heads, heads, key_size, value_size = 9, 2, 6, 4, 5
    (q, k), v = normal(2, tokens, key_heads, key_size, seed=0), normal(tokens, heads, value_size, seed=1)
    (a, b), (a_log, dt_bias) = normal(2, tokens, heads, seed=2), normal(2, heads, seed=3)
    state, new_state = normal(2, heads, key_size, value_size, seed=4)
    out = ops.delta_rule(q, k, v, a, b, a_log, dt_bias, state, new_state)
    for head in range(heads):
        memory = state[head].astype(float)
        for t in range(tokens):
            query, key = (x[t, head // 3].astype(float) for x in (q, k))
            query, key = (x / math.sqrt(x @ x + 1e-6) for x in (query, key))
            decay = math.exp(-math.exp(a_log[head]) * math.log1p(math.exp(float(a[t, head]) + float(dt_bias[head]))))
            beta = sigmoid(b[t, head])
            memory = decay * (np.eye(key_size) - beta * np.outer(key, key)) @ memory + beta * np.outer(key, v[t, head])
            assert_close(out[t, head], memory.T @ query / math.sqrt(key_size), 1e-5)
        assert_close(new_state[head], memory, 1e-5)


@pytest.mark.parametrize("tokens", [1, 7])
def test_the_convolution(tokens):
    x, weight, (history, new_history) = normal(tokens, 5, seed=0), normal(5, 4, seed=1), normal(2, 3, 5, seed=2)
    out, text = ops.causal_conv(x, weight, history, new_history), [*history.tolist(), *x.tolist()]
    for t, channel in np.ndindex(out.shape):
        total = sum(float(weight[channel, 3 - back]) * text[3 + t - back][channel] for back in range(4))
        assert_close(out[t, channel], total * sigmoid(total), 1e-5)
    assert new_history.tolist() == text[-3:]


@pytest.mark.parametrize("pairs", [5, 2])
def test_rope(pairs):
    """Dimensions i and i + pairs are one complex number, which is multiplied by gain * e^(i position frequency)."""
    x, positions = normal(4, 3, 10, seed=0), np.array([0, 1, 37, -5], np.int32)
    frequencies = np.float32(100) ** -np.linspace(0, 1, pairs, dtype=np.float32)
    expected = x.astype(float)
    for t, head, i in np.ndindex(4, 3, pairs):
        angle = int(positions[t]) * float(frequencies[i])
        turned = complex(x[t, head, i], x[t, head, i + pairs]) * 1.25 * complex(math.cos(angle), math.sin(angle))
        expected[t, head, [i, i + pairs]] = turned.real, turned.imag
    assert_close(ops.rope(x, positions, frequencies, 1.25), expected, 1e-5)


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_routing(scoring, extras):
    logits, (bias, scales) = normal(6, 8, seed=0), normal(2, 8, seed=1)
    logits[0] = 0.5  # a tie, unless the bias breaks it
    chosen, shares = ops.route(logits, 3, scoring, *([bias, scales] if extras else []))
    for t, row in enumerate(logits.tolist()):
        scores = [math.exp(x) / sum(map(math.exp, row)) if scoring == "softmax" else sigmoid(x) for x in row]
        ranked = sorted((-(score + float(bias[expert]) * extras), expert) for expert, score in enumerate(scores))
        best = [expert for _, expert in ranked[:3]]
        expected = [scores[e] / sum(scores[other] for other in best) * (scales[e] if extras else 1) for e in best]
        assert chosen[t].tolist() == best
        assert_close(shares[t], expected, 1e-6)
