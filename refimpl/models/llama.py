"""Llama, and SmolLM2 and Mistral with it. Every layer is full attention, so every layer is paged."""

from collections.abc import Callable

from refimpl.cache_spec import Cache, Paged
from refimpl.checkpoints.config import FULL, Config
from refimpl.checkpoints.weights import Weights
from refimpl.models.layers import MLP, GatedMLP, Layer, Linear, RMSNorm, Rope, project, read_heads
from refimpl.models.model import Model
from refimpl.models.rotary import read_rope
from refimpl.ops.types import Array


class Attention:
    def __init__(self, config: Config, weights: Weights, layer: int) -> None:
        width, (bias, output_bias) = config.width, self.biases(config)
        self.heads = heads = read_heads(config, self.default_head_size(config))
        rope = read_rope(config, heads.size)
        self.layer, self.memory = layer, Paged(heads, rope.frequencies)

        self.q_proj = Linear(weights.under("q_proj"), width, heads.query_heads * heads.size, bias)
        self.k_proj = Linear(weights.under("k_proj"), width, heads.kv_heads * heads.size, bias)
        self.v_proj = Linear(weights.under("v_proj"), width, heads.kv_heads * heads.size, bias)
        self.o_proj = Linear(weights.under("o_proj"), heads.query_heads * heads.size, width, output_bias)
        self.rope: Callable[[Array, Array], Array] = Rope(weights, rope)

    def biases(self, config: Config) -> tuple[bool, bool]:
        """Whether the q, k and v projections have a bias, and whether the output projection has one."""
        return config.flag("attention_bias"), config.flag("attention_bias")

    def default_head_size(self, config: Config) -> int:
        return config.width // config.count("num_attention_heads")

    def project(self, x: Array) -> tuple[Array, Array, Array]:
        """[T, E] -> q [T, H, D], k and v [T, G, D]."""
        q, k, v = (y.reshape(len(x), -1, self.heads.size) for y in project(x, self.q_proj, self.k_proj, self.v_proj))
        return q, k, v

    def __call__(self, x: Array, cache: Cache) -> Array:
        """Grouped-query attention (GQA) with RoPE. [T, E] -> [T, E]."""
        q, k, v = self.project(x)
        cache.store(self.layer, self.rope(k, cache.positions), v)  # RoPE first, so the row is valid in any slot
        mixed = cache.attend(self.layer, self.rope(q, cache.positions))
        return self.o_proj(mixed.reshape(len(x), -1))


class Llama(Model):
    attention = Attention
    no_window: tuple[str, bool | None] = "sliding_window", None  # the setting and value that mean full attention

    def __init__(self, config: Config, weights: Weights) -> None:
        config.only("hidden_act", "silu")
        config.only("rope_interleaved", False)
        config.per_layer("layer_types", [FULL] * config.layers, FULL)
        config.only(*self.no_window)
        super().__init__(config, weights)
        self.layers = []
        for index in range(config.layers):
            own = weights.under(f"model.layers.{index}")
            attention = self.attention(config, own.under("self_attn"), index)
            self.layers.append(Layer(config, own, attention, self.build_mlp(config, own.under("mlp"))))
        self.norm = RMSNorm(weights.under("model.norm"), self.width, config.eps)

    def build_mlp(self, config: Config, weights: Weights) -> MLP:
        return GatedMLP(weights, config.width, config.count("intermediate_size"), bias=config.flag("mlp_bias"))
