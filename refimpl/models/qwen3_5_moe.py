"""Qwen3.5 and Qwen3.6 with a mixture of experts for every MLP. The same layers are paged as in `qwen3_5.py`."""

from refimpl.checkpoints.config import Config
from refimpl.checkpoints.weights import Weights
from refimpl.models.layers import Experts, GatedMLP, Linear, project
from refimpl.models.qwen3_5 import Qwen35
from refimpl.ops.types import Array


class MixtureOfExperts:
    def __init__(self, config: Config, weights: Weights) -> None:
        config.only("norm_topk_prob", True)
        config.only("decoder_sparse_step", 1)
        self.ops, width = weights.ops, config.width
        self.experts = Experts(config, weights.under("experts"), "num_experts_per_tok")
        self.router = Linear(weights.under("gate"), width, self.experts.number)
        self.shared = GatedMLP(weights.under("shared_expert"), width, config.count("shared_expert_intermediate_size"))
        self.shared_gate = Linear(weights.under("shared_expert_gate"), width, 1)

    def __call__(self, x: Array) -> Array:
        """The top-k routed experts, plus a gated shared expert that every token uses. [T, E] -> [T, E]."""
        logits, shared_gate = project(x, self.router, self.shared_gate)
        chosen, shares = self.ops.route(logits, self.experts.top_k, "softmax")
        return self.experts(x, chosen, shares) + self.ops.gate(self.shared(x), shared_gate, "sigmoid")


class Qwen35Moe(Qwen35):
    def build_mlp(self, config: Config, weights: Weights) -> MixtureOfExperts:
        return MixtureOfExperts(config, weights)
