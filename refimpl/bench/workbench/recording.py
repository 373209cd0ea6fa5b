"""A recording: one text's keys, and at some moments the queries that a policy would see and the attention to come."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from refimpl.cache_spec import Heads, Paged
from refimpl.support.errors import KVFlashError
from refimpl.support.output_files import writing
from refimpl.support.tensor_file import TensorFile, tensor_file_kind, write_tensor_file

FORMAT, VERSION = "kvflash-recording", 1
RECORDING = tensor_file_kind("a recording", FORMAT)


class Moment(NamedTuple):
    """A place for a reselect."""

    task: str  # as in a `Trial`
    length: int  # the tokens of the text that have been read
    upcoming: list[int]  # the question, if one follows
    source: list[int]  # the chunks that hold its answer
    queries: np.ndarray  # the latest, after RoPE: [L, W, H, D]
    mass: np.ndarray  # the share of attention that each chunk really got next: [N]. The rest went to newer tokens


@dataclass(frozen=True)
class Recording:
    model: str  # as it was given to `load_model`
    vocab_size: int
    paged: Paged
    tokens: list[int]
    keys: np.ndarray  # of the complete chunks, after RoPE: [L, N, C, G, D]
    moments: list[Moment]  # in the order of their lengths
    frequencies: np.ndarray  # each paged layer's: [L, P]

    @property
    def chunk(self) -> int:
        return self.keys.shape[2]

    def save(self, path: Path) -> None:
        """As safetensors with a checksum. Keys and queries are rounded to float16, which halves the file."""
        tensors = {"tokens": np.array(self.tokens, np.int32), "keys": self.keys.astype(np.float16)}
        for index, moment in enumerate(self.moments):
            tensors |= {f"queries.{index}": moment.queries.astype(np.float16), f"mass.{index}": moment.mass}
        about = {"model": self.model, "vocab_size": self.vocab_size, **asdict(self.paged)}
        about["each_layers_frequencies"] = self.frequencies.tolist()
        about["moments"] = [[moment.task, moment.length, moment.upcoming, moment.source] for moment in self.moments]
        RECORDING.refuse_others(path)
        with writing(path):
            write_tensor_file(path, {"format": FORMAT, "version": str(VERSION), "about": json.dumps(about)}, tensors)

    @classmethod
    def load(cls, path: Path) -> "Recording":
        try:
            with path.open("rb") as file:
                container = TensorFile(file)
                if container.metadata.get("format") != FORMAT:
                    raise ValueError("is not a recording")
                if (version := container.metadata.get("version")) != str(VERSION):
                    raise ValueError(f"has format version {version} and this kvflash reads {VERSION}")
                tensors, about = container.read(), json.loads(container.metadata["about"])
        except OSError as error:
            raise KVFlashError(f"cannot read {path}: {error.strerror}") from error
        except ValueError as error:
            raise KVFlashError(f"the file {path} {error}; make one with `kvflash bench record`") from error
        moments = [
            Moment(task, length, upcoming, source, tensors[f"queries.{i}"].astype(np.float32), tensors[f"mass.{i}"])
            for i, (task, length, upcoming, source) in enumerate(about["moments"])
        ]
        paged = Paged(Heads(**about["heads"]), tuple(about["frequencies"]))
        tokens, keys = tensors["tokens"].tolist(), tensors["keys"].astype(np.float32)
        frequencies = about.get("each_layers_frequencies", [paged.frequencies] * len(keys))  # absent if all are alike
        return cls(about["model"], about["vocab_size"], paged, tokens, keys, moments, np.array(frequencies, np.float32))
