"""Whatever is wrong with a GGUF model is refused in one line that names it."""

import contextlib
import os
import shutil

import numpy as np
import pytest
from gguf_tools import GOLDEN, contents, floats, golden, spoiled, write

from refimpl import KVFlashError, load_model
from refimpl.models.load import load_tokenizer, survey_model


def refusal(source):
    with pytest.raises(KVFlashError) as caught:
        load_model(source)
    assert "\n" not in str(caught.value) and "config.json" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "key", "value", "words"),
    [
        ("gemma3", "general.architecture", "mamba", "unknown architecture 'mamba'"),
        ("gemma3", "general.architecture", None, "no general.architecture"),
        ("gemma3", "prism.hadamard.size", 4, "prism.hadamard.size"),
        ("gemma3", "gemma3.block_count", None, "has no block_count"),
        ("gemma3", "gemma3.block_count", 2**31, "block_count"),
        ("gemma3", "gemma3.block_count", 6, "has a tensor blk.6."),
        ("gemma3", "gemma3.block_count", 8, "has no tensor blk.7."),
        ("gemma3", "gemma3.embedding_length", 2**30, "token_embd.weight"),
        ("gemma3", "gemma3.attention.head_count_kv", [2] * 6 + [1], "head_count_kv in"),
        ("gemma3", "gemma3.attention.value_length", 16, "value_length"),
        ("gemma3", "gemma3.rope.scaling.type", "longrope", "longrope"),
        ("gemma3", "tokenizer.ggml.model", "bert", "unknown tokenizer 'bert'"),
        ("gemma3", "tokenizer.ggml.scores", [0.5], "tokenizer.ggml.scores"),
        ("gemma3", "tokenizer.ggml.eos_token_id", 512, "eos_token_id"),
        ("llama_quant", "llama.expert_count", 8, "expert_count"),
        ("llama_quant", "tokenizer.ggml.pre", "tekken", "unknown pre-tokenizer 'tekken'"),
        ("llama_quant", "tokenizer.ggml.pre", None, "names no pre-tokenizer"),
        ("llama_quant", "tokenizer.ggml.merges", ["no such"], "merges"),
        ("laguna", "laguna.expert_gating_func", 1, "expert_gating_func"),
        # Keys that we do not understand.
        ("qwen3", "qwen3.attention.scale", 0.5, "attention.scale = 0.5"),
        ("qwen3", "qwen3.attention.sliding_window", 8, "attention.sliding_window = 8"),
        ("qwen3", "qwen3.final_logit_softcapping", 30.0, "final_logit_softcapping = 30.0"),
        ("qwen3", "qwen3.rope.scaling.attn_factor", 1.5, "rope.scaling.attn_factor = 1.5"),
        ("qwen3", "qwen3.something.new", ["a"], "something.new"),
        ("qwen3", "tokenizer.ggml.normalizer.lowercase", True, "normalizer.lowercase"),
        ("qwen35moe_quant", "qwen35moe.expert_weights_scale", 2.5, "expert_weights_scale = 2.5"),
        ("gemma4", "gemma4.attention.value_length_swa", 8, "value_length_swa"),
        # Keys for which llama.cpp has no default, or one that the family does not have.
        ("gemma4", "gemma4.attention.sliding_window", None, "has no attention.sliding_window"),
        ("gemma4", "gemma4.attention.sliding_window_pattern", None, "has no attention.sliding_window_pattern"),
        ("laguna", "laguna.expert_weights_norm", None, "has no expert_weights_norm"),
    ],
)
def test_a_bad_key(name, key, value, words, tmp_path):
    assert words in refusal(spoiled(name, tmp_path, keys={key: value}))


@pytest.mark.parametrize(
    ("name", "tensor", "value", "words"),
    [
        ("gemma3", "blk.3.ffn_up.weight", None, "has no tensor blk.3.ffn_up.weight (expected shape [80, 48])"),
        ("gemma3", "blk.3.ffn_up.weight", floats(np.ones((48, 80))), "has shape [48, 80], and its keys imply [80, 48]"),
        ("gemma3", "blk.3.ffn_up.scale", floats([1]), "has a tensor blk.3.ffn_up.scale"),
        ("gemma3", "blk.3.attn_qkv.weight", floats(np.ones((256, 48))), "has a tensor blk.3.attn_qkv.weight"),
        ("gemma3", "blk.3.ffn_up.weight", (40, (80, 48), b""), "has the type NVFP4"),
        ("gemma3", "blk.3.ffn_up.weight", (77, (80, 48), b""), "has the type 77"),
        ("gemma3", "blk.3.ffn_up.weight", ("q8_0", (80, 48), b""), "claims the shape [80, 48] in Q8_0"),
        ("gemma3", "rope_freqs.weight", floats(np.zeros(16)), "16 positive numbers"),
        ("llama_quant", "output_norm.weight", ("q8_0", (256,), bytes(272)), "in floats, not Q8_0"),
        ("qwen35moe_quant", "blk.0.ssm_a", floats([-1, 1, -1, -1]), "must be negative"),
        ("qwen35_merged_mtp", "blk.0.ssm_beta_alpha.weight", floats(np.ones((13, 48))), "imply 12 rows"),
        ("qwen35_merged_mtp", "blk.0.ssm_beta_alpha.weight", floats(np.ones((5, 48))), "a part of [6, 48]"),
        ("qwen35_merged_mtp", "blk.5.attn_norm.weight", floats(np.ones(48)), "has a tensor blk.5."),
    ],
)
def test_a_bad_tensor(name, tensor, value, words, tmp_path):
    assert words in refusal(spoiled(name, tmp_path, tensors={tensor: value}))


def test_keys_that_change_nothing_are_let_through(tmp_path):
    keys = {"qwen3.pooling_type": 3, "qwen3.expert_count": 0, "qwen3.rope.scaling.attn_factor": 1.0, "uploader.id": "a"}
    assert load_model(spoiled("qwen3", tmp_path, keys)).fingerprint == load_model(golden("qwen3")).fingerprint


@pytest.mark.parametrize("keep", [0, 0.001, 0.5, 0.999])
def test_a_cut_off_file(keep, tmp_path):
    path = shutil.copy(golden("gemma3"), tmp_path)
    os.truncate(path, int(keep * os.path.getsize(path)))
    assert f"{path} is cut off" in refusal(path)


def test_a_missing_file(tmp_path):
    assert f"there is no file {tmp_path}/absent.gguf" in refusal(tmp_path / "absent.gguf")


def test_parts_that_are_missing_renamed_or_mixed_up(tmp_path):
    first, second, third = sorted(shutil.copytree(golden("qwen2_split").parent, tmp_path / "split").glob("*.gguf"))
    assert "must keep their names" in refusal(shutil.copy(first, tmp_path / "model.gguf"))
    second.rename(tmp_path / "second")
    assert f"there is no file {second}; all 3 parts" in refusal(first)
    shutil.copy(third, second)
    assert f"{second} has split.no 2" in refusal(first)
    write(second, {"split.no": 1, "split.count": 3}, {})
    assert "split.tensors.count" in refusal(first)
    write(second, {"split.no": 1, "split.count": 3}, {"token_embd.weight": floats([1])})
    assert "token_embd.weight is in" in refusal(first)


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.slow) for n in GOLDEN if "62" not in n])
def test_no_malformed_value_gives_a_traceback(name, tmp_path):
    keys, tensors = contents(golden(name))
    keys = {key: value for key, value in keys.items() if not key.startswith("split.")}
    for key in keys:
        for value in (None, "text", -1, 0, 1, 3, 0.5, float("nan"), 2**62, True, [0, 1], ["a"], np.zeros(0)):
            changed = {k: v for k, v in (keys | {key: value}).items() if v is not None}
            path = write(tmp_path / "model.gguf", changed, tensors)
            with contextlib.suppress(KVFlashError):
                (load_tokenizer if key.startswith("tokenizer.") else survey_model)(path)
            path.unlink()
