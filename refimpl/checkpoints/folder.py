"""A Hugging Face checkpoint: a folder with config.json, tokenizer.json and safetensors weights."""

import logging
from typing import Any

from refimpl.checkpoints import hub
from refimpl.checkpoints.checkpoint import Listing
from refimpl.checkpoints.config import eos_ids, generation_settings, read_config, read_optional_json, suppressed
from refimpl.checkpoints.safetensors_files import SafetensorsFiles
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.checkpoints.tokenizer_files import read_tokenizer
from refimpl.checkpoints.yarn_gain import with_lagunas_gain
from refimpl.support.errors import FilePath


class FolderCheckpoint:
    def __init__(self, source: FilePath, config_only: bool = False) -> None:
        self.source, self.folder = source, hub.locate(source, config_only)
        self._as_written = read_config(self.folder)
        self.config = with_lagunas_gain(self._as_written)

    def tokenizer(self, needs_bos: bool) -> Tokenizer | None:
        if not (self.folder / "tokenizer.json").is_file():
            return None
        return read_tokenizer(self.folder, self.config.count("bos_token_id", 2, least=0) if needs_bos else None)

    def stop_ids(self, tokenizer: Tokenizer | None) -> frozenset[int]:
        """Every end-of-text id that any of the files names: no single file has them all."""
        advised = self._advice().get("eos_token_id")
        return eos_ids(self.config.get("eos_token_id"), advised, tokenizer and tokenizer.eos_id)

    def generation(self) -> dict[str, Any]:
        advice = self._advice()
        return generation_settings(advice) | suppressed(advice.get("suppress_tokens"), "generation_config.json")

    def listing(self) -> Listing:
        """From config.json alone, as the weights may not be here."""
        return Listing("f32" if self.config.get("dtype", self.config.get("torch_dtype")) == "float32" else "bf16")

    def tensors(self) -> SafetensorsFiles:
        if (self.folder / hub.ADAPTER).is_file():  # which may have been merged already, so it is no refusal
            logging.getLogger("kvflash").warning("ignoring the adapter in %s; %s", self.source, hub.MERGE_IT)
        if self.config is not self._as_written:
            why = "as llama.cpp and vLLM do, and transformers does not"
            logging.getLogger("kvflash").warning("taking Laguna's attention_factor 1.0 for YaRN's usual one, %s", why)
        hub.fetch_weights(self.source, self.folder)
        return SafetensorsFiles(self.folder)

    def _advice(self) -> dict[str, Any]:
        return read_optional_json(self.folder / "generation_config.json")
