"""The base class of every model family: token ids in, logits out, with all state in the cache."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

import xxhash

from refimpl.cache_spec import Cache, LayerMemory
from refimpl.checkpoints.config import Config
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.checkpoints.weights import Holding, Weights
from refimpl.models.expert_placement import Placement
from refimpl.models.rotary import longest_text
from refimpl.ops.types import Array
from refimpl.support.errors import KVFlashError

NO_EFFECT_ON_RESULTS = {"transformers_version", "_name_or_path"}


class Model:
    """Weights and a forward pass. A text's keys and values live in its own cache, so contexts can share a model."""

    layers: list[Any]  # each like `layers.Layer`; a family's constructor sets these and `norm`
    norm: Callable[[Array], Array]
    needs_bos = False  # whether every text must start with `bos_token_id`, even if the tokenizer does not add it
    tied_by_default = False  # whether the output head is the embedding, if the config does not say

    # Set by `load_model`, from the files beside the weights.
    name: str
    tokenizer: Tokenizer | None
    stop_ids: frozenset[int]
    suppressed_ids: tuple[int, ...] = ()  # tokens that it must never write
    generation: dict[str, Any]  # the publisher's advice on sampling, under the keys of generation_config.json
    holding: Holding  # whether the weights were widened to float32
    step_bytes: int  # the stored size of the weights that decoding one token reads
    placement: Placement | None  # which experts are hot, if the GPU's memory is capped
    arithmetic: str  # names the precision in use, as it changes a result's last bits; part of the prefix cache's key

    def __init__(self, config: Config, weights: Weights) -> None:
        config.only("is_causal", True)
        config.only("attn_logit_softcapping", None)
        self.config, self.device, self.ops = config, weights.device, weights.ops
        self.vocab_size = config.count("vocab_size")
        self.width = config.width
        self.max_ctx = longest_text(config)
        self.embedding = weights.matrix("model.embed_tokens.weight", self.vocab_size, self.width)
        tied = config.flag("tie_word_embeddings", self.tied_by_default)
        self.lm_head = self.embedding if tied else weights.matrix("lm_head.weight", self.vocab_size, self.width)
        self._source = weights.source

    @cached_property
    def layout(self) -> list[LayerMemory]:
        """The kind of cache that each layer needs: paged, sliding, shared or recurrent."""
        return [layer.mixer.memory for layer in self.layers]

    def embed(self, ids: Array) -> Array:
        """[T] -> [T, E]."""
        return self.ops.embed(self.embedding, ids)

    def forward(self, ids: Array, cache: Cache) -> Array:
        """One batch through all the layers and the final norm. [T] -> [T, E]."""
        h = self.embed(ids)
        for index, layer in enumerate(self.layers):
            h = layer(h, cache)
            cache.leave_layer(index, h)
        return self.norm(h)

    def logits(self, hidden: Array) -> Array:
        """[T, E] -> [T, V]."""
        return self.ops.linear(hidden, self.lm_head)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the settings and of every bit of the weights. It is the same on both devices."""
        settings = {key: value for key, value in self.config.values.items() if key not in NO_EFFECT_ON_RESULTS}
        return xxhash.xxh3_128_hexdigest(json.dumps([settings, self._source.fingerprint()], sort_keys=True).encode())


def checked_model(model: object) -> Model:
    if not isinstance(model, Model):
        raise KVFlashError(f"expected a model from load_model, not {model!r}")
    return model
