"""SmolLM3: Llama, except that some layers have no RoPE (*NoPE*). Those match keys by content, at any distance."""

from refimpl.cache_spec import Paged
from refimpl.checkpoints.config import Config
from refimpl.checkpoints.weights import Weights
from refimpl.models import llama


class Attention(llama.Attention):
    def __init__(self, config: Config, weights: Weights, layer: int) -> None:
        super().__init__(config, weights, layer)
        interval = config.count("no_rope_layer_interval", 4)
        every_few = [int((index + 1) % interval > 0) for index in range(config.layers)]
        if not config.per_layer("no_rope_layers", every_few, 1, 0)[layer]:  # despite its name, 1 means RoPE
            self.rope = lambda x, positions: x
            self.memory = Paged(self.heads, (0.0,) * len(self.memory.frequencies))


class SmolLM3(llama.Llama):
    attention = Attention
    tied_by_default = True
    no_window = "use_sliding_window", False
