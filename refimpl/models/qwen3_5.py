"""Qwen3.5 and Qwen3.6: a hybrid, in which only one layer in four has keys and values.

linear_attention   gated DeltaNet, a state of fixed size   Recurrent
full_attention     attention with an output gate           Paged
"""

from refimpl.cache_spec import Cache, Paged, Recurrent
from refimpl.checkpoints.config import FULL, LINEAR, Config
from refimpl.checkpoints.weights import Weights
from refimpl.models.layers import MLP, GatedMLP, Layer, Linear, RMSNorm, Rope, project, read_heads
from refimpl.models.model import Model
from refimpl.models.rotary import read_rope
from refimpl.ops.types import Array
from refimpl.support.errors import KVFlashError


class GatedAttention:
    def __init__(self, config: Config, weights: Weights, layer: int) -> None:
        config.only("attn_output_gate", True)
        config.only("output_gate_type", "sigmoid", "swish")  # Qwen3.6-27B says "swish", and still gates by a sigmoid
        width, bias = config.width, config.flag("attention_bias")
        self.heads = heads = read_heads(config, default_size=256)
        with_default = Config({"partial_rotary_factor": 0.25}, config.origin) | config.values
        rope = read_rope(with_default, heads.size, partial=True)
        self.ops, self.layer, self.memory = weights.ops, layer, Paged(heads, rope.frequencies)

        self.q_proj = Linear(weights.under("q_proj"), width, heads.query_heads * 2 * heads.size, bias)
        self.k_proj = Linear(weights.under("k_proj"), width, heads.kv_heads * heads.size, bias)
        self.v_proj = Linear(weights.under("v_proj"), width, heads.kv_heads * heads.size, bias)
        self.o_proj = Linear(weights.under("o_proj"), heads.query_heads * heads.size, width, bias)
        self.q_norm = RMSNorm(weights.under("q_norm"), heads.size, config.eps, plus=1)
        self.k_norm = RMSNorm(weights.under("k_norm"), heads.size, config.eps, plus=1)
        self.rope = Rope(weights, rope)

    def __call__(self, x: Array, cache: Cache) -> Array:
        """GQA with QK-norm, partial RoPE and a sigmoid gate on its output. [T, E] -> [T, E]."""
        by_head = (len(x), -1, self.heads.size)
        query_and_gate, k, v = project(x, self.q_proj, self.k_proj, self.v_proj)
        query_and_gate = query_and_gate.reshape(len(x), -1, 2, self.heads.size)  # [T, H, 2, D]
        q, gates = self.q_norm(query_and_gate[:, :, 0]), query_and_gate[:, :, 1]
        k, v = self.k_norm(k.reshape(by_head)), v.reshape(by_head)

        cache.store(self.layer, self.rope(k, cache.positions), v)
        mixed = cache.attend(self.layer, self.rope(q, cache.positions))
        return self.o_proj(self.ops.gate(mixed, gates, "sigmoid").reshape(len(x), -1))


class DeltaNet:
    def __init__(self, config: Config, weights: Weights, layer: int) -> None:
        self.ops, self.layer = weights.ops, layer
        self.memory = memory = Recurrent(
            key_heads=config.count("linear_num_key_heads"),
            value_heads=config.count("linear_num_value_heads"),
            key_size=config.count("linear_key_head_dim"),
            value_size=config.count("linear_value_head_dim"),
            conv_size=config.count("linear_conv_kernel_dim", 4),
        )
        if memory.value_heads % memory.key_heads:
            raise KVFlashError(f"linear_num_value_heads in {config.origin} must be a multiple of linear_num_key_heads")
        width, heads = config.width, memory.value_heads

        self.qkv_proj = Linear(weights.under("in_proj_qkv"), width, memory.channels)
        self.conv = weights.vector("conv1d.weight", memory.channels, 1, memory.conv_size)[:, 0]
        self.a_proj = Linear(weights.under("in_proj_a"), width, heads)
        self.b_proj = Linear(weights.under("in_proj_b"), width, heads)
        self.a_log, self.dt_bias = weights.vector("A_log", heads), weights.vector("dt_bias", heads)
        self.norm = RMSNorm(weights.under("norm"), memory.value_size, config.eps)  # the only norm with no `plus=1`
        self.z_proj = Linear(weights.under("in_proj_z"), width, heads * memory.value_size)
        self.out_proj = Linear(weights.under("out_proj"), heads * memory.value_size, width)

    def __call__(self, x: Array, cache: Cache) -> Array:
        """Project, convolve over time, apply the gated delta rule, then norm and gate. [T, E] -> [T, E]."""
        by_key_head, by_value_head = (len(x), -1, self.memory.key_size), (len(x), -1, self.memory.value_size)
        key_width = self.memory.key_heads * self.memory.key_size
        qkv, z, a, b = project(x, self.qkv_proj, self.z_proj, self.a_proj, self.b_proj)
        qkv = cache.causal_conv(self.layer, qkv, self.conv)
        q = qkv[:, :key_width].reshape(by_key_head)
        k = qkv[:, key_width : 2 * key_width].reshape(by_key_head)
        v = qkv[:, 2 * key_width :].reshape(by_value_head)

        read = cache.delta_rule(self.layer, q, k, v, a, b, self.a_log, self.dt_bias)
        gated = self.ops.gate(self.norm(read), z.reshape(by_value_head), "silu")
        return self.out_proj(gated.reshape(len(x), -1))


class Qwen35(Model):
    def __init__(self, config: Config, weights: Weights) -> None:
        config.only("hidden_act", "silu")
        config.only("mlp_only_layers", [])
        super().__init__(config, weights)
        interval = config.count("full_attention_interval", 4)
        pattern = [LINEAR if (index + 1) % interval else FULL for index in range(config.layers)]

        self.layers = []
        for index, layer_type in enumerate(config.per_layer("layer_types", pattern, FULL, LINEAR)):
            own = weights.under(f"model.layers.{index}")
            mixer: GatedAttention | DeltaNet
            if layer_type == FULL:
                mixer = GatedAttention(config, own.under("self_attn"), index)
            else:
                mixer = DeltaNet(config, own.under("linear_attn"), index)
            self.layers.append(Layer(config, own, mixer, self.build_mlp(config, own.under("mlp")), plus=1))
        self.norm = RMSNorm(weights.under("model.norm"), self.width, config.eps, plus=1)

    def build_mlp(self, config: Config, weights: Weights) -> MLP:
        return GatedMLP(weights, config.width, config.count("intermediate_size"))
