"""Telling from a model's name which container it comes in."""

from refimpl.checkpoints.checkpoint import Checkpoint
from refimpl.checkpoints.folder import FolderCheckpoint
from refimpl.checkpoints.gguf.checkpoint import GgufCheckpoint
from refimpl.checkpoints.gguf.files import is_gguf
from refimpl.checkpoints.gguf.on_the_hub import has_a_model
from refimpl.checkpoints.hub import NoConfig
from refimpl.support.errors import FilePath


def open_checkpoint(source: FilePath, config_only: bool = False) -> Checkpoint:
    """A folder, a Hugging Face id, a GGUF file or `owner/repo:QUANT`. `config_only` spares fetching a tokenizer."""
    if is_gguf(source):
        return GgufCheckpoint(source)
    try:
        return FolderCheckpoint(source, config_only)
    except NoConfig:
        if not has_a_model(f"{source}:"):
            raise
    return GgufCheckpoint(f"{source}:")  # with no QUANT, the usual one
