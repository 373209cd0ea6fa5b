"""The types that a weight can be stored in, by ggml's names in lower case, and the bytes that each takes."""

import math

import numpy as np

from refimpl.ops.formats.weights import WEIGHT_FORMATS

Shape = tuple[int, ...]

FLOATS = {"f32": 4, "f16": 2, "bf16": 2}  # bytes
GGML_TYPES = {0: "f32", 1: "f16", 30: "bf16"} | {each.ggml_type: name for name, each in WEIGHT_FORMATS.items()}


def float_dtype(stored: str) -> np.dtype:
    if stored != "bf16":
        return np.dtype(f"f{FLOATS[stored]}")
    import ml_dtypes  # it takes half a second, and most GGUF files have no use for it

    return np.dtype(ml_dtypes.bfloat16)


def block_weights(stored: str) -> int:
    """How many neighbours in a row are stored together."""
    return 1 if stored in FLOATS else WEIGHT_FORMATS[stored].block_weights


def stored_bytes(stored: str, shape: Shape) -> int:
    block_bytes = FLOATS[stored] if stored in FLOATS else WEIGHT_FORMATS[stored].block_bytes
    return math.prod(shape) // block_weights(stored) * block_bytes
