"""The types that llama.cpp's Q4_K_M recipe gives a model's matrices, so that random weights cost what real ones do."""

import re

from refimpl.checkpoints.checkpoint import Listing
from refimpl.checkpoints.config import Config
from refimpl.checkpoints.gguf.reordering import value_head_grid
from refimpl.checkpoints.stored_types import Shape, block_weights

ROUTERS = ("mlp.gate.weight", "shared_expert_gate.weight", "router.proj.weight")
SENSITIVE = re.compile(r"layers\.(\d+)\..*(v_proj|in_proj_qkv|down_proj)")
FOR_SHORT_ROWS = {"q4_k": "q5_0", "q6_k": "q8_0"}  # where 256 does not divide a row


class UsualMix(Listing):
    """Q4_K, with Q6_K for the output head and for the value and down projections of half of the layers."""

    def __init__(self, config: Config, tied: bool) -> None:
        self.config, self.head = config, "model.embed_tokens.weight" if tied else "lm_head.weight"

    def stored_type(self, name: str, shape: Shape) -> str:
        if name.endswith(ROUTERS):
            return "f32"
        sensitive = SENSITIVE.search(name)
        wanted = "q6_k" if name == self.head or (sensitive and self._gets_more_bits(int(sensitive[1]))) else "q4_k"
        return next(each for each in (wanted, FOR_SHORT_ROWS[wanted], "bf16") if shape[-1] % block_weights(each) == 0)

    def column_grid(self, name: str) -> tuple[int, int] | None:
        return value_head_grid(self.config, name)  # as in a real file, where it costs a copy

    def _gets_more_bits(self, layer: int) -> bool:
        """The first eighth, the last eighth, and every third layer between them."""
        layers = self.config.layers
        return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
