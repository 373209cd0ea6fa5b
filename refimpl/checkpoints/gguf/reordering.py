"""The two ways in which llama.cpp's converter reorders a matrix. Each transposes a grid of rows, or of heads.

Llama's RoPE turns dimension i of a head with i + D/2. The converter interleaves the two halves, so that llama.cpp can
turn neighbours: a grid [2, D/2] becomes [D/2, 2].

Qwen3.5's DeltaNet has r value heads to each of its G key heads, side by side. The converter deals them out in turn:
a grid [G, r] becomes [r, G].
"""

import numpy as np

from refimpl.checkpoints.config import Config

BY_VALUE_HEAD = ("in_proj_z.weight", "in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias")
AFTER_QUERIES_AND_KEYS = ("in_proj_qkv.weight", "conv1d.weight")


def stored_rows(config: Config, name: str, rows: int) -> np.ndarray | None:
    """Where each of the checkpoint's rows lies in the stored tensor: [rows], or None if they are in order."""
    if config.get("model_type") in ("llama", "smollm3") and (".q_proj." in name or ".k_proj." in name):
        return np.arange(rows).reshape(-1, config.count("head_dim") // 2, 2).swapaxes(1, 2).ravel()
    if ".linear_attn." not in name or not name.endswith(BY_VALUE_HEAD + AFTER_QUERIES_AND_KEYS):
        return None
    if (grid := _head_grid(config)) is None:
        return None
    key_heads, sharing = grid
    first = 2 * key_heads * config.count("linear_key_head_dim") if name.endswith(AFTER_QUERIES_AND_KEYS) else 0
    values = np.arange(first, rows).reshape(sharing, key_heads, -1).swapaxes(0, 1)
    return np.concatenate([np.arange(first), values.ravel()])


def value_head_grid(config: Config, name: str) -> tuple[int, int] | None:
    """DeltaNet's output projection has its heads along the columns. Those cannot be put back, as a quantised block
    can span two heads; its input is reordered to match instead."""
    return _head_grid(config) if name.endswith(".linear_attn.out_proj.weight") else None


def _head_grid(config: Config) -> tuple[int, int] | None:
    key_heads = config.count("linear_num_key_heads")
    grid = key_heads, config.count("linear_num_value_heads") // key_heads
    return None if 1 in grid else grid
