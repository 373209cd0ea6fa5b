"""Mixture of experts (MoE): choosing a few MLPs for each token, and running them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from refimpl.ops.activations import gate, sigmoid
from refimpl.ops.formats.weights import Matrix
from refimpl.ops.linear import token_by_token
from refimpl.ops.types import Activation, Array

Stack: TypeAlias = Sequence[Matrix] | Matrix  # a matrix for each expert


def route(
    logits: np.ndarray,
    top_k: int,
    scoring: Literal["softmax", "sigmoid"],
    bias: np.ndarray | None = None,
    expert_scales: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The MoE router's top-k: logits [T, X] -> the chosen experts, int32 [T, K], and their weights ("shares") [T, K].

    The best come first, the lower number on a tie. The load-balancing `bias` [X] affects the choice, not the shares.
    Shares add up to 1 before `expert_scales` [X] multiplies them.
    """
    if scoring == "softmax":
        scores = np.exp(logits - logits.max(axis=-1, keepdims=True))
        scores /= scores.sum(axis=-1, keepdims=True)
    else:
        scores = sigmoid(logits)
    merit = scores if bias is None else scores + bias
    chosen = np.argsort(-merit, axis=-1, kind="stable")[:, :top_k].astype(np.int32)
    shares = np.take_along_axis(scores, chosen, axis=-1)
    shares /= shares.sum(axis=-1, keepdims=True)
    return chosen, shares if expert_scales is None else shares * expert_scales[chosen]


def mix_experts(
    x: np.ndarray,
    chosen: np.ndarray,
    shares: np.ndarray,
    gate_proj: Stack,
    up_proj: Stack,
    down_proj: Stack,
    activation: Activation,
) -> np.ndarray:
    """The chosen experts' gated MLPs, weighted and added. x [T, E], chosen and shares [T, K] -> [T, E].

    gate_proj and up_proj are [X][F, E] and down_proj is [X][E, F]. Only the chosen experts' weights are read.
    No bit of a token's output depends on which experts the other tokens chose.
    """
    out = np.zeros(x.shape, np.float32)
    for expert in np.unique(chosen):
        tokens, ranks = np.nonzero(chosen == expert)
        up, gates = (token_by_token(x[tokens], weights[expert]) for weights in (up_proj, gate_proj))
        out[tokens] += shares[tokens, ranks, None] * token_by_token(gate(up, gates, activation), down_proj[expert])
    return out


class Stacks(NamedTuple):
    """Experts on the device, as `mix_experts` takes them."""

    gate_proj: Array
    up_proj: Array
    down_proj: Array

    def fetch(self, chosen: Array) -> "Stacks":
        return self


class ExpertStore(Protocol):
    """Where one layer's experts are kept: in `Stacks`, unless some are offloaded (`models/host_experts.py`)."""

    def fetch(self, chosen: Array) -> Stacks:
        """Stacks that hold at least the chosen experts [T, K]. They are valid until the next layer's `fetch`."""
