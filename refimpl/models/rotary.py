"""RoPE's frequencies, from the several ways in which configs spell them."""

import math
from typing import NamedTuple

import numpy as np

from refimpl.errors import KVFlashError
from refimpl.models.config import Config


class RopeSettings(NamedTuple):
    frequencies: tuple[float, ...]  # radians per position, one for each pair of dimensions that turns
    gain: float = 1.0


def read_rope(config: Config, head_size: int, default_theta: float = 10_000.0) -> RopeSettings:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise KVFlashError(f"the RoPE settings in config.json must be an object, not {given!r}")
    fillers = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = Config(fillers | {"rope_type": given.get("type")} | Config(given).values)

    turned = int(head_size * rope.number("partial_rotary_factor", 1.0))
    theta = rope.number("rope_theta", default_theta)
    frequencies = 1 / np.float32(theta) ** (np.arange(0, turned, 2, dtype=np.float32) / np.float32(turned))
    gain = 1.0
    match rope.only("rope_type", "default", "linear", "llama3", "yarn"):
        case "linear":
            frequencies = frequencies / rope.number("factor")
        case "llama3":
            frequencies = _llama3(frequencies, rope)
        case "yarn":
            frequencies = _yarn(frequencies, rope, theta)
            gain = rope.number("attention_factor", 0.1 * math.log(max(rope.number("factor"), 1)) + 1)
    return RopeSettings(tuple(frequencies.astype(np.float32).tolist()), gain)


def _slow_down(frequencies: np.ndarray, factor: float, extent: np.ndarray) -> np.ndarray:
    """Move each frequency f towards f / factor: not at all where `extent` is 0, all the way where it is 1."""
    extent = np.clip(extent, 0, 1)
    return frequencies * (1 - extent) + frequencies / factor * extent


def _llama3(frequencies: np.ndarray, rope: Config) -> np.ndarray:
    turns = frequencies * rope.count("original_max_position_embeddings") / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return _slow_down(frequencies, rope.number("factor"), (high - turns) / (high - low))


def _yarn(frequencies: np.ndarray, rope: Config, theta: float) -> np.ndarray:
    rope.only("truncate", True)
    rope.only("mscale", None)
    pairs, trained_length = len(frequencies), rope.count("original_max_position_embeddings")

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(trained_length / (2 * math.pi * turns)) / math.log(theta)

    first = max(math.floor(pair_that_makes(rope.number("beta_fast", 32))), 0)
    last = min(math.ceil(pair_that_makes(rope.number("beta_slow", 1))), 2 * pairs - 1)
    return _slow_down(frequencies, rope.number("factor"), (np.arange(pairs) - first) / ((last - first) or 0.001))
