"""The golden GGUF files, the two published ones, and a writer for spoiled copies. None needs the gguf package."""

import math
import os
import struct
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

from refimpl import KVFlashError
from refimpl.checkpoints.gguf.files import Files
from refimpl.checkpoints.gguf.header import SCALARS, Strings
from refimpl.checkpoints.stored_types import GGML_TYPES

COMMITTED = Path(__file__).parent / "fixtures" / "gguf"
OTHERS = Path(__file__).parents[2] / "shared" / "golden" / "gguf"
QUANTISED = ["llama_quant", "qwen35moe_quant"]
GOLDEN = [
    *QUANTISED, "gemma3", "qwen2_split", "gemma3_62_layers", "gemma4", "gemma4_edge", "laguna", "llama",
    "llama_rope_freqs", "qwen2", "qwen3", "qwen35", "qwen35_merged_mtp", "qwen35moe", "qwen35moe_fused_mtp",
]  # fmt: skip
PUBLISHED = {"smollm2": "SmolLM2-135M-Instruct.Q4_1.gguf", "gemma3": "gemma-3-270m-q4_k_m.gguf"}


def present(path):
    if not path.exists():
        pytest.skip(f"{path.name} is not part of the repository, and is absent from {path.parent}")
    return path


def golden(name):
    """The file, or its first part. `expected.npz` and `tokens.json` lie beside it."""
    return min(present(COMMITTED / name if (COMMITTED / name).exists() else OTHERS / name).glob("*.gguf"))


def expected(name):
    with np.load(golden(name).with_name("expected.npz")) as arrays:
        return arrays["ids"].tolist(), arrays["logits"]


def published(name):
    """The file, and llama.cpp's answers on it."""
    folder = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "kvflash-test-gguf")
    return present(folder / PUBLISHED[name]), dict(np.load(present(OTHERS / "real" / f"{name}.npz")))


def contents(path):
    """Its keys, and its tensors as {name: (type, shape, bytes)}."""
    files = Files.open(path)
    keys = {key: value.decoded() if isinstance(value, Strings) else value for key, value in files.keys.items()}
    return keys, {name: (t.entry.type, t.entry.shape, t.bytes().tobytes()) for name, t in files.tensors.items()}


def floats(array):
    return "f32", np.shape(array), np.asarray(array, np.float32).tobytes()


def spoiled(name, tmp_path, keys=None, tensors=None):
    """A copy of a golden file with these keys and tensors changed. None removes one."""
    changed = (old | (new or {}) for old, new in zip(contents(golden(name)), (keys, tensors), strict=True))
    return write(tmp_path / "model.gguf", *({k: v for k, v in each.items() if v is not None} for each in changed))


def write(path, keys, tensors):
    """A tensor's type is its name or its number."""
    type_ids, table, data = {name: number for number, name in GGML_TYPES.items()}, b"", bytearray()
    for name, (kind, shape, content) in tensors.items():
        place = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_ids.get(kind, kind), len(data))
        table += _string(name) + place
        data += content + bytes(-len(content) % 32)
    header = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(keys))
    header += b"".join(_string(key) + _value(value) for key, value in keys.items()) + table
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path


def _string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value):
    if isinstance(value, str):
        return struct.pack("<I", 8) + _string(value)
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(_string, value))
    array = np.asarray(value)
    kind = next(kind for kind, code in SCALARS.items() if np.dtype(code) == array.dtype)
    return (struct.pack("<IIQ", 9, kind, len(array)) if array.ndim else struct.pack("<I", kind)) + array.tobytes()


ODD_VALUES = [
    None,
    "text",
    "",
    -1,
    0,
    1,
    3,
    0.5,
    float("nan"),
    2**31 - 1,
    2**62,
    True,
    [0, 1],
    [0.5],
    ["a"],
    np.zeros(0),
]


@st.composite
def damaged(draw, keys, tensors):
    """With up to three faults: a key with an odd value, or a tensor that is gone, renamed or reshaped."""
    keys, tensors = dict(keys), dict(tensors)
    for _ in range(draw(st.integers(1, 3))):
        if draw(st.integers(0, 3)):
            keys[draw(st.sampled_from(sorted(keys)))] = draw(st.sampled_from(ODD_VALUES))
            continue
        name, other = (draw(st.sampled_from(sorted(tensors))) for _ in range(2))
        kind, shape, content = stored = tensors.pop(name)
        flat, swapped = (kind, (math.prod(shape),), content), (kind, shape[::-1], content)
        tensors |= draw(st.sampled_from([{}, {other: stored}, {f"{name}.0": stored}, {name: flat}, {name: swapped}]))
    return {key: value for key, value in keys.items() if value is not None}, tensors


@contextmanager
def runs_or_is_refused_in_a_line():
    """And takes little memory, either way."""
    tracemalloc.start()
    try:
        yield
    except KVFlashError as refusal:
        assert "\n" not in str(refusal) and len(str(refusal)) < 1000
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 64 << 20
