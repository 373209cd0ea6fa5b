"""Gemma 4: mostly sliding windows. 26B-A4B adds experts; E2B and E4B add KV sharing and per-layer inputs.

sliding_attention          four or five layers in a row                            Sliding
full_attention             the next one, with larger heads and proportional RoPE   Paged
either, late in E2B, E4B   reads the last earlier layer of its own type            Shared
"""

from dataclasses import replace
from typing import NamedTuple

from refimpl.cache_spec import Cache, Heads, Paged, Shared, Sliding
from refimpl.checkpoints.config import FULL, SLIDING, Config
from refimpl.checkpoints.weights import Weights
from refimpl.models.layers import Experts, GatedMLP, Linear, RMSNorm, Rope, project, read_heads
from refimpl.models.model import Model
from refimpl.models.rotary import RopeSettings, read_rope
from refimpl.ops.types import Array
from refimpl.support.errors import KVFlashError


class AttentionPlan(NamedTuple):
    """One layer's heads and RoPE, and where its keys and values live. `plan_attention` makes it from the config."""

    heads: Heads
    rope: RopeSettings
    memory: Paged | Sliding | Shared


class Attention:
    def __init__(self, config: Config, weights: Weights, layer: int, plan: AttentionPlan) -> None:
        self.ops, self.eps, self.layer, self.size = weights.ops, config.eps, layer, plan.heads.size
        self.memory = plan.memory
        inner, bias = plan.heads.query_heads * self.size, config.flag("attention_bias")
        self.projections = [Linear(weights.under("q_proj"), config.width, inner, bias)]
        self.q_norm = RMSNorm(weights.under("q_norm"), self.size, config.eps)
        if not isinstance(plan.memory, Shared):
            one_for_both = config.flag("attention_k_eq_v") and isinstance(plan.memory, Paged)
            self.projections += [
                Linear(weights.under(name), config.width, plan.heads.kv_heads * self.size, bias)
                for name in (["k_proj"] if one_for_both else ["k_proj", "v_proj"])
            ]
            self.k_norm = RMSNorm(weights.under("k_norm"), self.size, config.eps)
        self.o_proj = Linear(weights.under("o_proj"), inner, config.width, bias)
        self.rope = Rope(weights, plan.rope)

    def __call__(self, x: Array, cache: Cache) -> Array:
        """[T, E] -> [T, E]."""
        q, *k_and_v = (y.reshape(len(x), -1, self.size) for y in project(x, *self.projections))
        if k_and_v:  # K and V may share a projection, but their norms and RoPE differ, so both are stored
            k, v = self.k_norm(k_and_v[0]), self.ops.rms_norm(k_and_v[-1], None, self.eps)
            cache.store(self.layer, self.rope(k, cache.positions), v)
        mixed = cache.attend(self.layer, self.rope(self.q_norm(q), cache.positions))
        return self.o_proj(mixed.reshape(len(x), -1))


class MixtureOfExperts:
    """Gemma's routed experts. They run beside the dense MLP, not in its place."""

    def __init__(self, config: Config, weights: Weights) -> None:
        self.ops, self.eps, width = weights.ops, config.eps, config.width
        self.experts = Experts(config, weights.under("experts"), "top_k_experts", "gelu")
        self.router_scale = weights.vector("router.scale", width) * width**-0.5
        self.router = Linear(weights.under("router.proj"), width, self.experts.number)
        self.expert_scales = weights.vector("router.per_expert_scale", self.experts.number)
        self.after_dense = RMSNorm(weights.under("post_feedforward_layernorm_1"), width, config.eps)
        self.before_experts = RMSNorm(weights.under("pre_feedforward_layernorm_2"), width, config.eps)
        self.after_experts = RMSNorm(weights.under("post_feedforward_layernorm_2"), width, config.eps)

    def __call__(self, h: Array, dense: Array) -> Array:
        """The residual stream and the dense MLP's output, each [T, E] -> [T, E]."""
        logits = self.router(self.ops.rms_norm(h, self.router_scale, self.eps))
        chosen, shares = self.ops.route(logits, self.experts.top_k, "softmax", None, self.expert_scales)
        return self.after_dense(dense) + self.after_experts(self.experts(self.before_experts(h), chosen, shares))


class PerLayerInputs:
    """Per-layer embeddings: a second, narrow embedding of each token for every layer, `size` wide."""

    def __init__(self, config: Config, weights: Weights, size: int) -> None:
        self.ops, self.size, self.width = weights.ops, size, config.width
        vocabulary = config.count("vocab_size")
        rows = config.count("vocab_size_per_layer_input", vocabulary, least=vocabulary)
        self.table = weights.table("embed_tokens_per_layer.weight", rows, config.layers * size)  # half of E2B
        self.projection = Linear(weights.under("per_layer_model_projection"), config.width, config.layers * size)
        self.norm = RMSNorm(weights.under("per_layer_projection_norm"), size, config.eps)

    def __call__(self, ids: Array, embedded: Array) -> Array:
        """[T], [T, E] -> [T, layers, size]."""
        by_layer = (len(ids), -1, self.size)
        looked_up = self.ops.embed(self.table, ids).reshape(by_layer) * self.size**0.5
        projected = self.norm(self.projection(embedded).reshape(by_layer) * self.width**-0.5)
        return (looked_up + projected) * 0.5**0.5


class PerLayerGate:
    """Gates one layer's per-layer embedding by the residual stream, and projects it to the model's width."""

    def __init__(self, config: Config, weights: Weights, size: int) -> None:
        self.ops = weights.ops
        self.gate_proj = Linear(weights.under("per_layer_input_gate"), config.width, size)
        self.out_proj = Linear(weights.under("per_layer_projection"), size, config.width)
        self.norm = RMSNorm(weights.under("post_per_layer_input_norm"), config.width, config.eps)

    def __call__(self, h: Array, per_layer_input: Array) -> Array:
        """[T, E], [T, size] -> [T, E]."""
        return self.norm(self.out_proj(self.ops.gate(per_layer_input, self.gate_proj(h), "gelu")))


class Layer:
    def __init__(self, config: Config, weights: Weights, layer: int, plan: AttentionPlan, input_size: int) -> None:
        width, eps = config.width, config.eps
        double_wide = config.flag("use_double_wide_mlp") and isinstance(plan.memory, Shared)
        inner = config.count("intermediate_size") * (2 if double_wide else 1)
        self.before_attention = RMSNorm(weights.under("input_layernorm"), width, eps)
        self.mixer = Attention(config, weights.under("self_attn"), layer, plan)
        self.after_attention = RMSNorm(weights.under("post_attention_layernorm"), width, eps)
        self.before_mlp = RMSNorm(weights.under("pre_feedforward_layernorm"), width, eps)
        self.mlp = GatedMLP(weights.under("mlp"), width, inner, "gelu")
        self.mixture = MixtureOfExperts(config, weights) if config.flag("enable_moe_block") else None
        self.after_mlp = RMSNorm(weights.under("post_feedforward_layernorm"), width, eps)
        self.per_layer_gate = PerLayerGate(config, weights, input_size) if input_size else None
        self.scale = weights.vector("layer_scalar", 1)

    def __call__(self, h: Array, per_layer_input: Array | None, cache: Cache) -> Array:
        """[T, E], [T, input_size] -> [T, E]."""
        h = h + self.after_attention(self.mixer(self.before_attention(h), cache))
        update = self.mlp(self.before_mlp(h))
        if self.mixture is not None:
            update = self.mixture(h, update)
        h = h + self.after_mlp(update)
        if self.per_layer_gate is not None:
            h = h + self.per_layer_gate(h, per_layer_input)
        return h * self.scale


class Gemma4(Model):
    needs_bos = True
    tied_by_default = True

    def __init__(self, config: Config, weights: Weights) -> None:
        config.only("hidden_activation", "gelu_pytorch_tanh")
        config.only("use_bidirectional_attention", None, "vision")  # either leaves text causal
        super().__init__(config, weights)
        plans = plan_attention(config)
        input_size = config.count("hidden_size_per_layer_input", 256, least=0)
        self.per_layer_inputs = PerLayerInputs(config, weights.under("model"), input_size) if input_size else None
        self.layers = [
            Layer(config, weights.under(f"model.layers.{index}"), index, plan, input_size)
            for index, plan in enumerate(plans)
        ]
        self.norm = RMSNorm(weights.under("model.norm"), self.width, config.eps)
        self.logit_cap = config.cap("final_logit_softcapping")

    def embed(self, ids: Array) -> Array:
        return super().embed(ids) * self.width**0.5

    def forward(self, ids: Array, cache: Cache) -> Array:
        h = self.embed(ids)
        inputs = None if self.per_layer_inputs is None else self.per_layer_inputs(ids, h)
        for index, layer in enumerate(self.layers):
            h = layer(h, None if inputs is None else inputs[:, index], cache)
            cache.leave_layer(index, h)
        return self.norm(h)

    def logits(self, hidden: Array) -> Array:
        logits = super().logits(hidden)
        return self.ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits


# Reading the config.


def plan_attention(config: Config) -> list[AttentionPlan]:
    pattern = [SLIDING if (index + 1) % 6 else FULL for index in range(config.layers - 1)] + [FULL]
    layer_types = config.per_layer("layer_types", pattern, FULL, SLIDING)
    if layer_types[-1] != FULL:
        raise KVFlashError(f"layer_types in {config.origin} must end with {FULL}")
    first_shared = config.layers - config.count("num_kv_shared_layers", 0, least=0, most=config.layers - 1)

    plans: list[AttentionPlan] = []
    last_owner: dict[str, int] = {}
    for index, layer_type in enumerate(layer_types):
        heads = _layer_heads(config, index, layer_type)
        rope = read_rope(config, heads.size, layer_type)
        memory: Paged | Sliding | Shared
        if index >= first_shared:
            if layer_type not in last_owner or plans[last_owner[layer_type]].heads != heads:
                raise KVFlashError(
                    f"num_kv_shared_layers in {config.origin} leaves layer {index} no like layer to read"
                )
            memory = Shared(last_owner[layer_type])
        else:
            last_owner[layer_type] = index
            full = layer_type == FULL
            memory = Paged(heads, rope.frequencies) if full else Sliding(heads, config.count("sliding_window"))
        plans.append(AttentionPlan(heads, rope, memory))
    return plans


def _layer_heads(config: Config, index: int, layer_type: str) -> Heads:
    """One layer's heads. Published configs give the full layers' in two `global` keys; newer ones, layer by layer."""
    if "per_layer_config" in config:
        padded = {key.zfill(4): value for key, value in config.section("per_layer_config").values.items()}
        own = Config(padded).section(f"{index:04}")
        if others := own.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise KVFlashError(f"per_layer_config in config.json sets {min(others)}, which cannot vary by layer here")
        config |= own.values
    elif layer_type == FULL:
        config |= {"head_dim": config.count("global_head_dim", 512)}
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
            config |= {"num_key_value_heads": config.count("num_global_key_value_heads")}
    return replace(read_heads(config, default_size=256), scale=1.0)  # the norms of q and k set the scale
