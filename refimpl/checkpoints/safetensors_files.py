"""The tensors of a safetensors checkpoint, memory-mapped: nothing is read until it is used."""

import json
import mmap
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from refimpl.checkpoints.checkpoint import Tensors
from refimpl.checkpoints.config import read_json
from refimpl.checkpoints.stored_types import FLOATS, Shape, float_dtype
from refimpl.support.errors import KVFlashError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# What a multimodal checkpoint puts in place of the starts of our names: in most families, and in Gemma 3.
MULTIMODAL_PREFIXES = [
    {"model.": "model.language_model."},
    {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
]


def shard_names(folder: Path) -> list[str]:
    """Saving a sharded model again as one file leaves its index behind, so that file comes first."""
    if not (folder / INDEX).is_file():
        return [SINGLE]
    shards = read_json(folder / INDEX).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise KVFlashError(f"{folder / INDEX} needs a weight_map from tensor names to files in its own folder")
    return [SINGLE] if SINGLE not in names and (folder / SINGLE).is_file() else sorted(set(names))


def _same_values(one: np.ndarray, other: np.ndarray) -> bool:
    if one.dtype == other.dtype:
        return one.tobytes() == other.tobytes()
    return np.array_equal(one.astype(np.float32), other.astype(np.float32))


class SafetensorsFiles(Tensors):
    """A folder's tensors, by name. Models ask for `model.*`, even where the files say `model.language_model.*`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries: dict[str, tuple[memoryview, dict[str, Any]]] = {}
        for name in shard_names(folder):
            self._open(folder / name)
        used = (each for each in MULTIMODAL_PREFIXES if any(name.startswith(each["model."]) for name in self._entries))
        self._prefixes, self._unread = next(used, {}), set(self._entries)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._entries

    def tie_embeddings(self, shape: Shape) -> bool:
        """As in transformers, the one matrix may be stored under either name, or under both."""
        if HEAD not in self:
            return True
        if EMBEDDING not in self:
            self._entries[self._stored_name(EMBEDDING)] = self._entries[self._stored_name(HEAD)]
            return True
        embedding, head = (np.array_split(self.tensor(name, shape), 256) for name in (EMBEDDING, HEAD))
        return all(map(_same_values, embedding, head))

    def refuse_unread(self) -> None:
        if self._unread:
            raise KVFlashError(f"{self.folder} has a tensor {min(self._unread)}; kvflash cannot run this variant")

    def matrix_types(self) -> set[str]:
        """Of all the tensors with two axes or more, as safetensors spells them."""
        return {entry["dtype"] for _, entry in self._entries.values() if len(entry["shape"]) > 1}

    def matrix_shape(self, name: str) -> tuple[int, int]:
        shape = self._entries[self._stored_name(name)][1]["shape"] if name in self else []
        if len(shape) != 2 or 0 in shape:
            raise KVFlashError(f"the checkpoint in {self.folder} has no matrix {name}")
        return shape[0], shape[1]

    def stored_type(self, name: str, shape: Shape) -> str:
        name = self._stored_name(name)
        if name not in self._entries:
            raise KVFlashError(f"the checkpoint in {self.folder} has no tensor {name} (expected shape {list(shape)})")
        _, entry = self._entries[name]
        self._unread.discard(name)
        if entry["dtype"].lower() not in FLOATS:
            raise KVFlashError(
                f"tensor {name} is {entry['dtype']}, so this checkpoint is quantised; use a BF16, F16 or F32 one"
            )
        if tuple(entry["shape"]) != shape:
            raise KVFlashError(f"tensor {name} has shape {entry['shape']}, and config.json implies {list(shape)}")
        return entry["dtype"].lower()

    def tensor(self, name: str, shape: Shape) -> np.ndarray:
        dtype = float_dtype(self.stored_type(name, shape))
        data, entry = self._entries[self._stored_name(name)]
        start, stop = entry["data_offsets"]
        return np.frombuffer(data[start:stop], dtype).reshape(shape)

    def _stored_name(self, name: str) -> str:
        start = name.partition(".")[0] + "."
        return self._prefixes[start] + name.removeprefix(start) if start in self._prefixes else name

    def _open(self, path: Path) -> None:
        if not path.is_file():
            raise KVFlashError(f"{path} is missing; a folder needs safetensors weights; name a GGUF file itself")
        try:
            with path.open("rb") as file, safe_open(path, framework="numpy"):  # the library vets the header for us
                content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except SafetensorError as error:
            raise KVFlashError(f"{path} is cut off or damaged ({error}); download it again") from error
        except PermissionError as error:
            raise KVFlashError(f"cannot read {path}: {error.strerror}") from error
        except (OSError, MemoryError) as error:
            raise KVFlashError(
                f"the system cannot map {path} into memory ({error}); allow more virtual memory "
                "(on Windows, a larger paging file), or move the file to a local disk"
            ) from error
        # The library hands out copies only, so find each tensor's bytes ourselves.
        data_start = 8 + int.from_bytes(content[:8], "little")
        header, data = json.loads(bytes(content[8:data_start])), content[data_start:]
        self._entries |= {name: (data, entry) for name, entry in header.items() if name != "__metadata__"}
