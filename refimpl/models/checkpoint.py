"""The tensors of a safetensors checkpoint, memory-mapped: nothing is read until it is used."""

import json
import mmap
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from refimpl.errors import KVFlashError
from refimpl.models.config import read_json

INDEX = "model.safetensors.index.json"
DTYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
MULTIMODAL_PREFIX = "model.language_model."


def shard_names(folder: Path) -> list[str]:
    if not (folder / INDEX).is_file():
        return ["model.safetensors"]
    shards = read_json(folder / INDEX).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise KVFlashError(f"{folder / INDEX} needs a weight_map from tensor names to files in its own folder")
    return sorted(set(names))


class Checkpoint:
    """Models ask for `model.*`, even where the files say `model.language_model.*`. Other tensors are never read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries: dict[str, tuple[memoryview, dict[str, Any]]] = {}
        for name in shard_names(folder):
            self._open(folder / name)
        self._multimodal = any(name.startswith(MULTIMODAL_PREFIX) for name in self._entries)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._entries

    def matrix_types(self) -> set[str]:
        """Of all the tensors with two axes or more, as safetensors spells them."""
        return {entry["dtype"] for _, entry in self._entries.values() if len(entry["shape"]) > 1}

    def matrix_shape(self, name: str) -> tuple[int, int]:
        """For the rare model whose config.json cannot be trusted with a size."""
        shape = self._entries[self._stored_name(name)][1]["shape"] if name in self else []
        if len(shape) != 2 or 0 in shape:
            raise KVFlashError(f"the checkpoint in {self.folder} has no matrix {name}")
        return shape[0], shape[1]

    def tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """A read-only view of the file, in its stored type."""
        name = self._stored_name(name)
        if name not in self._entries:
            raise KVFlashError(f"the checkpoint in {self.folder} has no tensor {name} (expected shape {list(shape)})")
        data, entry = self._entries[name]
        if entry["dtype"] not in DTYPES:
            raise KVFlashError(
                f"tensor {name} is {entry['dtype']}, so this checkpoint is quantised; use a BF16, F16 or F32 one"
            )
        if tuple(entry["shape"]) != shape:
            raise KVFlashError(f"tensor {name} has shape {entry['shape']}, and config.json implies {list(shape)}")
        start, stop = entry["data_offsets"]
        return np.frombuffer(data[start:stop], DTYPES[entry["dtype"]]).reshape(shape)

    def _stored_name(self, name: str) -> str:
        if self._multimodal and name.startswith("model."):
            return MULTIMODAL_PREFIX + name.removeprefix("model.")
        return name

    def _open(self, path: Path) -> None:
        if not path.is_file():
            raise KVFlashError(f"{path} is missing; kvflash reads safetensors weights, not GGUF or PyTorch files")
        try:
            with safe_open(path, framework="numpy"), path.open("rb") as file:  # the library vets the header for us
                content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (SafetensorError, OSError) as error:
            raise KVFlashError(f"{path} is cut off, damaged or unreadable ({error}); download it again") from error
        # The library hands out copies only, so find each tensor's bytes ourselves.
        data_start = 8 + int.from_bytes(content[:8], "little")
        header, data = json.loads(bytes(content[8:data_start])), content[data_start:]
        self._entries |= {name: (data, entry) for name, entry in header.items() if name != "__metadata__"}
