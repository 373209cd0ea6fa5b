"""Llama, and SmolLM2 with it. Every layer is full attention, so every layer is paged."""

from refimpl.layout import Cache, Paged
from refimpl.models.config import FULL, Config
from refimpl.models.layers import GatedMLP, Linear, RMSNorm, Rope, project, read_heads
from refimpl.models.model import Model
from refimpl.models.rotary import read_rope
from refimpl.models.weights import Weights
from refimpl.ops.types import Array


class Attention:
    def __init__(self, config: Config, weights: Weights, layer: int) -> None:
        width, bias = config.width, config.flag("attention_bias")
        self.heads = heads = read_heads(config, self.default_head_size(config))
        rope = read_rope(config, heads.size)
        self.layer, self.memory = layer, Paged(heads, rope.frequencies)

        self.q_proj = Linear(weights.under("q_proj"), width, heads.query_heads * heads.size, bias)
        self.k_proj = Linear(weights.under("k_proj"), width, heads.kv_heads * heads.size, bias)
        self.v_proj = Linear(weights.under("v_proj"), width, heads.kv_heads * heads.size, bias)
        self.o_proj = Linear(weights.under("o_proj"), heads.query_heads * heads.size, width, bias)
        self.rope = Rope(weights, rope)

    def default_head_size(self, config: Config) -> int:
        return config.width // config.count("num_attention_heads")

    def project(self, x: Array) -> tuple[Array, Array, Array]:
        """[T, E] -> q [T, H, D], k and v [T, G, D]."""
        q, k, v = (y.reshape(len(x), -1, self.heads.size) for y in project(x, self.q_proj, self.k_proj, self.v_proj))
        return q, k, v

    def __call__(self, x: Array, cache: Cache) -> Array:
        """[T, E] -> [T, E]."""
        q, k, v = self.project(x)
        cache.store(self.layer, self.rope(k, cache.positions), v)  # turned first, so the row fits any slot
        mixed = cache.attend(self.layer, self.rope(q, cache.positions))
        return self.o_proj(mixed.reshape(len(x), -1))


class Layer:
    def __init__(self, config: Config, weights: Weights, attention: Attention) -> None:
        width, eps = config.width, config.eps
        inner = config.count("intermediate_size")
        self.attention_norm = RMSNorm(weights.under("input_layernorm"), width, eps)
        self.attention = attention
        self.mlp_norm = RMSNorm(weights.under("post_attention_layernorm"), width, eps)
        self.mlp = GatedMLP(weights.under("mlp"), width, inner, bias=config.flag("mlp_bias"))

    def __call__(self, h: Array, cache: Cache) -> Array:
        """[T, E] -> [T, E]."""
        h = h + self.attention(self.attention_norm(h), cache)
        return h + self.mlp(self.mlp_norm(h))


class Llama(Model):
    attention = Attention

    def __init__(self, config: Config, weights: Weights) -> None:
        config.only("hidden_act", "silu")
        config.only("rope_interleaved", False)
        config.per_layer("layer_types", [FULL] * config.layers, FULL)
        self.refuse_windows(config)
        super().__init__(config, weights)
        self.layers = []
        for index in range(config.layers):
            own = weights.under(f"model.layers.{index}")
            self.layers.append(Layer(config, own, self.attention(config, own.under("self_attn"), index)))
        self.norm = RMSNorm(weights.under("model.norm"), self.width, config.eps)
        self.layout = [layer.attention.memory for layer in self.layers]

    def refuse_windows(self, config: Config) -> None:
        config.only("sliding_window", None)

    def forward(self, ids: Array, cache: Cache) -> Array:
        h = self.embed(ids)
        for index, layer in enumerate(self.layers):
            h = layer(h, cache)
            cache.leave_layer(index, h)
        return self.norm(h)
