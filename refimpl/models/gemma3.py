"""Gemma 3: five sliding-window layers to each full one, with a norm before and after attention and the MLP.

sliding_attention   plain RoPE                                               Sliding
full_attention      RoPE with a larger base, scaled linearly from 4B up      Paged
"""

from dataclasses import replace

from refimpl.cache_spec import Cache, Paged, Sliding
from refimpl.checkpoints.config import FULL, SLIDING, Config
from refimpl.checkpoints.weights import Weights
from refimpl.models.layers import GatedMLP, Linear, RMSNorm, Rope, project, read_heads
from refimpl.models.model import Model
from refimpl.models.rotary import read_rope
from refimpl.ops.types import Array

DEFAULTS = {  # the multimodal checkpoints leave out whatever equals transformers' default
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "query_pre_attn_scalar": 256,
    "rope_theta": 1e6,
}


class Attention:
    def __init__(self, config: Config, weights: Weights, layer: int, layer_type: str) -> None:
        width, bias = config.width, config.flag("attention_bias")
        heads = replace(read_heads(config, default_size=256), scale=config.number("query_pre_attn_scalar") ** -0.5)
        rope = read_rope(_with_rope_of(config, layer_type), heads.size)
        self.layer, self.size = layer, heads.size
        full = layer_type == FULL
        self.memory = Paged(heads, rope.frequencies) if full else Sliding(heads, config.count("sliding_window"))

        self.q_proj = Linear(weights.under("q_proj"), width, heads.query_heads * heads.size, bias)
        self.k_proj = Linear(weights.under("k_proj"), width, heads.kv_heads * heads.size, bias)
        self.v_proj = Linear(weights.under("v_proj"), width, heads.kv_heads * heads.size, bias)
        self.o_proj = Linear(weights.under("o_proj"), heads.query_heads * heads.size, width, bias)
        self.q_norm = RMSNorm(weights.under("q_norm"), heads.size, config.eps, plus=1)
        self.k_norm = RMSNorm(weights.under("k_norm"), heads.size, config.eps, plus=1)
        self.rope = Rope(weights, rope)

    def __call__(self, x: Array, cache: Cache) -> Array:
        """[T, E] -> [T, E]."""
        q, k, v = (y.reshape(len(x), -1, self.size) for y in project(x, self.q_proj, self.k_proj, self.v_proj))
        cache.store(self.layer, self.rope(self.k_norm(k), cache.positions), v)
        mixed = cache.attend(self.layer, self.rope(self.q_norm(q), cache.positions))
        return self.o_proj(mixed.reshape(len(x), -1))


class Layer:
    def __init__(self, config: Config, weights: Weights, layer: int, layer_type: str) -> None:
        width, eps = config.width, config.eps
        self.before_attention = RMSNorm(weights.under("input_layernorm"), width, eps, plus=1)
        self.mixer = Attention(config, weights.under("self_attn"), layer, layer_type)
        self.after_attention = RMSNorm(weights.under("post_attention_layernorm"), width, eps, plus=1)
        self.before_mlp = RMSNorm(weights.under("pre_feedforward_layernorm"), width, eps, plus=1)
        self.mlp = GatedMLP(weights.under("mlp"), width, config.count("intermediate_size"), "gelu")
        self.after_mlp = RMSNorm(weights.under("post_feedforward_layernorm"), width, eps, plus=1)

    def __call__(self, h: Array, cache: Cache) -> Array:
        """[T, E] -> [T, E]."""
        h = h + self.after_attention(self.mixer(self.before_attention(h), cache))
        return h + self.after_mlp(self.mlp(self.before_mlp(h)))


class Gemma3(Model):
    needs_bos = True
    tied_by_default = True

    def __init__(self, config: Config, weights: Weights) -> None:
        config = Config(DEFAULTS, config.origin) | config.values
        config.only("hidden_activation", "gelu_pytorch_tanh")
        config.only("use_bidirectional_attention", False)
        super().__init__(config, weights)
        period = config.count("sliding_window_pattern", 6)
        pattern = [SLIDING if (index + 1) % period else FULL for index in range(config.layers)]
        self.layers = [
            Layer(config, weights.under(f"model.layers.{index}"), index, layer_type)
            for index, layer_type in enumerate(config.per_layer("layer_types", pattern, FULL, SLIDING))
        ]
        self.norm = RMSNorm(weights.under("model.norm"), self.width, config.eps, plus=1)
        self.logit_cap = config.cap("final_logit_softcapping")

    def embed(self, ids: Array) -> Array:
        return super().embed(ids) * self.width**0.5

    def logits(self, hidden: Array) -> Array:
        logits = super().logits(hidden)
        return self.ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits


def _with_rope_of(config: Config, layer_type: str) -> Config:
    """The config with this layer type's RoPE. Published files give the full layers' at the top; newer ones, by type."""
    keyed = config.section("rope_parameters").section(layer_type).values
    if layer_type == FULL:
        return config | {"rope_scaling": keyed | config.section("rope_scaling").values, "rope_parameters": {}}
    theta = config.number("rope_local_base_freq", 10_000.0)
    return config | {"rope_scaling": keyed, "rope_parameters": {}, "rope_theta": theta}
