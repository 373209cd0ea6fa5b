"""From a GGUF file's keys to the config.json that they were converted from, as far as a model needs it.

What the converter does not store is filled in as llama.cpp assumes it. There is a function for each architecture.
A key that none of them reads might change the arithmetic, so it is refused unless it is known not to.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.checkpoints.config import FULL, LINEAR, MOST_LAYERS, SLIDING, Config
from refimpl.checkpoints.gguf.files import Files
from refimpl.checkpoints.yarn_gain import usual_gain, with_lagunas_gain
from refimpl.support.errors import KVFlashError

Settings = dict[str, Any]

# Keys that change nothing where they are not read.
HARMLESS = re.compile(
    r"vocab_size|tensor_data_layout|pooling_type|classifier\..*|.*_token_id"  # descriptions, and other uses of a model
    r"|(expert_(shared_)?)?feed_forward_length|expert_(used|shared)_count"  # the sizes of parts that it does not have
    r"|attention\.(sliding_window_pattern|layer_norm_epsilon)|rope\.(freq_base|dimension_count)_swa"  # their settings
    r"|rope\.dimension_sections"  # for images' positions
    r"|rope\.scaling\.(factor|original_context_length|finetuned|yarn_(beta_fast|beta_slow|attn_factor|ext_factor))"
)
# Keys that change nothing with these values.
NEUTRAL = {
    "attention.sliding_window": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "final_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_gating_func": (0, 1),  # the softmax
    "expert_weights_scale": (0, 1),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scale_linear": (0, 1),
}


class Keys(Config):
    """The keys of a file's own architecture, less that prefix, and what its table of tensors gives away."""

    def __init__(self, files: Files, architecture: str) -> None:
        own = {k.removeprefix(f"{architecture}."): v for k, v in files.keys.items() if k.startswith(f"{architecture}.")}
        super().__init__({key: _plain(value) for key, value in own.items()}, files.name)
        self.tensors, self.unread = files.tensors, dict(self.values)
        self.extra_layers = self.count("nextn_predict_layers", 0, least=0, most=MOST_LAYERS)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.pop(key, None)
        return super().get(key, default)

    def refuse_unread(self) -> None:
        for key, value in self.unread.items():
            if not HARMLESS.fullmatch(key) and value not in NEUTRAL.get(key, ()):
                raise KVFlashError(
                    f"{self.origin} has {key} = {value!r:.60}, which may change the model's arithmetic; "
                    "kvflash does not know what to do with it"
                )

    @property
    def layers(self) -> int:
        return self.count("block_count", least=self.extra_layers + 1, most=MOST_LAYERS) - self.extra_layers

    @property
    def head_size(self) -> int:
        width, heads = self.count("embedding_length"), self.each_layer("attention.head_count")[0]
        size = self.count("attention.key_length", width // heads)
        self.only("attention.value_length", size)
        return size

    def has_tensor(self, *names: str) -> bool:
        return any(name in self.tensors for name in names)

    def rows_of(self, name: str) -> int:
        if name not in self.tensors:
            raise KVFlashError(f"{self.origin} has no tensor {name}")
        return self.tensors[name].entry.shape[0]

    def each_layer(self, key: str, default: Any = None, read: Callable[[Config, str], Any] = Config.count) -> list[Any]:
        """A key that holds one value for all the layers, or one for each."""
        value = self.require(key, default)
        if not isinstance(value, list):
            value = [value] * self.layers
        if len(value) not in (self.layers, self.layers + self.extra_layers):
            raise KVFlashError(f"{key} in {self.origin} has {len(value)} entries for {self.layers} layers")
        return [read(Config({key: each}, self.origin), key) for each in value[: self.layers]]

    def same(self, key: str, values: list[Any]) -> Any:
        if len(set(values)) != 1:
            raise KVFlashError(f"{key} in {self.origin} varies between layers in a way that kvflash cannot run")
        return values[0]

    def all_layers(self, key: str, default: Any = None) -> int:
        return self.same(key, self.each_layer(key, default))

    def layer_types(self, period: int, full_at: int) -> list[str]:
        """With a window, layer i is full where i % period is `full_at`, unless the file lists the sliding ones."""
        key = "attention.sliding_window_pattern"
        if not self.get("attention.sliding_window"):
            return [FULL] * self.layers
        if isinstance(self.get(key), list):
            return [SLIDING if slides else FULL for slides in self.each_layer(key, read=Config.flag)]
        period = self.count(key, period)
        return [FULL if (layer - full_at) % period == 0 else SLIDING for layer in range(self.layers)]

    def rope(self, head_size: int) -> Settings:
        """That of the full-attention layers, which alone are scaled."""
        kind = self.only("rope.scaling.type", "linear", "none", "yarn")
        rope = self._plain_rope("", head_size, turning=head_size, theta=10_000.0)
        if kind != "none" and self.get("rope.scaling.factor"):
            rope |= {"rope_type": kind, "factor": self.number("rope.scaling.factor")}
        if kind == "yarn":
            rope |= {"original_max_position_embeddings": self.get("rope.scaling.original_context_length")}
            rope |= {name: self.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow")}
            usual = usual_gain(rope.get("factor", 1))
            if not math.isclose(gain := self.number("rope.scaling.yarn_attn_factor", usual), usual, rel_tol=1e-6):
                rope |= {"attention_factor": gain}
        if divisors := self.tensors.get("rope_freqs.weight"):  # how Llama 3's scaling and Gemma 4's are stored
            if divisors.entry.type != "f32" or math.prod(divisors.entry.shape) > head_size:
                raise KVFlashError(f"rope_freqs.weight in {self.origin} must be a short F32 tensor")
            rope |= {"frequency_divisors": divisors.bytes().view(np.float32).tolist()}
        return rope

    def windows(self, layer_types: list[str], sliding_head_size: int, sliding_theta: float = 10_000.0) -> Settings:
        turning = self.count("rope.dimension_count", self.head_size)
        sliding_rope = self._plain_rope("_swa", sliding_head_size, turning, sliding_theta)
        return {
            "layer_types": layer_types,
            "sliding_window": self.count("attention.sliding_window") if SLIDING in layer_types else None,
            "rope_parameters": {FULL: self.rope(self.head_size), SLIDING: sliding_rope},
        }

    def _plain_rope(self, suffix: str, head_size: int, turning: int, theta: float) -> Settings:
        """`turning` and `theta` are the defaults."""
        turning = self.count(f"rope.dimension_count{suffix}", turning, most=head_size)
        fraction = min(math.nextafter(turning / head_size, 2), 1.0)  # so that rounding down gives `turning` again
        theta = self.number(f"rope.freq_base{suffix}", theta)
        return {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": fraction}


def _plain(value: Any) -> Any:
    """As in JSON. No setting is a long array, so those are cut short, and then refused for their length."""
    if isinstance(value, np.ndarray):
        return value[: 2 * MOST_LAYERS].tolist()
    return value if isinstance(value, int | float | str) else repr(value)


def _common(keys: Keys) -> Settings:
    embedding = "token_embd.weight"
    return {
        "num_hidden_layers": keys.layers,
        "mtp_num_hidden_layers": keys.extra_layers,
        "hidden_size": keys.count("embedding_length"),
        "vocab_size": keys.rows_of(embedding) if keys.has_tensor(embedding) else keys.get("vocab_size"),
        "tie_word_embeddings": not keys.has_tensor("output.weight"),
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "head_dim": keys.head_size,
        "attention_bias": any(name.endswith("attn_output.bias") for name in keys.tensors),
        "rope_parameters": keys.rope(keys.head_size),
        "attn_logit_softcapping": keys.cap("attn_logit_softcapping"),
        "is_causal": keys.get("attention.causal"),
    }


def _soft_cap(keys: Keys) -> Settings:
    return {"final_logit_softcapping": keys.cap("final_logit_softcapping")}


def _heads(keys: Keys) -> Settings:
    heads = keys.all_layers("attention.head_count")
    return {"num_attention_heads": heads, "num_key_value_heads": keys.all_layers("attention.head_count_kv", heads)}


def _dense(keys: Keys) -> Settings:
    keys.only("expert_count", 0)
    return _heads(keys) | {"intermediate_size": keys.all_layers("feed_forward_length")}


def _experts(keys: Keys, shared: bool) -> Settings:
    return {
        "num_experts": keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count", most=keys.count("expert_count")),
        "moe_intermediate_size": keys.all_layers("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.all_layers("expert_shared_feed_forward_length") if shared else None,
        "norm_topk_prob": keys.only("expert_weights_norm", True),
    }


def _llama(keys: Keys) -> Settings:
    """Mistral too. llama.cpp runs that without its window, which the models after the first no longer have."""
    keys.only("attention.sliding_window", 0)
    return _dense(keys) | {"mlp_bias": keys.has_tensor("blk.0.ffn_up.bias")}


def _qwen3_moe(keys: Keys) -> Settings:
    return _heads(keys) | _experts(keys, shared=False)


def _delta_net(keys: Keys) -> Settings:
    interval, value_heads = keys.count("full_attention_interval", 4), keys.count("ssm.time_step_rank")
    pattern = [(layer + 1) % interval > 0 for layer in range(keys.layers)]
    recurrent = keys.each_layer("attention.recurrent_layers", pattern, read=Config.flag)
    return {
        "layer_types": [LINEAR if each else FULL for each in recurrent],
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size", least=value_heads) // value_heads,
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
    }


def _qwen3_5(keys: Keys) -> Settings:
    return _dense(keys) | _delta_net(keys)


def _qwen3_5_moe(keys: Keys) -> Settings:
    return _heads(keys) | _experts(keys, shared=True) | _delta_net(keys)


def _gemma3(keys: Keys) -> Settings:
    """The scale of the scores is not stored. Only the 27B has another than the usual, and only it has 62 layers."""
    settings = _dense(keys) | keys.windows(keys.layer_types(period=6, full_at=-1), keys.head_size)
    by_width = keys.count("embedding_length") / settings["num_attention_heads"]
    return settings | _soft_cap(keys) | {"query_pre_attn_scalar": by_width if keys.layers == 62 else keys.head_size}


def _gemma4(keys: Keys) -> Settings:
    keys.require("attention.sliding_window"), keys.require("attention.sliding_window_pattern")
    layer_types = keys.layer_types(period=6, full_at=-1)
    head_sizes = {FULL: keys.head_size, SLIDING: keys.count("attention.key_length_swa")}
    keys.only("attention.value_length_swa", head_sizes[SLIDING])
    kv_heads = keys.each_layer("attention.head_count_kv")
    shared = keys.count("attention.shared_kv_layers", 0, least=0, most=keys.layers - 1)
    inner = keys.each_layer("feed_forward_length")
    doubled = inner[-1] != inner[0]  # in the layers that share K and V
    unshared = keys.layers - shared
    keys.same("feed_forward_length", [size * (1 + (doubled and n < unshared)) for n, size in enumerate(inner)])
    first_full = layer_types.index(FULL) if FULL in layer_types else 0
    settings = {
        "num_attention_heads": keys.all_layers("attention.head_count"),
        "per_layer_config": {
            str(layer): {"head_dim": head_sizes[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(layer_types)
        },
        "attention_k_eq_v": not keys.has_tensor(f"blk.{first_full}.attn_v.weight", f"blk.{first_full}.attn_qkv.weight"),
        "num_kv_shared_layers": shared,
        "intermediate_size": inner[0],
        "use_double_wide_mlp": doubled,
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", least=0),
    }
    if settings["hidden_size_per_layer_input"]:
        settings["vocab_size_per_layer_input"] = keys.rows_of("per_layer_token_embd.weight")
    if keys.get("expert_count"):
        settings |= _experts(keys, shared=False)
        settings |= {"enable_moe_block": True, "top_k_experts": settings["num_experts_per_tok"]}
    return settings | _soft_cap(keys) | keys.windows(layer_types, head_sizes[SLIDING])


def _laguna(keys: Keys) -> Settings:
    keys.only("expert_gating_func", 2)  # the sigmoid
    heads, dense = keys.each_layer("attention.head_count"), keys.count("leading_dense_block_count", least=0)
    keys.require("expert_weights_norm")  # without it llama.cpp does not normalise, and Laguna does
    settings = {
        "num_attention_heads": heads[0],
        "num_attention_heads_per_layer": heads,
        "num_key_value_heads": keys.all_layers("attention.head_count_kv"),
        "gating": "per-head" if keys.rows_of("blk.0.attn_gate.weight") == heads[0] else "per-element",
        "intermediate_size": keys.each_layer("feed_forward_length")[0],
        "mlp_layer_types": ["dense" if layer < dense else "sparse" for layer in range(keys.layers)],
        "moe_routed_scaling_factor": keys.number("expert_weights_scale", 1.0),
    }
    windows = keys.windows(keys.layer_types(period=4, full_at=0), keys.head_size, keys.number("rope.freq_base", 1e4))
    return settings | _experts(keys, shared=True) | windows


def _dflash(keys: Keys) -> Settings:
    """A draft, once `drafts.py` has translated it."""
    keys.require("rope.freq_base")
    if keys.get("attention.sliding_window"):  # the engines disagree on which layers slide without it
        keys.require("attention.sliding_window_pattern")
    own = {name: keys.get(f"dflash.{name}") for name in ("block_size", "mask_token_id", "target_layer_ids")}
    own |= {"output_multiplier": keys.get("logit_scale"), "input_embedding_scale": keys.get("embedding_scale")}
    own |= {"context_kv_layer_norm": bool(keys.only("dflash.context_kv_layer_norm", False, True))}
    windows = {
        "layer_types": keys.layer_types(period=keys.layers, full_at=-1),
        "sliding_window": keys.get("attention.sliding_window"),
    }
    return _dense(keys) | _soft_cap(keys) | own | windows | {"architectures": ["DFlashDraftModel"]}


# general.architecture -> model_type, and the rest of its settings
ARCHITECTURES: dict[str, tuple[str, Callable[[Keys], Settings]]] = {
    "llama": ("llama", _llama),
    "smollm3": ("smollm3", _llama),  # the file does not say which layers lack RoPE: every fourth
    "qwen2": ("qwen2", _dense),
    "qwen3": ("qwen3", _dense),
    "qwen3moe": ("qwen3_moe", _qwen3_moe),
    "qwen35": ("qwen3_5", _qwen3_5),
    "qwen35moe": ("qwen3_5_moe", _qwen3_5_moe),
    "gemma3": ("gemma3", _gemma3),
    "gemma4": ("gemma4", _gemma4),
    "laguna": ("laguna", _laguna),
    "dflash": ("qwen3", _dflash),
    "dflash-draft": ("qwen3", _dflash),
    "qwen35-dflash-draft": ("qwen3", _dflash),
    "gemma4-dflash-draft": ("qwen3", _dflash),
}


def read_settings(files: Files) -> Config:
    architecture = files.keys.get("general.architecture")
    if not isinstance(architecture, str):
        raise KVFlashError(f"{files.name} has no general.architecture, so it is no model")
    if architecture not in ARCHITECTURES:
        raise KVFlashError(
            f"{files.name} has the unknown architecture {architecture[:80]!r}; kvflash runs {', '.join(ARCHITECTURES)}"
        )
    if rotated := [key for key in files.keys if key.startswith("prism.hadamard.")]:
        raise KVFlashError(f"{files.name} has {rotated[0]}, so its weights are rotated; use a plain conversion")
    model_type, own_settings = ARCHITECTURES[architecture]
    keys = Keys(files, architecture)
    config = Config({"model_type": model_type} | _common(keys) | own_settings(keys), files.name)
    keys.refuse_unread()
    return with_lagunas_gain(config)
