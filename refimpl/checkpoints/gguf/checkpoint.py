"""A GGUF model as a `Checkpoint`. All but the weights comes from its header."""

from typing import Any

from refimpl.checkpoints.config import generation_settings, suppressed
from refimpl.checkpoints.gguf.dialects import translated
from refimpl.checkpoints.gguf.drafts import DRAFTS
from refimpl.checkpoints.gguf.files import Files
from refimpl.checkpoints.gguf.ollama import OLLAMA
from refimpl.checkpoints.gguf.settings import read_settings
from refimpl.checkpoints.gguf.tensors import GgufTensors
from refimpl.checkpoints.gguf.vocabulary import Vocabulary
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.support.errors import FilePath

DIALECTS = [*OLLAMA, *DRAFTS]
SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "penalty_repeat"}


class GgufCheckpoint:
    def __init__(self, source: FilePath) -> None:
        self._stored = Files.open(source)
        self.files = translated(self._stored, DIALECTS)
        self.config = read_settings(self.files)
        self.vocabulary = Vocabulary(self.files.keys, self.files.name)

    def tokenizer(self, needs_bos: bool) -> Tokenizer | None:
        return self.vocabulary.tokenizer(needs_bos)

    def stop_ids(self, tokenizer: Tokenizer | None) -> frozenset[int]:
        return self.vocabulary.stop_ids(tokenizer)

    def generation(self) -> dict[str, Any]:
        """GGUF has no do_sample: llama.cpp samples unless the temperature is 0."""
        stored = {name: self.files.keys.get(f"general.sampling.{key}") for name, key in SAMPLING_KEYS.items()}
        settings = {name: round(value, 6) for name, value in generation_settings(stored).items()}  # they were float32
        if settings.keys() - {"repetition_penalty"}:
            settings["do_sample"] = settings.get("temperature", 1) > 0
        return settings | suppressed(self.vocabulary.numbers_in("suppress_tokens"), self.files.name)

    def listing(self) -> GgufTensors:
        return GgufTensors(self.files, self.config)

    def tensors(self) -> GgufTensors:
        return GgufTensors(translated(self._stored.downloaded(), DIALECTS), self.config)
