"""The sampling that a command or a request gets for the settings that it leaves out."""

from typing import Any

from refimpl.decoding.sampling import Penalties, Sampler

MAX_TOKENS = 32_768  # of an answer: what Qwen advises for a model that reasons first
GREEDY: dict[str, Any] = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}


def advised(generation: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint asks for. As in transformers, it samples only with `do_sample`, but a penalty always counts."""
    if not generation.get("do_sample"):
        return {name: generation[name] for name in ["repetition_penalty"] if name in generation}
    return {"temperature": 1.0} | {name: generation[name] for name in GREEDY if name in generation}


def sampling_for(given: dict[str, Any], generation: dict[str, Any]) -> dict[str, Any]:
    """Checked arguments for `Context.generate`, with the seed settled so that it can be reported.

    Each setting that is None or absent follows the checkpoint, unless a temperature of 0 asks for greedy decoding.
    A `top_k` of 0 or less is no limit.
    """
    given = {name: value for name, value in given.items() if value is not None}
    chosen = GREEDY | ({} if given.get("temperature") == 0 else advised(generation)) | given
    Penalties(chosen["repetition_penalty"])
    top_k = chosen["top_k"] if chosen["top_k"] > 0 else None
    return chosen | vars(Sampler(chosen["temperature"], top_k, chosen["top_p"], chosen.get("seed")))
