"""How the files in Ollama's library differ from llama.cpp's. `OLLAMA` is the whole translation.

The facts are from Ollama's converters, and from the layer with which it hands its own files to llama.cpp.
"""

from typing import Any

import numpy as np

from refimpl.checkpoints.gguf.dialects import Dialect
from refimpl.checkpoints.gguf.files import Files
from refimpl.checkpoints.gguf.header import Strings

# The starts of keys and tensors that only Ollama's files of Gemma 3 have.
GEMMA3_SIGNS = (
    "v.", "mm.", "gemma3.mm.", "gemma3.rope.global.", "gemma3.rope.local.",
    "tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token",
)  # fmt: skip
# Gemma 3's turns. It has no system turn, so a system prompt opens the next one.
GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if loop.first or loop.previtem.role != 'system' %}"
    "{{ '<start_of_turn>' + ('model' if message.role == 'assistant' else 'user') + '\\n' }}{% endif %}"
    "{{ message.content + '\\n\\n' if message.role == 'system' else (message.content | trim) + '<end_of_turn>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)


def _text(files: Files, key: str) -> str:
    return str(files.keys.get(f"tokenizer.ggml.{key}", ""))


def _llama3(files: Files, prefix: str) -> dict[str, Any]:
    """Early files of Llama 3 name no pre-tokenizer. Its markers give it away."""
    tokens = files.keys.get("tokenizer.ggml.tokens")
    unnamed = _text(files, "model") == "gpt2" and _text(files, "pre") in ("", "default")
    if unnamed and isinstance(tokens, Strings) and b"<|start_header_id|>" in tokens.packed:
        return {"tokenizer.ggml.pre": "llama-bpe"}
    return {}


def _qwen3_5(files: Files, prefix: str) -> dict[str, Any]:
    """The KV heads are listed by layer, with 0 for a DeltaNet layer."""
    heads = files.keys.get(key := f"{prefix}attention.head_count_kv")
    counts = np.unique(heads[heads != 0]).tolist() if isinstance(heads, np.ndarray) else []
    return {key: counts[0]} if len(counts) == 1 else {}


def _gemma3(files: Files, prefix: str) -> dict[str, Any]:
    """Ollama leaves out what its own engine knew. llama.cpp's defaults differ, so the writer must be recognised."""
    keys, epsilon = files.keys, f"{prefix}attention.layer_norm_rms_epsilon"
    if epsilon in keys and not any(name.startswith(GEMMA3_SIGNS) for name in [*keys, *files.tensors]):
        return {}
    known = {epsilon: 1e-6, "tokenizer.ggml.add_space_prefix": False, "tokenizer.chat_template": GEMMA3_TEMPLATE}
    if f"{prefix}rope.global.freq_base" not in keys:
        known[f"{prefix}rope.freq_base"] = 1e6
    if isinstance(longest := keys.get(f"{prefix}context_length"), int) and longest >= 131_072:  # from 4B up
        known |= {f"{prefix}rope.scaling.type": "linear", f"{prefix}rope.scaling.factor": 8.0}
    return {key: value for key, value in known.items() if key not in keys} | _without_image_tokens(files)


def _without_image_tokens(files: Files) -> dict[str, Any]:
    """The vocabulary may end in tokens for which the embedding has no row."""
    tokens, embedding = files.keys.get("tokenizer.ggml.tokens"), files.tensors.get("token_embd.weight")
    if not (isinstance(tokens, Strings) and embedding and tokens.count > (rows := embedding.entry.shape[0])):
        return {}
    lists = {key: files.keys.get(key) for key in ("tokenizer.ggml.scores", "tokenizer.ggml.token_type")}
    cut = {key: values[:rows] for key, values in lists.items() if isinstance(values, np.ndarray)}
    return cut | {"tokenizer.ggml.tokens": tokens.first(rows)}


def _gemma4(files: Files, prefix: str) -> dict[str, Any]:
    """Its tokenizer is called SentencePiece, but has Gemma 4's merges."""
    return {"tokenizer.ggml.model": "gemma4"} if _text(files, "model") == "llama" else {}


OLLAMA = [
    Dialect("llama", amend=_llama3),
    Dialect(
        "qwen35|qwen35moe",
        tensors={r"(blk\.\d+\.ssm_dt)": r"\1.bias"},
        redundant={"ssm.v_head_reordered": (True,)},
        amend=_qwen3_5,
    ),
    Dialect(
        "gemma3",
        keys={r"rope\.global\.freq_base": "rope.freq_base", r"rope\.local\.freq_base": "rope.freq_base_swa"},
        amend=_gemma3,
    ),
    Dialect(
        "gemma4", tensors={r"(blk\.\d+)\.ffn_gate_inp\.per_expert_scale": r"\1.ffn_down_exps.scale"}, amend=_gemma4
    ),
    Dialect(
        "laguna",
        keys={
            r"rope\.swa\.(freq_base|dimension_count)": r"rope.\1_swa",
            r"rope\.scaling\.attn_factor": "rope.scaling.yarn_attn_factor",
            r"attention\.(layer_types|gating_type)|rope\.(swa\.)?partial_rotary_factor": None,  # each is said twice
        },
        tensors={r"(blk\.\d+)\.attn_g\.weight": r"\1.attn_gate.weight"},
        redundant={
            "attention.sink_enabled": (False,),
            "attention.qk_norm": (True,),
            "decoder_sparse_step": (1,),
            "dense_layers": ([0],),
            "rope.swa.scaling.type": ("linear", "default"),
            "rope.swa.scaling.factor": (1,),
        },
    ),
    Dialect(  # One file holds the other senses too. This comes last, as Gemma 3's files are recognised by them.
        ".*",
        keys={
            r"(vision|audio|mm)\..*|(image|vision_start|vision_end)_token_id": None,
            r"mrope_sections|rope\.mrope_(section|interleaved)": None,  # for images' positions
            r"attention\.head_dim": "attention.key_length",
            r"norm_top_k_prob": "expert_weights_norm",
            r"rope\.scaling\.(beta_fast|beta_slow)": r"rope.scaling.yarn_\1",
        },
        tensors={r"(v|a|mm|mtp|model\.vision_tower)\..*": None},
        redundant={
            "rope.scaling.type": ("", "default"),
            "rope.scaling.extrapolation_factor": (1,),
            "rope.scaling.yarn_beta_fast": (0,),
            "rope.scaling.yarn_beta_slow": (0,),
        },
    ),
]
