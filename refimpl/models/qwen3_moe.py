"""Qwen3 with a mixture of experts for every MLP. Every layer is paged."""

from refimpl.checkpoints.config import Config
from refimpl.checkpoints.weights import Weights
from refimpl.models import qwen3
from refimpl.models.layers import Experts, Linear
from refimpl.ops.types import Array


class MixtureOfExperts:
    def __init__(self, config: Config, weights: Weights) -> None:
        (config | {"norm_topk_prob": config.flag("norm_topk_prob")}).only("norm_topk_prob", True)  # absent, it is off
        config.only("decoder_sparse_step", 1)
        config.only("mlp_only_layers", [])
        config |= {"num_experts": config.get("num_local_experts")}  # as transformers saves it
        self.ops = weights.ops
        self.experts = Experts(config, weights.under("experts"), "num_experts_per_tok")
        self.router = Linear(weights.under("gate"), config.width, self.experts.number)

    def __call__(self, x: Array) -> Array:
        """A softmax router picks each token's top-k experts. [T, E] -> [T, E]."""
        return self.experts(x, *self.ops.route(self.router(x), self.experts.top_k, "softmax"))


class Attention(qwen3.Attention):
    def default_head_size(self, config: Config) -> int:
        return config.width // config.count("num_attention_heads")


class Qwen3Moe(qwen3.Qwen3):
    attention = Attention

    def build_mlp(self, config: Config, weights: Weights) -> MixtureOfExperts:
        return MixtureOfExperts(config, weights)
