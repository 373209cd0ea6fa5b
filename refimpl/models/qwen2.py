"""Qwen2 and Qwen2.5: Llama, with biases on q, k and v. Every layer is paged."""

from refimpl.checkpoints.config import Config
from refimpl.models import llama


class Attention(llama.Attention):
    def biases(self, config: Config) -> tuple[bool, bool]:
        return True, False


class Qwen2(llama.Llama):
    attention = Attention
    no_window = "use_sliding_window", False  # Qwen ignores `sliding_window` unless this is set
