"""Qwen3: Llama, with each head's query and key normalised before RoPE (QK-norm). Every layer is paged."""

from refimpl.checkpoints.config import Config
from refimpl.checkpoints.weights import Weights
from refimpl.models import llama
from refimpl.models.layers import RMSNorm
from refimpl.ops.types import Array


class Attention(llama.Attention):
    def __init__(self, config: Config, weights: Weights, layer: int) -> None:
        super().__init__(config, weights, layer)
        self.q_norm = RMSNorm(weights.under("q_norm"), self.heads.size, config.eps)
        self.k_norm = RMSNorm(weights.under("k_norm"), self.heads.size, config.eps)

    def default_head_size(self, config: Config) -> int:
        return 128

    def project(self, x: Array) -> tuple[Array, Array, Array]:
        q, k, v = super().project(x)
        return self.q_norm(q), self.k_norm(k), v


class Qwen3(llama.Llama):
    attention = Attention
    no_window = "use_sliding_window", False  # Qwen ignores `sliding_window` unless this is set
