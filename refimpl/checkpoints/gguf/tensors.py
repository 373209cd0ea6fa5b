"""A GGUF file's tensors under their Hugging Face names, with the converter's changes undone."""

import re

import numpy as np

from refimpl.checkpoints.checkpoint import Tensors
from refimpl.checkpoints.config import Config
from refimpl.checkpoints.gguf.files import Files
from refimpl.checkpoints.gguf.reordering import stored_rows, value_head_grid
from refimpl.checkpoints.stored_types import FLOATS, Shape, float_dtype
from refimpl.ops.formats.weights import QuantisedMatrix
from refimpl.support.errors import KVFlashError

# Our name, less any "model." and "layers.N.", -> GGUF's, less "blk.N.". An ending such as ".weight" carries over.
NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.g_proj": "attn_gate",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    # Mixtures of experts
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_proj": "ffn_gate_exps.weight",
    "mlp.experts.up_proj": "ffn_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "mlp.experts.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    # DeltaNet
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    # Gemma
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_proj": "ffn_gate_exps.weight",
    "experts.up_proj": "ffn_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    # DFlash drafts
    "fc": "dflash.fc",
    "hidden_norm": "dflash.hidden_norm",
    "aux_hidden_norms": "dflash.aux_hidden_norm",
}
OUR_NAME = re.compile(r"(?:model\.)?(?:layers\.(\d+)\.)?(.*?)((?:\.\d+)?\.weight|\.bias)?")
WITH_POST_ATTENTION_NORM = {"qwen3_5", "qwen3_5_moe", "gemma3", "gemma4"}  # they keep that name
WITH_ONE_ADDED_TO_NORMS = {"qwen3_5", "qwen3_5_moe", "gemma3"}

# A tensor that may be stored as rows of a larger one -> that one, and where the rows start:
# at 0, or so many times their own number from the end.
FUSED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", -2),
    "attn_v": ("attn_qkv", -1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", -1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", -1),
    "ffn_gate_exps": ("ffn_gate_up_exps", 0),
    "ffn_up_exps": ("ffn_gate_up_exps", -1),
}


class GgufTensors(Tensors):
    def __init__(self, files: Files, config: Config) -> None:
        self.file_name, self.config, self.family = files.name, config, config.get("model_type")
        self._stored = files.tensors
        self._asked: dict[str, dict[str, int]] = {}  # by stored tensor: the rows that each of our names took from it

    def __contains__(self, name: str) -> bool:
        return self._find(name)[0] in self._stored

    def stored_type(self, name: str, shape: Shape) -> str:
        return self._stored[self._place(name, shape)[0]].entry.type

    def matrix_shape(self, name: str) -> tuple[int, int]:
        stored_name, start = self._find(name)
        shape = self._stored[stored_name].entry.shape if name in self and start is None else ()
        if len(shape) != 2:
            raise KVFlashError(f"{self.file_name} has no matrix {self._stored_name(name)}")
        return shape[0], shape[1]

    def column_grid(self, name: str) -> tuple[int, int] | None:
        return value_head_grid(self.config, name)

    def tensor(self, name: str, shape: Shape) -> np.ndarray | QuantisedMatrix:
        stored_name, rows = self._place(name, shape)
        stored = self._stored[stored_name]
        kind, data = stored.entry.type, stored.bytes()
        data = (data.view(float_dtype(kind)) if kind in FLOATS else data).reshape(*stored.entry.shape[:-1], -1)
        if rows is not None:
            data = data[:, rows] if data.ndim == 3 else data[rows]
        data = data.reshape(*shape[:-1], -1)
        if (order := stored_rows(self.config, name, shape[0])) is not None:
            data = data[order]

        if kind not in FLOATS:
            return QuantisedMatrix(kind, data, shape)
        if name.endswith("A_log"):  # the converter stores -exp(A_log)
            if not (data < 0).all():
                raise KVFlashError(f"tensor {stored_name} in {self.file_name} must be negative throughout")
            return np.log(-data.astype(np.float32))
        if self.family in WITH_ONE_ADDED_TO_NORMS and name.endswith("norm.weight") and "ssm_norm" not in stored_name:
            return data.astype(np.float32) - 1  # the model adds it again
        return data

    def refuse_left_overs(self) -> None:
        """A tensor that nothing reads means that the file is of another model than the one that we would run."""
        for name, stored in self._stored.items():
            if name not in self._asked and not self._is_dead(name):
                raise KVFlashError(
                    f"{self.file_name} has a tensor {name}, which a {self.family} model has no use for; "
                    "kvflash cannot run this variant"
                )
            rows = sum(self._asked.get(name, {}).values())
            if rows and rows != stored.entry.shape[-2:][0]:
                self._refuse_shape(name, f"{rows:,} rows")

    def _is_dead(self, name: str) -> bool:
        """Multi-token prediction's extra layers, and the K and V of layers that read another's, are stored unused."""
        if not (block := re.fullmatch(r"blk\.([0-9]+)\.(.*)", name)):
            return name == "rope_freqs.weight" and "frequency_divisors" in str(self.config.get("rope_parameters"))
        beyond, settings = int(block[1]) - self.config.layers, self.config
        shares_kv = -settings.get("num_kv_shared_layers", 0) <= beyond < 0
        dead_kv = shares_kv and block[2] in ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
        return dead_kv or 0 <= beyond < settings.get("mtp_num_hidden_layers", 0)

    def _stored_name(self, name: str) -> str:
        layer, stem, suffix = OUR_NAME.fullmatch(name).groups("")  # type: ignore[union-attr]
        kept = stem == "post_attention_layernorm" and self.family in WITH_POST_ATTENTION_NORM
        return f"blk.{layer}." * bool(layer) + ("post_attention_norm" if kept else NAMES.get(stem, stem)) + suffix

    def _find(self, name: str) -> tuple[str, int | None]:
        """The stored tensor, and if ours is only a part of it, its start as `FUSED` gives it."""
        stored_name = self._stored_name(name)
        stem = stored_name.split(".")[-2:][0]
        if stored_name not in self._stored and stem in FUSED:
            whole, start = FUSED[stem]
            if (fused := stored_name.replace(stem, whole)) in self._stored:
                return fused, start
        return stored_name, None

    def _place(self, name: str, shape: Shape) -> tuple[str, slice | None]:
        """The stored tensor, checked, and which of its rows are ours if not all."""
        stored_name, start = self._find(name)
        if stored_name not in self._stored:
            raise KVFlashError(f"{self.file_name} has no tensor {stored_name} (expected shape {list(shape)})")
        entry, asked = self._stored[stored_name].entry, self._asked.setdefault(stored_name, {})
        if entry.type not in FLOATS and (len(shape) == 1 or entry.shape[-1] != shape[-1] or "conv1d" in name):
            self._refuse_shape(stored_name, f"{list(shape)} in floats, not {entry.type.upper()}")
        if start is None:
            if [size for size in entry.shape if size > 1] != [size for size in shape if size > 1]:  # 1s may be dropped
                self._refuse_shape(stored_name, str(list(shape)))
            return stored_name, None

        axis = max(len(shape) - 2, 0)
        rows = asked[name] = shape[axis]
        others_agree = len(entry.shape) == len(shape) and (*shape[:axis], entry.shape[axis], *shape[axis + 1 :])
        if others_agree != entry.shape or entry.shape[axis] < rows * max(-start, 1):
            self._refuse_shape(stored_name, f"a part of {list(shape)}")
        first = start * rows % entry.shape[axis]
        return stored_name, slice(first, first + rows)

    def _refuse_shape(self, stored_name: str, implied: str) -> None:
        shape = list(self._stored[stored_name].entry.shape)
        raise KVFlashError(f"tensor {stored_name} in {self.file_name} has shape {shape}, and its keys imply {implied}")
