"""The layouts in which DFlash drafts are published, as dialects of the one that the original's converter writes."""

import re
from typing import Any

import numpy as np

from refimpl.checkpoints.gguf.dialects import Dialect
from refimpl.checkpoints.gguf.files import Files
from refimpl.support.errors import KVFlashError

# Drafts that have these tensors only look like DFlash: they choose their guesses in another way.
OTHER_KINDS = {
    "selector|conv_(base|proj)": "DFlash2 draft",
    "markov|dspark": "DSpark draft",
    "domino": "Domino draft",
    "^d2t": "draft with a vocabulary of its own",
}


def _refuse_other_kinds(files: Files, prefix: str) -> dict[str, Any]:
    for pattern, kind in OTHER_KINDS.items():
        if name := next((name for name in files.tensors if re.search(pattern, name)), None):
            raise KVFlashError(f"{files.name} has a tensor {name}, so it is a {kind}; kvflash runs only plain DFlash")
    return {}


def _llama_cpps(files: Files, prefix: str) -> dict[str, Any]:
    """llama.cpp names the layers whose input is read, and the others those whose output is."""
    layers, mask = files.keys.get(f"{prefix}target_layers"), files.keys.get("tokenizer.ggml.mask_token_id")
    if not (isinstance(layers, np.ndarray) and layers.dtype.kind in "iu" and (layers > 0).all()):
        raise KVFlashError(f"target_layers in {files.name} must be a list of whole numbers from 1 up")
    if mask is None:
        raise KVFlashError(f"{files.name} has no tokenizer.ggml.mask_token_id")
    return {f"{prefix}dflash.target_layer_ids": layers - 1, f"{prefix}dflash.mask_token_id": mask}


DRAFTS = [
    Dialect(".*dflash.*", amend=_refuse_other_kinds),
    Dialect(  # Qwen3.6's. It calls all its layers not causal, but the original runs the sliding ones as causal.
        ".*dflash-draft",
        keys={r"attention\.causal": None, r"dflash\.n_target_(layers|features)": None},  # `fc` has those two sizes
        tensors={r"dflash_(.*)": r"dflash.\1", r"(blk\.\d+)\.post_attention_norm\.weight": r"\1.ffn_norm.weight"},
    ),
    Dialect(
        "dflash",
        keys={"block_size": "dflash.block_size", "target_layers": None},
        tensors={r"fc\.weight": "dflash.fc.weight", r"enc\.output_norm\.weight": "dflash.hidden_norm.weight"},
        amend=_llama_cpps,
    ),
]
