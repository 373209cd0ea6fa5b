"""The checks of the ops that the lessons on models ask for.

Each tries small cases, where it can name the mistake, and then runs a real forward pass on the learner's op.
"""

from functools import partial
from typing import Any

import numpy as np

from refimpl.cache_spec import Heads, Paged, Shared, Sliding
from refimpl.course.fixtures import load_fixture
from refimpl.course.grading.diagnosis import Slips, diagnose, matches_transformers, pair, shaped
from refimpl.course.grading.verdicts import exercise, require
from refimpl.course.swapping import Op, swapped_in
from refimpl.ops.activations import sigmoid, softplus


def _random(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def _called(op: Op, *arguments: Any) -> Any:
    with np.errstate(all="ignore"):
        return op(*(x.copy() if isinstance(x, np.ndarray) else x for x in arguments))


def _runs_in(family: str, **ops: Op) -> None:
    fixture = load_fixture(family)
    with swapped_in(fixture.model, **ops):
        matches_transformers(fixture)


ATTENTION_SLIPS = {
    "interleaved": "query head h should read KV head h // (H // G), not h % G: neighbours share a KV head.",
    "one KV head": "every query head reads KV head 0. Query head h should read KV head h // (H // G).",
    "fours": "the groups had 4 query heads in the lesson, but in general they have H // G.",
    "unscaled": "the scores are not multiplied by `scale`.",
    "divided": "`scale` is 1 / sqrt(D) already, so multiply by it.",
    "own scale": "use `scale` as it is given. It is usually 1 / sqrt(D), but not in every family.",
    "not normalised": "each head's weights must add up to 1, so divide them by their sum.",
    "over heads": "the softmax runs over the heads. It should run over the S keys, for each head apart.",
    "over all": "the softmax runs over all heads at once. Each head's weights must add up to 1 by themselves.",
}


def _attention(q: np.ndarray, keys: np.ndarray, values: np.ndarray, scale: float, slips: Slips) -> np.ndarray:
    heads, kv_heads = np.arange(len(q)), keys.shape[1]
    group = 4 if "fours" in slips else len(q) if "one KV head" in slips else len(q) // kv_heads
    reads = heads % kv_heads if "interleaved" in slips else heads // group
    scale = 1 if "unscaled" in slips else q.shape[1] ** -0.5 if "own scale" in slips else scale
    scores = np.einsum("hd,shd->hs", q, keys[:, reads]).astype(float) * (1 / scale if "divided" in slips else scale)
    axis = 0 if "over heads" in slips else None if "over all" in slips else 1
    weights = np.exp(scores - scores.max(axis=axis, keepdims=True))
    weights /= 1 if "not normalised" in slips else weights.sum(axis=axis, keepdims=True)
    return np.einsum("hs,shd->hd", weights, values[:, reads])


@exercise
def check_attention(attention: Op) -> None:
    q, keys, values = _random((6, 8), (5, 2, 8), (5, 2, 8))
    given = shaped(_called(attention, q, keys, values, 0.5), (6, 8))
    otherwise = "For each head: scores = scale * keys @ q, a softmax over the S scores, and then weights @ values."
    diagnose(given, partial(_attention, q, keys, values, 0.5), ATTENTION_SLIPS, otherwise)
    require(
        np.allclose(_called(attention, q, keys, values, 500.0), _attention(q, keys, values, 500.0, ()), atol=1e-3),
        "it is right for small scores, but not for large ones. From each head's scores, subtract its own largest.",
    )
    q, keys, values = _random((6, 4), (2, 3, 4), (2, 3, 4))
    require(
        np.allclose(_called(attention, q, keys, values, 0.7), _attention(q, keys, values, 0.7, ()), atol=1e-4),
        "it is right for 2 KV heads, but not for 3. Take every size from the arguments' shapes.",
    )
    _runs_in("llama", attention=attention)


ROPE_SLIPS = {
    "neighbours": "you pair dimension 2i with 2i + 1. These checkpoints pair i with i + P.",
    "halves": "you pair i with i + D / 2. The partner is i + P, which differs when only a part of the head turns.",
    "backwards": "it turns the wrong way. (a, b) should become (a cos - b sin, b cos + a sin).",
    "overwritten": "the new b is computed from the new a. A slice is a view, so copy it before you overwrite x.",
    "no gain": "the turned dimensions should be multiplied by `gain`.",
    "gain on all": "`gain` is for the turned dimensions alone. Those from 2P on pass through unchanged.",
    "rest lost": "the dimensions from 2P on are zero. They should pass through unchanged.",
}


def _rope(x: np.ndarray, position: int, frequencies: np.ndarray, gain: float, slips: Slips) -> np.ndarray:
    pairs, out = np.arange(len(frequencies)), x * (gain if "gain on all" in slips else 1) * ("rest lost" not in slips)
    apart = x.shape[1] // 2 if "halves" in slips else len(pairs)
    first, second = (2 * pairs, 2 * pairs + 1) if "neighbours" in slips else (pairs, pairs + apart)
    angles = position * frequencies * (-1 if "backwards" in slips else 1)
    turn = np.exp(1j * angles) * (1 if "no gain" in slips else gain)
    out[:, first] = x[:, first] * turn.real - x[:, second] * turn.imag
    out[:, second] = x[:, second] * turn.real + (out if "overwritten" in slips else x)[:, first] * turn.imag
    return out


@exercise
def check_rope(rope: Op) -> None:
    for size, gain, case in [
        (8, 1.0, "the whole head turning"),
        (12, 1.0, "8 of 12 dimensions turning"),
        (12, 1.3, "a gain of 1.3"),
    ]:
        arguments: Any = (*_random((3, size)), 5, np.array([1, 0.3, 0.1, 0.03], np.float32), gain)
        given = shaped(_called(rope, *arguments), (3, size), f"with {case}, the result")
        otherwise = f"This is with {case}. Pair i is (x[:, i], x[:, i + P]), and turns by position * frequencies[i]."
        diagnose(given, partial(_rope, *arguments), ROPE_SLIPS, otherwise)
    _runs_in("laguna", rope=rope)


STEP_SLIPS = {
    "additive": "it adds v, as linear attention does. Write only the error, which is v less what k reads now.",
    "no fade": "the memory never fades. Multiply it by the decay first.",
    "inverted": "`decay` is the part that is kept, so multiply by it, and not by 1 - decay.",
    "fades last": "the memory fades after the write, and so does the new value. It should fade first.",
    "stale error": "the error is measured before the fading. Fade first, and then see what k reads.",
    "no beta": "the whole error is written. Multiply it by beta.",
    "beta on v": "beta multiplies only v. It should multiply the whole error, v - k @ memory.",
    "reads first": "q reads the memory before the write. It should read last, so that a token can see itself.",
    "reads with k": "the output is read with k. It should be read with q.",
    "old memory": "the output is right, but the memory that you return is the old one.",
}


def _step(memory: Any, q: Any, k: Any, v: Any, decay: Any, beta: Any, slips: Slips) -> tuple[Any, Any]:
    decay = 1 - decay if "inverted" in slips else decay
    faded = memory if "no fade" in slips or "fades last" in slips else memory * decay
    known = 0 if "additive" in slips else k @ (memory if "stale error" in slips else faded)
    error = v - known if "no beta" in slips else beta * v - known if "beta on v" in slips else beta * (v - known)
    written = (faded + np.outer(k, error)) * (decay if "fades last" in slips else 1)
    out = (k if "reads with k" in slips else q) @ (faded if "reads first" in slips else written)
    return out, memory if "old memory" in slips else written


def _flat(*arrays: np.ndarray) -> np.ndarray:
    return np.concatenate([x.ravel() for x in arrays])


def _flat_step(*arguments: Any) -> np.ndarray:
    return _flat(*_step(*arguments))


@exercise
def check_delta_step(delta_step: Op) -> None:
    otherwise = "In this order: fade, find the error of what k reads, add outer(k, beta * error), and read with q."
    for shape, decay, beta in [((4, 3), 0.8, 0.6), ((2, 5), 0.3, 0.9)]:
        memory, q, k, v = _random(shape, shape[:1], shape[:1], shape[1:])
        arguments, mine = (q, k / np.linalg.norm(k), v, decay, beta), memory.copy()
        out, new = pair(delta_step(mine, *arguments), "the output, and then the new memory")
        given = _flat(shaped(out, shape[1:], "the output, which comes first,"), shaped(new, shape, "the new memory"))
        diagnose(given, partial(_flat_step, memory, *arguments), STEP_SLIPS, f"With {decay=} and {beta=}. {otherwise}")
        require(np.array_equal(mine, memory), "the numbers are right, but `*=` or `+=` changed the caller's memory.")


DELTA_SLIPS = STEP_SLIPS | {
    "raw k": "k is not divided by its length.",
    "raw q": "q is not divided by its length.",
    "by the mean": "a length is the root of the sum of the squares, not of their mean as in RMSNorm.",
    "unscaled q": "once q has length 1, it should also be divided by sqrt(Dk).",
    "scaled by Dv": "q is divided by sqrt(Dv). It should be sqrt(Dk), the size of q itself.",
    "scaled k": "k is divided by sqrt(Dk) too. Only q is, as k must keep its length of 1.",
    "interleaved": "value head h should use key head h // (H // G), not h % G: np.repeat, not np.tile.",
    "gates by key head": "each value head has its own gates, so index a, b, a_log and dt_bias by h.",
    "a for b": "`a` is for the decay and `b` is for beta, not the other way round.",
    "raw a_log": "`a_log` is a logarithm, so the rate of fading is exp(a_log).",
    "no dt_bias": "`dt_bias` should be added to `a`, inside the softplus.",
    "log decay": "the decay lacks its outer exp: it is exp(-exp(a_log) * softplus(a + dt_bias)).",
    "growing": "the decay lacks its minus sign, so the memory grows.",
    "raw b": "beta is sigmoid(b), not b itself.",
    "from zeros": "the memory starts from zeros. It should start from `state`, which holds the earlier tokens.",
    "not carried": "every token starts from `state`. Each should start from the memory that the last one left.",
}


def _delta_rule(inputs: list[np.ndarray], slips: Slips) -> np.ndarray:
    q, k, v, a, b, a_log, dt_bias, state = inputs
    q = q if "raw q" in slips else q / np.linalg.norm(q, axis=-1, keepdims=True)
    k = k if "raw k" in slips else k / np.linalg.norm(k, axis=-1, keepdims=True)
    q, k = (x * x.shape[-1] ** 0.5 if "by the mean" in slips else x for x in (q, k))
    a, b = (b, a) if "a for b" in slips else (a, b)
    q = q if "unscaled q" in slips else q / (v if "scaled by Dv" in slips else q).shape[-1] ** 0.5
    k = k / k.shape[-1] ** 0.5 if "scaled k" in slips else k
    rate = (a_log if "raw a_log" in slips else np.exp(a_log)) * softplus(a + dt_bias * ("no dt_bias" not in slips))
    decay = -rate if "log decay" in slips else np.exp(rate if "growing" in slips else -rate)
    beta, out, memory = b if "raw b" in slips else sigmoid(b), np.empty(v.shape), state * ("from zeros" not in slips)
    for t, h in np.ndindex(*a.shape):
        g = h % k.shape[1] if "interleaved" in slips else h // (v.shape[1] // k.shape[1])
        start = (state if "not carried" in slips else memory)[h]
        gates = (t, g if "gates by key head" in slips else h)
        out[t, h], memory[h] = _step(start, q[t, g], k[t, g], v[t, h], decay[gates], beta[gates], slips)
    return _flat(out, memory)


@exercise
def check_delta_rule(delta_rule: Op) -> None:
    for tokens, key_heads, heads, case in [
        (1, 1, 1, "This is for one token and one head. Follow the four steps of the exercise in their order."),
        (1, 2, 6, "It is right for one head, but not for several. Is each length taken over the last axis alone?"),
        (3, 2, 6, "It is right for one token, but not for several. Is each length taken over the last axis alone?"),
        (1, 2, 4, "It is right when 3 value heads share a key head, but not when 2 do. A group has H // G."),
    ]:
        by_key, by_value, gates = (tokens, key_heads, 7), (tokens, heads, 5), (tokens, heads)
        inputs = _random(by_key, by_key, by_value, gates, gates, (heads,), (heads,), (heads, 7, 5))
        inputs[5] = inputs[5] / 4 - 1  # so that the memory fades gently, and every step shows in the result
        mine = [x.copy() for x in inputs]
        out, state = pair(delta_rule(*mine), "the output, and then the new state")
        out = shaped(out, by_value, "the output, which comes first,")
        given = _flat(out, shaped(state, (heads, 7, 5), "the state"))
        diagnose(given, partial(_delta_rule, inputs), DELTA_SLIPS, case)
        require(np.array_equal(mine[-1], inputs[-1]), "the numbers are right, but `state` was changed. Work on a copy.")
    _runs_in("qwen3_5", delta_rule=delta_rule)


ROUTE_SLIPS = {
    "worst": "it chooses the lowest scores. np.argsort puts the smallest first.",
    "softmax": 'it takes a softmax even when `scoring` is "sigmoid".',
    "sigmoid": 'it takes a sigmoid even when `scoring` is "softmax".',
    "no bias": "the bias plays no part in the choice. Choose by score + bias.",
    "bias on logits": "the bias is added to the logits. It should be added to the scores that they give.",
    "bias in shares": "the bias has got into the shares. It sways only the choice; shares come from the scores.",
    "not renormalised": "the chosen experts' shares should be divided by their sum, so that they add up to 1.",
    "softmax again": "the shares are a softmax of the chosen scores. Just divide those scores by their sum.",
}


def share_of_each_expert(logits: np.ndarray, top_k: int, scoring: str, bias: np.ndarray, slips: Slips) -> np.ndarray:
    """[T, X] -> [T, X], with 0 for those that are not chosen."""
    softmax = "softmax" in slips or (scoring == "softmax" and "sigmoid" not in slips)
    scores = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True) if softmax else sigmoid(logits)
    merit = (logits if "bias on logits" in slips else scores) + bias * ("no bias" not in slips)
    shares = scores + bias * ("bias in shares" in slips)
    shares = np.exp(shares) if "softmax again" in slips else shares
    np.put_along_axis(shares, np.argsort(merit if "worst" in slips else -merit)[:, top_k:], 0, axis=1)
    return shares if "not renormalised" in slips else shares / shares.sum(axis=1, keepdims=True)


@exercise
def check_route(route: Op) -> None:
    tokens, bias = _random((12, 7), (7,))
    for scoring, strength, top_k in [("softmax", 0, 3), ("sigmoid", 0, 2), ("sigmoid", 0.3, 3), ("softmax", 0.1, 4)]:
        given = np.zeros(tokens.shape)
        for logits, row in zip(tokens, given, strict=True):
            routed = _called(route, logits, top_k, scoring, strength * bias)
            chosen, shares = pair(routed, "the chosen experts, and then their shares")
            shaped(chosen, (top_k,), f"with {top_k=}, the list of chosen experts")
            require(np.asarray(chosen).dtype.kind in "iu", "the chosen experts come first, and are whole numbers.")
            row[np.asarray(chosen)] = shaped(shares, (top_k,), "the list of shares")
        otherwise = f"This is for {scoring} {'with' if strength else 'without'} a bias. "
        otherwise += "Do a softmax's scores add up to 1 before the bias is added? Is shares[i] for chosen[i]?"
        diagnose(given, partial(share_of_each_expert, tokens, top_k, scoring, strength * bias), ROUTE_SLIPS, otherwise)
    _runs_in("laguna", route=route)


@exercise
def check_rows_to_read(rows_to_read: Op) -> None:
    heads = Heads(4, 2, 8, 1.0)
    layout = [Sliding(heads, 4), Paged(heads, ()), Sliding(heads, 3), Shared(1), Shared(2)]
    for layer, position, owner, first, hint in [
        (1, 9, 1, 0, "Full attention sees every position, the query's own included."),
        (0, 9, 0, 6, "A window of 4 holds 4 positions, and the query's own is one of them."),
        (2, 9, 2, 7, "This layer's window is 3."),
        (0, 1, 0, 0, "Near the start of the text, a window is cut short at position 0."),
        (3, 9, 1, 0, "A Shared layer reads the rows of its `source`."),
        (4, 9, 2, 7, "A Shared layer takes its source's window too."),
    ]:
        given_owner, positions = pair(rows_to_read(layout, layer, position), "a layer, and then the positions")
        require(np.ndim(positions) == 1, "the positions come second, as a range or a list.")
        given, right = sorted(map(int, positions)), list(range(first, position + 1))
        require(
            (given_owner, given) == (owner, right),
            f"layer {layer} at position {position} should read layer {owner} at {right}, "
            f"not layer {given_owner} at {given}.\n    {hint}",
        )
    _runs_in("gemma4_shared", rows_to_read=rows_to_read)
