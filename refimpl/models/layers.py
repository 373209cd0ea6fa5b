"""The parts that every family is built from. Each holds its weights and calls its device's ops."""

from collections.abc import Callable

import numpy as np

from refimpl.cache_spec import Cache, Heads
from refimpl.checkpoints.config import Config
from refimpl.checkpoints.weights import ExpertShape, Weights
from refimpl.models.rotary import RopeSettings
from refimpl.ops.types import Activation, Array
from refimpl.support.errors import KVFlashError

LARGEST_HEAD = 4096
Mixer = Callable[[Array, Cache], Array]
MLP = Callable[[Array], Array]


def read_heads(config: Config, default_size: int) -> Heads:
    query_heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", query_heads)
    if query_heads % kv_heads:
        raise KVFlashError(
            f"{config.origin} has {query_heads} query heads, which {kv_heads} KV heads cannot share evenly"
        )
    size = config.count("head_dim", default_size, least=2, most=LARGEST_HEAD)
    return Heads(query_heads, kv_heads, size, scale=size**-0.5)


class Linear:
    def __init__(self, weights: Weights, inputs: int, outputs: int, bias: bool = False) -> None:
        self.ops = weights.ops
        self.weight = weights.matrix("weight", outputs, inputs)
        self.bias = weights.vector("bias", outputs) if bias else None

    def __call__(self, x: Array) -> Array:
        """[T, inputs] -> [T, outputs]."""
        return self.add_bias(self.ops.linear(x, self.weight))

    def add_bias(self, y: Array) -> Array:
        return y if self.bias is None else y + self.bias


def project(x: Array, *layers: Linear) -> list[Array]:
    """[layer(x) for layer in layers], as one op."""
    products = layers[0].ops.linears(x, *(layer.weight for layer in layers))
    return [layer.add_bias(y) for layer, y in zip(layers, products, strict=True)]


class RMSNorm:
    def __init__(self, weights: Weights, size: int, eps: float, plus: float = 0.0) -> None:
        """`plus` is added to the stored weight: Gemma 3 and Qwen3.5 multiply by 1 + weight."""
        self.ops, self.eps = weights.ops, eps
        self.weight = weights.vector("weight", size, plus=plus)

    def __call__(self, x: Array) -> Array:
        """[..., size] -> [..., size]."""
        return self.ops.rms_norm(x, self.weight, self.eps)


class Rope:
    def __init__(self, weights: Weights, settings: RopeSettings) -> None:
        self.ops, self.gain = weights.ops, settings.gain
        self.frequencies = weights.device.upload(np.array(settings.frequencies, np.float32))

    def __call__(self, x: Array, positions: Array) -> Array:
        """[T, heads, D], [T] -> [T, heads, D]."""
        return self.ops.rope(x, positions, self.frequencies, self.gain)


class GatedMLP:
    def __init__(
        self, weights: Weights, width: int, inner: int, activation: Activation = "silu", bias: bool = False
    ) -> None:
        self.ops, self.activation = weights.ops, activation
        self.gate_proj = Linear(weights.under("gate_proj"), width, inner, bias)
        self.up_proj = Linear(weights.under("up_proj"), width, inner, bias)
        self.down_proj = Linear(weights.under("down_proj"), inner, width, bias)

    def __call__(self, x: Array) -> Array:
        """SwiGLU, or GeGLU with "gelu": down(activation(gate(x)) * up(x)). [T, E] -> [T, E]."""
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        if down.bias is None:
            return self.ops.gated_mlp(x, gate.weight, up.weight, down.weight, self.activation)
        widened, gates = project(x, up, gate)
        return down(self.ops.gate(widened, gates, self.activation))


class Experts:
    """The routed experts of an MoE layer: X gated MLPs, of which a router chooses K for each token."""

    def __init__(self, config: Config, weights: Weights, top_k_key: str, activation: Activation = "silu") -> None:
        self.ops, self.activation = weights.ops, activation
        self.number = config.count("num_experts")
        self.top_k = config.count(top_k_key, most=self.number)
        shape = ExpertShape(self.number, self.top_k, config.width, config.count("moe_intermediate_size"))
        self.store = weights.experts(shape)

    def __call__(self, x: Array, chosen: Array, shares: Array) -> Array:
        """x [T, E], and the chosen experts and their shares [T, K] from `ops.route` -> [T, E]."""
        return self.ops.mix_experts(x, chosen, shares, *self.store.fetch(chosen), self.activation)


class Layer:
    """A pre-norm transformer layer. The `mixer` (attention, or DeltaNet) looks at other tokens; the MLP does not."""

    def __init__(self, config: Config, weights: Weights, mixer: Mixer, mlp: MLP, plus: float = 0.0) -> None:
        self.mixer, self.mlp = mixer, mlp
        self.mixer_norm = RMSNorm(weights.under("input_layernorm"), config.width, config.eps, plus)
        self.mlp_norm = RMSNorm(weights.under("post_attention_layernorm"), config.width, config.eps, plus)

    def __call__(self, h: Array, cache: Cache) -> Array:
        """[T, E] -> [T, E]."""
        h = h + self.mixer(self.mixer_norm(h), cache)
        return h + self.mlp(self.mlp_norm(h))
