"""A tiny model of each family, with random weights. They write nonsense, but they remember as the real ones do."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from refimpl.checkpoints.config import FULL, SLIDING
from refimpl.models.load import load_model
from refimpl.models.model import Model

VOCAB = 256
# 6 blocks of 4 tokens. Exact mode is off, so that a lesson can show what eviction does.
POOL: dict[str, Any] = {"pool": 24, "chunk": 4, "sinks": 1, "tail": 2, "exact": False}

_SIZES = {
    "vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 4096,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
}  # fmt: skip
_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}
_DELTA_NET = {
    "num_hidden_layers": 8, "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 1,
    "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
}  # fmt: skip
_WINDOWS = {
    "sliding_window": 8,
    "rope_parameters": {kind: {"rope_type": "default", "rope_theta": 1e4} for kind in (FULL, SLIDING)},
}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": {"num_hidden_layers": 2},
    "qwen3_5": _DELTA_NET,
    "qwen3_5_moe": _DELTA_NET | _EXPERTS,
    "gemma4": _WINDOWS | {
        "num_hidden_layers": 9, "layer_types": [SLIDING, SLIDING, FULL] * 3, "num_kv_shared_layers": 3,
        "global_head_dim": 32, "hidden_size_per_layer_input": 0,
    },
    "laguna": _WINDOWS | _EXPERTS | {"num_hidden_layers": 8, "layer_types": [FULL, SLIDING, SLIDING, SLIDING] * 2},
}  # fmt: skip


def tiny_model(family: str, **changes: Any) -> Model:
    """`changes` replace entries of its config."""
    return model_from(f"tiny {family}", {"model_type": family} | _SIZES | CONFIGS[family] | changes)


def two_layer_models() -> dict[str, Model]:
    """The quickest that have each kind of memory: full attention alone, with DeltaNet, and with a window of 5."""
    windows = {"layer_types": [SLIDING, FULL], "sliding_window": 5, "num_kv_shared_layers": 0}
    return {
        "plain": tiny_model("llama"),
        "hybrid": tiny_model("qwen3_5", num_hidden_layers=2, full_attention_interval=2),
        "windows": tiny_model("gemma4", num_hidden_layers=2, **windows),
    }


def model_from(name: str, config: dict[str, Any], weights: dict[str, np.ndarray] | None = None) -> Model:
    """By way of a checkpoint, as any other model. With no weights they are random."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        if weights:
            save_file({name: np.array(x, np.float32) for name, x in weights.items()}, Path(folder, "model.safetensors"))
        model = load_model(folder, random_weights=not weights)
    model.name = name
    return model


def random_text(length: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(VOCAB, size=length).tolist()
