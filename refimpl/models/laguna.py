"""Laguna: a mixture of experts, whose attention heads are each scaled by a gate.

full_attention      the first layer and every fourth; YaRN on half of each head   Paged
sliding_attention   the others, with more query heads; plain RoPE                 Sliding
"""

from refimpl.cache_spec import Cache, Paged, Sliding
from refimpl.checkpoints.config import FULL, SLIDING, Config
from refimpl.checkpoints.weights import Weights
from refimpl.models.layers import Experts, GatedMLP, Layer, Linear, RMSNorm, Rope, project, read_heads
from refimpl.models.model import Model
from refimpl.models.rotary import read_rope
from refimpl.ops.types import Array


class Attention:
    def __init__(self, config: Config, weights: Weights, layer: int, layer_type: str) -> None:
        config.only("swa_attention_sink_enabled", False)
        width, bias = config.width, config.flag("attention_bias")
        self.heads = heads = read_heads(config, default_size=128)
        rope = read_rope(config, heads.size, layer_type, partial=True)
        self.ops, self.layer = weights.ops, layer
        full = layer_type == FULL
        self.memory = Paged(heads, rope.frequencies) if full else Sliding(heads, config.count("sliding_window"))

        per_element = config.only("gating", True, "per-head", "per-element") == "per-element"
        spelled = "per_element" if per_element else "per_head"
        config.per_layer("gating_types", [spelled] * config.layers, spelled)
        self.q_proj = Linear(weights.under("q_proj"), width, heads.query_heads * heads.size, bias)
        self.k_proj = Linear(weights.under("k_proj"), width, heads.kv_heads * heads.size, bias)
        self.v_proj = Linear(weights.under("v_proj"), width, heads.kv_heads * heads.size, bias)
        self.g_proj = Linear(weights.under("g_proj"), width, heads.query_heads * (heads.size if per_element else 1))
        self.o_proj = Linear(weights.under("o_proj"), heads.query_heads * heads.size, width, bias)
        self.q_norm = RMSNorm(weights.under("q_norm"), heads.size, config.eps)
        self.k_norm = RMSNorm(weights.under("k_norm"), heads.size, config.eps)
        self.rope = Rope(weights, rope)

    def __call__(self, x: Array, cache: Cache) -> Array:
        """GQA with QK-norm, and a softplus gate on each head's output. [T, E] -> [T, E]."""
        by_head = (len(x), -1, self.heads.size)
        q, k, v, gates = project(x, self.q_proj, self.k_proj, self.v_proj, self.g_proj)
        q, k, v = self.q_norm(q.reshape(by_head)), self.k_norm(k.reshape(by_head)), v.reshape(by_head)

        cache.store(self.layer, self.rope(k, cache.positions), v)
        mixed = cache.attend(self.layer, self.rope(q, cache.positions))
        gates = gates.reshape(len(x), self.heads.query_heads, -1)  # [T, H, 1], or [T, H, D]
        return self.o_proj(self.ops.gate(mixed, gates, "softplus").reshape(len(x), -1))


class MixtureOfExperts:
    def __init__(self, config: Config, weights: Weights) -> None:
        config.only("moe_apply_router_weight_on_input", False)
        config.only("norm_topk_prob", True)
        config.only("decoder_sparse_step", 1)
        self.ops, width = weights.ops, config.width
        published = not weights.has("gate.e_score_correction_bias")  # transformers can save under names of its own
        bias_owner, shared = ("experts", "shared_expert") if published else ("gate", "shared_experts")

        self.experts = Experts(config, weights.under("experts"), "num_experts_per_tok")
        self.router = Linear(weights.under("gate"), width, self.experts.number)
        self.router_cap = config.cap("moe_router_logit_softcapping")
        self.router_bias = weights.vector(f"{bias_owner}.e_score_correction_bias", self.experts.number)
        self.routed_scale = config.number("moe_routed_scaling_factor", 1.0)
        self.shared = GatedMLP(weights.under(shared), width, config.count("shared_expert_intermediate_size"))

    def __call__(self, x: Array) -> Array:
        """Experts chosen by a sigmoid router with a bias, plus a shared expert. [T, E] -> [T, E]."""
        logits = self.router(x)
        if self.router_cap:
            logits = self.ops.soft_cap(logits, self.router_cap)
        chosen, shares = self.ops.route(logits, self.experts.top_k, "sigmoid", self.router_bias)
        return self.experts(x, chosen, shares) * self.routed_scale + self.shared(x)


class Laguna(Model):
    needs_bos = True

    def __init__(self, config: Config, weights: Weights) -> None:
        config.only("hidden_act", "silu")
        config.only("swa_rope_parameters", None)
        super().__init__(config, weights)
        layers = config.layers
        layer_types = config.per_layer("layer_types", [FULL] * layers, FULL, SLIDING)
        mlp_types = config.per_layer("mlp_layer_types", ["dense"] + ["sparse"] * (layers - 1), "dense", "sparse")
        if "mlp_only_layers" in config:  # an older way to say the same, which must not disagree
            config.only("mlp_only_layers", [index for index in range(layers) if mlp_types[index] == "dense"])
        query_heads = config.per_layer("num_attention_heads_per_layer", [config.count("num_attention_heads")] * layers)

        self.layers = []
        for index in range(layers):
            settings = config | {"num_attention_heads": query_heads[index]}
            own = weights.under(f"model.layers.{index}")
            attention = Attention(settings, own.under("self_attn"), index, layer_types[index])
            mlp: GatedMLP | MixtureOfExperts
            if mlp_types[index] == "dense":
                mlp = GatedMLP(own.under("mlp"), self.width, config.count("intermediate_size"))
            else:
                mlp = MixtureOfExperts(config, own.under("mlp"))
            self.layers.append(Layer(config, own, attention, mlp))
        self.norm = RMSNorm(weights.under("model.norm"), self.width, config.eps)
