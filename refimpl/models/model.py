"""What every family has in common: token ids in, logits out, and nothing remembered in between."""

import json
from abc import ABC, abstractmethod
from functools import cached_property

import xxhash

from refimpl.errors import KVFlashError
from refimpl.layout import Cache, LayerMemory
from refimpl.models.config import Config
from refimpl.models.tokenizer import Tokenizer
from refimpl.models.weights import Weights
from refimpl.ops.types import Array

NO_EFFECT_ON_RESULTS = {"transformers_version", "_name_or_path"}


class Model(ABC):
    """Weights and a forward pass. What a text leaves behind is in a cache, so contexts can share a model."""

    layout: list[LayerMemory]  # what each layer remembers
    needs_bos = False  # whether every text must start with `bos_token_id`, even if the tokenizer does not add it
    tied_by_default = False

    # Set by `load_model`, from the files beside the weights.
    name: str
    tokenizer: Tokenizer | None
    stop_ids: frozenset[int]

    def __init__(self, config: Config, weights: Weights) -> None:
        config.only("is_causal", True)
        config.only("attn_logit_softcapping", None)
        self.config, self.device, self.ops = config, weights.device, weights.ops
        self.vocab_size = config.count("vocab_size")
        self.width = config.width
        self.max_ctx = config.count("max_position_embeddings")
        self.embedding = weights.matrix("model.embed_tokens.weight", self.vocab_size, self.width)
        tied = config.flag("tie_word_embeddings", self.tied_by_default)
        self.lm_head = self.embedding if tied else weights.matrix("lm_head.weight", self.vocab_size, self.width)
        self._source = weights.source

    def embed(self, ids: Array) -> Array:
        """[T] -> [T, E]."""
        return self.ops.embed(self.embedding, ids)

    @abstractmethod
    def forward(self, ids: Array, cache: Cache) -> Array:
        """One batch through all the layers and the final norm. [T] -> [T, E]."""

    def logits(self, hidden: Array) -> Array:
        """[T, E] -> [T, V]."""
        return self.ops.linear(hidden, self.lm_head)

    @cached_property
    def fingerprint(self) -> str:
        """Differs if any setting or any bit of a weight does, and is the same on both devices."""
        settings = {key: value for key, value in self.config.values.items() if key not in NO_EFFECT_ON_RESULTS}
        return xxhash.xxh3_128_hexdigest(json.dumps([settings, self._source.fingerprint()], sort_keys=True).encode())


def checked_model(model: object) -> Model:
    if not isinstance(model, Model):
        raise KVFlashError(f"expected a model from load_model, not {model!r}")
    return model
