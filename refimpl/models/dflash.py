"""The DFlash draft model: a few Qwen3 layers that guess a *DFlash block* (the root, then mask tokens) in one pass.

They attend to the target's hidden states ("features"), and borrow its embedding and output head. Where config.json
and the tensors disagree, the tensors decide, as converters have been known to copy another model's numbers.
"""

import itertools
import logging

import numpy as np

from refimpl.checkpoints.checkpoint import Tensors
from refimpl.checkpoints.config import FULL, SLIDING, Config
from refimpl.checkpoints.containers import open_checkpoint
from refimpl.checkpoints.weights import FromCheckpoint, Holding, Weights
from refimpl.models import qwen3
from refimpl.models.layers import GatedMLP, Linear, RMSNorm
from refimpl.models.model import Model
from refimpl.ops.formats.kv import FORMATS
from refimpl.ops.types import Array, BlockTable, Rows
from refimpl.support.errors import FilePath, KVFlashError, whole_number

log = logging.getLogger("kvflash")
OWN_SETTINGS = {
    "block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "context_kv_layer_norm", "is_causal",
    "input_embedding_scale", "output_multiplier", "final_logit_softcapping",
}  # fmt: skip


class Layer:
    def __init__(self, config: Config, weights: Weights, sliding: bool, block_size: int) -> None:
        self.device, self.ops = weights.device, weights.ops
        self.attention_norm = RMSNorm(weights.under("input_layernorm"), config.width, config.eps)
        self.attention = qwen3.Attention(config, weights.under("self_attn"), layer=0)
        self.mlp_norm = RMSNorm(weights.under("post_attention_layernorm"), config.width, config.eps)
        self.mlp = GatedMLP(weights.under("mlp"), config.width, config.count("intermediate_size"))
        self.norms_context, self.gate = config.flag("context_kv_layer_norm"), None
        if "gates" in config:  # Laguna's: a gate for each head, or for each of its dimensions
            self.gate = Linear(weights.under("self_attn.g_proj"), config.width, config.count("gates"))
        widened = self.attention.k_proj.weight.dtype == np.float32
        self.kv = "f32" if widened else self.device.defaults.kv  # a GPU's tensor cores need f16

        # `attend` is causal. To let a query see the whole DFlash block, mask it as if it stood this much later.
        self.foresight = 0 if config.flag("is_causal", default=sliding) else block_size - 1
        self.window = config.count("sliding_window", least=self.foresight + 1) + self.foresight if sliding else None

    def __call__(self, h: Array, context: Array, positions: Array) -> Array:
        """The DFlash block h [T, E], the projected features [S, E], the positions of both [S + T] -> [T, E]."""
        attention, seen = self.attention, len(context)
        rows = self.device.zeros((len(positions), h.shape[1]), np.float32)
        rows[:seen] = self.attention_norm(context) if self.norms_context else context  # else once, for all layers
        rows[seen:] = self.attention_norm(h)
        size = attention.heads.size
        q = attention.q_norm(attention.q_proj(rows[seen:]).reshape(len(h), -1, size))
        k = attention.k_norm(attention.k_proj(rows).reshape(len(rows), -1, size))
        v = attention.v_proj(rows).reshape(len(rows), -1, size)
        q, k = attention.rope(q, positions[seen:]), attention.rope(k, positions)

        table = BlockTable(blocks=positions - positions[:1], starts=positions)
        keys, values = self._as_rows(k), self._as_rows(v)
        masked_as = positions[seen:] + self.foresight
        mixed = self.ops.attend(q, keys, values, table, masked_as, attention.heads.scale, self.window)
        if self.gate:
            mixed = self.ops.gate(mixed, self.gate(rows[seen:]).reshape(*mixed.shape[:2], -1), "softplus")
        h = h + attention.o_proj(mixed.reshape(len(h), -1))
        return h + self.mlp(self.mlp_norm(h))

    def _as_rows(self, x: Array) -> Rows:
        """[S, G, D] in the pool's layout. Each row is a block of its own, so no slot is left unwritten."""
        codes = x.astype(FORMATS[self.kv].code_dtype, order="C")[:, :, None]
        return Rows(self.kv, codes, self.device.zeros((*x.shape[:2], 1, 0), np.float16))


class DFlashDraft:
    def __init__(self, config: Config, weights: Weights, target: Model) -> None:
        """`config` must come from `reconcile`."""
        self.target, self.device, self.ops = target, weights.device, weights.ops
        self.target_layers: tuple[int, ...] = tuple(config.require("target_layer_ids"))
        self.block_size = config.count("block_size", 16, least=2, most=256)
        self.mask_id = config.count("mask_token_id", least=0, most=target.vocab_size - 1)
        self.input_scale = config.number("input_embedding_scale", 1.0)
        self.output_scale, self.cap = config.number("output_multiplier", 1.0), config.cap("final_logit_softcapping")
        config.only("hidden_act", "silu")

        normed = range(len(self.target_layers) if weights.has("aux_hidden_norms.0.weight") else 0)  # Laguna's
        self.feature_norms = [RMSNorm(weights.under(f"aux_hidden_norms.{n}"), config.width, config.eps) for n in normed]
        self.fc = Linear(weights.under("fc"), len(self.target_layers) * config.width, config.width)
        self.context_norm = RMSNorm(weights.under("hidden_norm"), config.width, config.eps)
        kinds = config.per_layer("layer_types", [FULL] * config.layers, FULL, SLIDING)
        self.layers = [
            Layer(config, weights.under(f"layers.{index}"), kind == SLIDING, self.block_size)
            for index, kind in enumerate(kinds)
        ]
        self.norm = RMSNorm(weights.under("norm"), config.width, config.eps)

    def forward(self, features: Array, root: int, position: int) -> Array:
        """The target's features [S, layers * E] just before `position`, and the root there -> hidden states [T, E].

        Row i predicts the token at position + i, with no shift by one.
        """
        ids = np.array([root] + [self.mask_id] * (self.block_size - 1), np.int32)
        positions = self.device.upload(np.arange(position - len(features), position + len(ids), dtype=np.int32))
        if self.feature_norms:
            parts = np.split(features, len(self.feature_norms), axis=1)
            features = np.concatenate([norm(part) for norm, part in zip(self.feature_norms, parts, strict=True)], 1)
        context = self.context_norm(self.fc(features))
        h = self.target.embed(self.device.upload(ids)) * self.input_scale
        for layer in self.layers:
            h = layer(h, context, positions)
        return self.norm(h)

    def logits(self, hidden: Array) -> Array:
        """[T, E] -> [T, V], through the target's head but neither its final norm nor its soft cap."""
        logits = self.ops.linear(hidden, self.target.lm_head) * self.output_scale
        return logits if self.cap is None else self.ops.soft_cap(logits, self.cap)


def is_dflash(source: FilePath) -> bool:
    """Whether this is a DFlash draft model, or a relative that `load_dflash` will refuse by name.

    Its model_type is always qwen3, so only `architectures` tells.
    """
    architectures = str(open_checkpoint(source, config_only=True).config.get("architectures"))
    return any(kind in architectures for kind in ("DFlash", "DSpark", "Domino", "Eagle"))


def load_dflash(source: FilePath, target: Model, window: int = 0) -> DFlashDraft:
    """A `window` above 0 replaces the draft's own, and makes every layer but the last a sliding one."""
    checkpoint = open_checkpoint(source)
    checkpoint.config.only("architectures", ["DFlashDraftModel"])
    tensors = checkpoint.tensors()
    widen = target.holding.widen_floats or target.lm_head.dtype == np.float32
    weights = FromCheckpoint(tensors, target.device, Holding(widen_floats=widen))
    config = reconcile(checkpoint.config, tensors, target)
    if window:
        last = config.per_layer("layer_types", [FULL] * config.layers)[-1]
        config |= {"sliding_window": window, "layer_types": [SLIDING] * (config.layers - 1) + [last]}
    try:
        draft = DFlashDraft(config, Weights(weights, target.device), target)
    except MemoryError as error:
        raise KVFlashError(f"the draft {source} does not fit on the {target.device.description}") from error
    tensors.refuse_unread()
    weights.close()
    return draft


def reconcile(config: Config, tensors: Tensors, target: Model) -> Config:
    """The draft model's config, flattened and corrected by its tensors. Raises if it does not fit the target."""
    own = config.section("dflash_config").values
    if unknown := own.keys() - OWN_SETTINGS:
        raise KVFlashError(f"the draft's dflash_config has {min(unknown)!r}, which plain DFlash does not have")
    config |= own
    width, inputs = tensors.matrix_shape("fc.weight")
    vocab_size = config.count("vocab_size", target.vocab_size)
    for name, size, wanted in (("width", width, target.width), ("vocabulary", vocab_size, target.vocab_size)):
        if size != wanted:
            raise KVFlashError(
                f"the draft's {name} is {size:,} and the target's is {wanted:,}; it is for another model"
            )
    if inputs % width:
        raise KVFlashError(
            f"the draft's fc.weight reads {inputs:,} values, which is no multiple of its width {width:,}"
        )
    config.section("rope_parameters").number("rope_theta", config.get("rope_theta"))  # must be given

    measured = {
        "hidden_size": width,
        "num_hidden_layers": next(i for i in itertools.count() if f"layers.{i}.mlp.up_proj.weight" not in tensors),
        "intermediate_size": tensors.matrix_shape("layers.0.mlp.gate_proj.weight")[0],
    }
    for key, value in measured.items():
        if config.get(key, value) != value:
            log.warning("the draft's config.json says %s = %s; going by its tensors, %s", key, config.get(key), value)
    key_rows, _ = tensors.matrix_shape("layers.0.self_attn.k_proj.weight")
    head_size = config.count("head_dim", key_rows // config.count("num_key_value_heads"))
    layer_ids = _target_layers(config, inputs // width, depth=len(target.layout))
    config |= measured | {"head_dim": head_size, "target_layer_ids": layer_ids}
    return config | _lagunas_additions(config, tensors)


def _lagunas_additions(config: Config, tensors: Tensors) -> dict[str, int | None]:
    """Laguna's draft gates attention, and norms each layer's features. Either means that it norms its context too."""
    gate, heads = "layers.0.self_attn.g_proj.weight", config.count("num_attention_heads")
    if gate not in tensors:
        return {"context_kv_layer_norm": "aux_hidden_norms.0.weight" in tensors or None}
    per_head = tensors.matrix_shape(gate)[0] == heads
    return {"context_kv_layer_norm": True, "gates": heads if per_head else heads * config.count("head_dim")}


def default_target_layers(count: int, depth: int) -> list[int]:
    return [depth // 2] if count == 1 else [round(1 + i * (depth - 4) / (count - 1)) for i in range(count)]


def _target_layers(config: Config, count: int, depth: int) -> list[int]:
    ids = config.get("target_layer_ids", default_target_layers(count, depth))
    if not isinstance(ids, list) or len(ids) != count:
        raise KVFlashError(f"the draft's target_layer_ids are {ids}, but its fc.weight reads {count} layers")
    if max(whole_number("each of target_layer_ids", id_, least=0) for id_ in ids) >= depth:
        raise KVFlashError(f"the draft's target_layer_ids are {ids}, but the target has only {depth} layers")
    return ids
