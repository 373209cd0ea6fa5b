"""YaRN's gain, or *attention factor*: the number that multiplies RoPE's cosines and sines.

A checkpoint that gives one is obeyed, with one exception. Laguna's early configs say 1.0, and llama.cpp and vLLM run
them with the usual gain all the same. Its publisher later wrote the usual gain into XS.2's config, in place of the 1.0.
"""

import math

from refimpl.checkpoints.config import FULL, Config


def usual_gain(factor: float) -> float:
    """For a context that is stretched by this factor."""
    return 0.1 * math.log(max(factor, 1)) + 1


def with_lagunas_gain(config: Config) -> Config:
    """Without a gain of 1.0 that Laguna does not mean. Any other config is returned itself."""
    if config.get("model_type") != "laguna":
        return config
    ropes = config.section("rope_parameters")
    full = ropes.section(FULL)
    if full.get("attention_factor") != 1:
        return config
    others = {key: value for key, value in ropes.get(FULL).items() if key != "attention_factor"}
    return config | {"rope_parameters": ropes.values | {FULL: others}}
