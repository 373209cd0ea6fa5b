"""The checks of the exercises in which the learner builds a part of Qwen, Gemma or Laguna from a checkpoint's tensors.

Each tries one call, where it can name the mistake, and then puts the part into every layer that has one.
"""

from functools import partial
from typing import Any

import numpy as np

from refimpl import ops
from refimpl.cache_spec import Cache, Paged
from refimpl.course.fixtures import load_fixture
from refimpl.course.grading.diagnosis import Slips, diagnose, matches_transformers, shaped
from refimpl.course.grading.verdicts import exercise
from refimpl.course.model_exercises import ROUTE_SLIPS, share_of_each_expert
from refimpl.course.plain_cache import attention
from refimpl.course.swapping import Op
from refimpl.ops.activations import gelu, sigmoid, silu

Tensors = dict[str, np.ndarray]
EPS, WIDTH = 1e-3, 40  # of every fixture
SWAPPED = "the activation is on `up_proj`'s output. It belongs on `gate_proj`'s."


def _tokens(count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((count, WIDTH), np.float32)


def _as_batch(row: Any) -> np.ndarray:
    return np.asarray(row, np.float32)[None]


def _mlp(x: np.ndarray, w: Tensors, under: str, activation: Op, slips: Slips) -> np.ndarray:
    gates, up = (x @ w[f"{under}.{name}_proj.weight"].T for name in ("gate", "up"))
    return (gates * activation(up) if "swapped" in slips else activation(gates) * up) @ w[f"{under}.down_proj.weight"].T


QWEN_SLIPS = {
    "halves": "`q_proj` gives a query and a gate for each head in turn, not all the queries and then all the gates.",
    "pairs": "a head's query and gate are not interleaved. Its first 32 numbers are the query, and the next the gate.",
    "whole": "the norms are taken over all the heads at once. Each head has its own mean square: use axis=-1.",
    "no plus 1": "Qwen stores its norms' weights less 1, so multiply by 1 + weight.",
    "no norms": "q and k should each go through their norm, head by head.",
    "turned first": "RoPE comes after the norms. The norms' weights differ by dimension, so the order matters.",
    "q not turned": "the queries should go through `turn`.",
    "k not turned": "the keys should go through `turn`.",
    "v turned": "values get no RoPE.",
    "no gate": "the result of attention should be multiplied by sigmoid(gates), before `o_proj`.",
    "silu": "this gate's activation is a sigmoid, not SiLU.",
    "raw gate": "the gates should go through a sigmoid.",
}


def _gated_attention(x: np.ndarray, w: Tensors, turn: Op, attend: Op, slips: Slips) -> np.ndarray:
    both, k, v = ((w[f"{name}_proj.weight"] @ x).reshape(-1, 32) for name in "qkv")
    q, gates = np.split(both, 2) if "halves" in slips else (both[0::2], both[1::2])
    if "pairs" in slips:
        q, gates = both.reshape(6, 32, 2).transpose(2, 0, 1)

    def prepared(y: np.ndarray, name: str) -> np.ndarray:
        def norm(y: np.ndarray) -> np.ndarray:
            mean_square = np.mean(y**2, axis=None if "whole" in slips else -1, keepdims=True)
            return y / np.sqrt(mean_square + EPS) * (w[f"{name}_norm.weight"] + ("no plus 1" not in slips))

        steps: list[Op] = [norm] * ("no norms" not in slips) + [turn] * (f"{name} not turned" not in slips)
        for step in reversed(steps) if "turned first" in slips else steps:
            y = step(y)
        return y

    mixed = attend(prepared(q, "q"), prepared(k, "k"), turn(v) if "v turned" in slips else v)
    gates = silu(gates) if "silu" in slips else gates if "raw gate" in slips else sigmoid(gates)
    return w["o_proj.weight"] @ (mixed if "no gate" in slips else mixed * gates).ravel()


@exercise
def check_gated_attention(gated_attention: Op) -> None:
    qwen, earlier = load_fixture("qwen3_5"), np.random.default_rng(0).standard_normal((2, 5, 2, 32), np.float32)

    def turn(y: np.ndarray) -> np.ndarray:
        shaped(y, (np.size(y) // 32, 32), "what you give to `turn`")
        return qwen.model.layers[1].mixer.rope(_as_batch(y), np.array([5]))[0]

    def attend(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        keys, values = np.concatenate([earlier, [[shaped(k, (2, 32), "k")], [shaped(v, (2, 32), "v")]]], axis=1)
        return attention(shaped(q, (6, 32), "q"), keys, values, 32**-0.5)

    arguments = _tokens(1)[0], qwen.weights("layers.1.self_attn."), turn, attend
    otherwise = "In this order: project, split off the gates, norm q and k, turn them, attend, gate, and `o_proj`."
    given = shaped(gated_attention(_tokens(1)[0], qwen.weights("layers.1.self_attn."), turn, attend), (WIDTH,))
    diagnose(given, partial(_gated_attention, *arguments), QWEN_SLIPS, otherwise)

    def mixer(ours: Any, w: Tensors, x: np.ndarray, cache: Cache) -> np.ndarray:
        def attend(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
            cache.store(ours.layer, _as_batch(k), _as_batch(v))
            return cache.attend(ours.layer, _as_batch(q))[0]

        return _as_batch(gated_attention(x[0], w, lambda y: ours.rope(_as_batch(y), cache.positions)[0], attend))

    for index, memory in enumerate(qwen.model.layout):
        if isinstance(memory, Paged):
            layer = qwen.model.layers[index]
            layer.mixer = partial(mixer, layer.mixer, qwen.weights(f"layers.{index}.self_attn."))
    matches_transformers(qwen)


GEMMA_SLIPS = {
    "plus 1": "Gemma 4's norms multiply by the weight itself, not by 1 + weight.",
    "silu": "Gemma's MLP uses GELU, not SiLU.",
    "swapped": SWAPPED,
    "as in Llama": "here `post_attention_layernorm` is for attention's output. The MLP's input has a norm of its own.",
    "norms the sum": "the second norm of each pair is for the update alone, before it is added to h.",
    "no last norm": "the MLP's output should go through `post_feedforward_layernorm`.",
    "no scalar": "at the end, h should be multiplied by `layer_scalar`.",
    "scales the update": "`layer_scalar` multiplies the whole of h, not only the last update.",
}


def _gemma_layer(h: np.ndarray, w: Tensors, mixer: Op, slips: Slips) -> np.ndarray:
    def norm(name: str, x: np.ndarray) -> np.ndarray:
        return ops.rms_norm(x, w[f"{name}_layernorm.weight"] + ("plus 1" in slips), EPS)

    def added(name: str, h: np.ndarray, update: np.ndarray, scale: Any = 1) -> np.ndarray:
        return norm(name, h + update) if "norms the sum" in slips else h + norm(name, update) * scale

    update, llama = mixer(norm("input", h)), "as in Llama" in slips
    h = h + update if llama else added("post_attention", h, update)
    x = norm("post_attention" if llama else "pre_feedforward", h)
    update = _mlp(x, w, "mlp", silu if "silu" in slips else gelu, slips)
    if "scales the update" in slips:
        return added("post_feedforward", h, update, w["layer_scalar"])
    h = h + update if "no last norm" in slips else added("post_feedforward", h, update)
    return h if "no scalar" in slips else h * w["layer_scalar"]


@exercise
def check_gemma_layer(gemma_layer: Op) -> None:
    gemma = load_fixture("gemma4")

    def mixer(x: np.ndarray) -> np.ndarray:
        return np.roll(shaped(x, (WIDTH,), "what you give to `attention`"), 1) ** 2  # anything that is not linear

    given = shaped(gemma_layer(_tokens(1)[0], gemma.weights("layers.0."), mixer), (WIDTH,))
    otherwise = "Twice over, h = h + norm(part(norm(h))): first with attention, then with the MLP. Then the scalar."
    diagnose(given, partial(_gemma_layer, _tokens(1)[0], gemma.weights("layers.0."), mixer), GEMMA_SLIPS, otherwise)

    def layer(ours: Any, w: Tensors, h: np.ndarray, _: None, cache: Cache) -> np.ndarray:
        return _as_batch(gemma_layer(h[0].copy(), w, lambda x: ours.mixer(_as_batch(x), cache)[0]))

    for index in range(len(gemma.model.layout)):
        gemma.model.layers[index] = partial(layer, gemma.model.layers[index], gemma.weights(f"layers.{index}."))
    matches_transformers(gemma)


LAGUNA_SLIPS = {slip: hint for slip, hint in ROUTE_SLIPS.items() if slip != "sigmoid"} | {
    "softmax": "Laguna's router scores with a sigmoid, not a softmax.",
    "swapped": SWAPPED,
    "no scale": "the routed experts' sum should be multiplied by `routed_scale`.",
    "scales both": "`routed_scale` is for the routed experts alone, not for the shared one.",
    "no shared": "the shared expert's output is missing.",
}


def _mixture(x: np.ndarray, w: Tensors, top_k: int, scale: float, slips: Slips) -> np.ndarray:
    bias = w["experts.e_score_correction_bias"]
    shares = share_of_each_expert(x @ w["gate.weight"].T, top_k, "sigmoid", bias, slips)
    routed = sum(share[:, None] * _mlp(x, w, f"experts.{n}", silu, slips) for n, share in enumerate(shares.T))
    shared = _mlp(x, w, "shared_expert", silu, slips) * ("no shared" not in slips)
    return routed * (1 if "no scale" in slips else scale) + shared * (scale if "scales both" in slips else 1)


@exercise
def check_mixture(mixture: Op) -> None:
    laguna = load_fixture("laguna")
    w = laguna.weights("layers.1.mlp.")
    otherwise = "Add up share * expert(x) over the chosen experts, scale that sum, and then add the shared expert."
    for top_k, routed_scale, tokens in [(3, 2.5, _tokens(24)), (2, 1.5, _tokens(4))]:
        given = np.array([shaped(mixture(x, w, top_k, routed_scale), (WIDTH,)) for x in tokens.copy()])
        reference = partial(_mixture, tokens, w, top_k, routed_scale)
        diagnose(given, reference, LAGUNA_SLIPS, f"With {top_k=} and {routed_scale=}. {otherwise}")

    def mlp(w: Tensors, x: np.ndarray) -> np.ndarray:
        return _as_batch(mixture(x[0], w, 3, 2.5))

    for index in (1, 2):
        laguna.model.layers[index].mlp = partial(mlp, laguna.weights(f"layers.{index}.mlp."))
    matches_transformers(laguna)
