"""RoPE's frequencies and their long-context scalings (linear, Llama 3, YaRN), read from a config."""

import math
from typing import NamedTuple

import numpy as np

from refimpl.checkpoints.config import FULL, Config
from refimpl.checkpoints.yarn_gain import usual_gain
from refimpl.support.errors import KVFlashError


class RopeSettings(NamedTuple):
    frequencies: tuple[float, ...]  # radians per position, one for each of the P rotated pairs
    gain: float = 1.0  # YaRN's attention factor


def read_rope(config: Config, head_size: int, layer_type: str | None = None, partial: bool = False) -> RopeSettings:
    """A layer's RoPE. Give `layer_type` if it differs by type. `partial` allows a partial_rotary_factor below 1."""
    rope = _rope_section(config, layer_type)
    kind = rope.only("rope_type", "default", "linear", "llama3", "yarn", "proportional")
    theta, fraction = rope.number("rope_theta", 10_000.0), rope.number("partial_rotary_factor", 1.0)
    if theta <= 1:
        raise KVFlashError(f"rope_theta in {config.origin} must be above 1, not {theta}")
    if not partial and kind != "proportional":
        rope.only("partial_rotary_factor", 1.0)
    span = head_size if kind == "proportional" else int(head_size * fraction)
    if fraction > 1 or span < 2 or span % 2:
        raise KVFlashError(
            f"RoPE turns pairs of dimensions, which head_dim {head_size} and partial_rotary_factor {fraction} "
            f"in {config.origin} do not allow"
        )

    frequencies = 1 / np.float32(theta) ** (np.arange(0, span, 2, dtype=np.float32) / np.float32(span))
    gain = 1.0
    match kind:
        case "linear":
            frequencies = frequencies / rope.number("factor")
        case "llama3":
            frequencies = _llama3(frequencies, rope)
        case "yarn":
            frequencies = _yarn(frequencies, rope, theta)
            gain = rope.number("attention_factor", usual_gain(rope.number("factor")))
        case "proportional":  # Gemma 4: pairs span the whole head, but the low frequencies are zeroed
            frequencies = frequencies / rope.number("factor", 1.0)
            frequencies[int(fraction * head_size) // 2 :] = 0
    if "frequency_divisors" in rope:
        frequencies = _divided(frequencies, rope)
    return RopeSettings(tuple(frequencies.astype(np.float32).tolist()), gain)


def longest_text(config: Config) -> int:
    """The context limit. YaRN extends it, as model cards say to add YaRN without raising `max_position_embeddings`."""
    longest, rope = config.count("max_position_embeddings"), _rope_section(config, None)
    if rope.get("rope_type") == "yarn":
        stretched = int(rope.number("factor") * rope.count("original_max_position_embeddings"))
        longest = max(longest, min(stretched, 2**31 - 1))
    return longest


def _rope_section(config: Config, layer_type: str | None) -> Config:
    """RoPE's settings, from `rope_scaling` and `rope_theta`, or from `rope_parameters`, perhaps keyed by layer type."""
    given = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if layer_type is not None or FULL in given:
        layer_type = layer_type or FULL
        if layer_type not in given:
            raise KVFlashError(f"rope_parameters in config.json has no entry for {layer_type}")
        given = given.section(layer_type)
    gap_fillers = {
        "rope_type": given.get("type"),
        "rope_theta": config.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config.get(
            "original_max_position_embeddings", config.get("max_position_embeddings")
        ),
    }
    return Config(gap_fillers, config.origin) | given.values


def _slow_down(frequencies: np.ndarray, factor: float, extent: np.ndarray) -> np.ndarray:
    """Move each frequency f towards f / factor: not at all where `extent` is 0, all the way where it is 1."""
    extent = np.clip(extent, 0, 1)
    return frequencies * (1 - extent) + frequencies / factor * extent


def _divided(frequencies: np.ndarray, rope: Config) -> np.ndarray:
    """Apply a scaling that is stored as a divisor for each pair, as in GGUF. A huge divisor means no rotation."""
    divisors = rope.get("frequency_divisors")
    listed = isinstance(divisors, list) and len(divisors) == len(frequencies)
    if not listed or not all(isinstance(each, float) and each > 1e-6 for each in divisors):
        raise KVFlashError(f"RoPE's divisors in {rope.origin} must be {len(frequencies)} positive numbers")
    return np.where(np.array(divisors) < 1e20, frequencies / np.array(divisors), 0)


def _llama3(frequencies: np.ndarray, rope: Config) -> np.ndarray:
    turns = frequencies * rope.count("original_max_position_embeddings") / (2 * math.pi)  # over the trained length
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise KVFlashError("high_freq_factor in config.json must be above low_freq_factor")
    return _slow_down(frequencies, rope.number("factor"), (high - turns) / (high - low))


def _yarn(frequencies: np.ndarray, rope: Config, theta: float) -> np.ndarray:
    rope.only("truncate", True)
    rope.only("mscale", None)
    rope.only("mscale_all_dim", None)
    pairs, trained_length = len(frequencies), rope.count("original_max_position_embeddings")

    def pair_that_makes(turns: float) -> float:  # full rotations over the trained length
        return pairs * math.log(trained_length / (2 * math.pi * turns)) / math.log(theta)

    first = max(math.floor(pair_that_makes(rope.number("beta_fast", 32))), 0)
    last = min(math.ceil(pair_that_makes(rope.number("beta_slow", 1))), 2 * pairs - 1)
    return _slow_down(frequencies, rope.number("factor"), (np.arange(pairs) - first) / ((last - first) or 0.001))
