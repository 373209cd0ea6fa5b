"""The golden files, rewritten as Ollama's converters write theirs, are the same models as before."""

import numpy as np
import pytest
from gguf_tools import contents, damaged, floats, golden, runs_or_is_refused_in_a_line, spoiled, write
from hypothesis import given, settings
from hypothesis import strategies as st

from refimpl import Context, KVFlashError, load_model

TEXTS = ["The theory of the other things, and an interesting story there.", "one  two\n\n   three"]
VISION = ["v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"]
QWEN_KEYS = {
    "ssm.v_head_reordered": True, "rope.mrope_interleaved": True, "mrope_sections": [2, 1, 1], "image_token_id": 9,
    "rope.mrope_section": [2, 1, 1], "rope.dimension_sections": [2, 1, 1], "vision.block_count": 2,
}  # fmt: skip
LAGUNA_KEYS = {
    "attention.sink_enabled": False, "attention.gating_type": 1, "attention.qk_norm": True, "expert_shared_count": 1,
    "decoder_sparse_step": 1, "dense_layers": [0], "rope.partial_rotary_factor": 0.5, "rope.swa.scaling.factor": 1.0,
    "rope.swa.scaling.type": "default", "rope.swa.partial_rotary_factor": 1.0, "attention.layer_types": [0, 1, 1, 1, 0],
}  # fmt: skip


def rewritten(name, keys=(), renamed=(), dropped=(), added=()):
    """`renamed` maps the ends of keys' and tensors' names, and `dropped` has parts of them. `added` are tensors."""
    old_keys, tensors = contents(golden(name))
    prefix = old_keys["general.architecture"] + "."

    def changed(items):
        for key, value in items.items():
            for old, new in dict(renamed).items():
                key = key.removesuffix(old) + new if key.endswith(old) else key
            if not any(part in key for part in dropped):
                yield key, value

    new_keys = {prefix * (not key.startswith("tokenizer.")) + key: value for key, value in dict(keys).items()}
    return dict(changed(old_keys)) | new_keys, dict(changed(tensors)) | dict.fromkeys(added, floats(np.ones((8, 8))))


GEMMA3_OMITS = ["rope.", "epsilon", "space_prefix", "chat_template"]
LAYOUTS = {
    "qwen35": lambda: rewritten(
        "qwen35",
        QWEN_KEYS | {"attention.head_count_kv": [0, 0, 0, 2, 0]},
        renamed={"ssm_dt.bias": "ssm_dt"},
        added=[*VISION, "mtp.fc.weight"],
    ),
    "qwen35moe_quant": lambda: rewritten(
        "qwen35moe_quant",
        QWEN_KEYS | {"attention.head_count_kv": [0, 2], "feed_forward_length": 0, "norm_top_k_prob": True},
        renamed={"ssm_dt.bias": "ssm_dt"},
    ),
    "gemma3": lambda: rewritten("gemma3", {"mm.tokens_per_image": 256}, dropped=GEMMA3_OMITS, added=VISION),
    "gemma4": lambda: rewritten(
        "gemma4",
        {"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4", "audio.block_count": 2},
        renamed={"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"},
        dropped=["space_prefix"],
        added=[*VISION, "a.blk.0.attn_q.weight", "model.vision_tower.std_bias"],
    ),
    "laguna": lambda: rewritten(
        "laguna",
        LAGUNA_KEYS,
        renamed={"attn_gate.weight": "attn_g.weight"}
        | {f"{key}_swa": f"swa.{key}" for key in ("freq_base", "dimension_count")}
        | {f"yarn_{key}": key for key in ("beta_fast", "beta_slow", "attn_factor")},
    ),
    "llama_quant": lambda: rewritten("llama_quant", {"attention.head_dim": 32}),
}


def behaviour(path):
    model = load_model(path, widen=True)
    ids = [model.tokenizer.encode_raw(text) for text in TEXTS]
    return Context(model, pool=None, max_ctx=64).feed(list(range(20, 84)), all_logits=True).tolist(), ids


def reference(name, tmp_path):
    """Ollama's Gemma 3 has no epsilon, and means the published models'."""
    return spoiled(name, tmp_path, {"gemma3.attention.layer_norm_rms_epsilon": 1e-6} if name == "gemma3" else {})


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_blob_gives_the_same_logits_and_ids(name, tmp_path):
    assert behaviour(write(tmp_path / "sha256-0", *LAYOUTS[name]())) == behaviour(reference(name, tmp_path))


@pytest.mark.parametrize(
    ("sign", "scaled"),
    [
        ({"added": VISION[:1]}, True),
        ({"keys": {"tokenizer.ggml.add_padding_token": False}}, True),
        ({"renamed": {"freq_base_swa": "local.freq_base"}}, True),
        ({"keys": {"tokenizer.ggml.add_padding_token": False, "context_length": 32_768}}, False),
        ({}, False),
    ],
)
def test_gemma3_gets_its_scaling_only_if_it_is_ollamas_and_large(sign, scaled, tmp_path):
    path = write(tmp_path / "blob", *rewritten("gemma3", dropped=["rope.scaling"], **sign))
    assert load_model(path).config.get("rope_parameters")["full_attention"].get("factor") == (8 if scaled else None)


def test_gemma3s_nested_bases_are_read(tmp_path):
    bases = {"rope.global.freq_base": 5e5, "rope.local.freq_base": 3e3}
    ropes = load_model(write(tmp_path / "blob", *rewritten("gemma3", bases, dropped=["freq_base"]))).config
    assert [rope["rope_theta"] for rope in ropes.get("rope_parameters").values()] == [5e5, 3e3]


def test_gemma3_gets_a_template_its_stops_and_no_token_without_a_row(tmp_path):
    keys, tensors = LAYOUTS["gemma3"]()
    for key, extra in [("tokens", "<image_soft_token>"), ("scores", 0.0), ("token_type", 4)]:
        keys[f"tokenizer.ggml.{key}"] = [*keys[f"tokenizer.ggml.{key}"], extra]
    model = load_model(write(tmp_path / "blob", keys | {"tokenizer.ggml.eos_token_ids": [1, 77]}, tensors))
    assert max(model.tokenizer.encode_raw("<image_soft_token>")) < model.vocab_size and 77 in model.stop_ids
    turns = [("system", "Be brief."), ("user", "Hi "), ("assistant", "Yes?"), ("user", "Go")]
    ids = model.tokenizer.encode_chat([{"role": role, "content": content} for role, content in turns])
    assert model.tokenizer.decode(ids, special=True) == (
        "<bos><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nYes?<end_of_turn>\n"
        "<start_of_turn>user\nGo<end_of_turn>\n<start_of_turn>model\n"
    )


@pytest.mark.slow
def test_llama_3_with_no_pre_tokenizer_is_known_by_its_markers(tmp_path):
    tokens = [*contents(golden("llama_quant"))[0]["tokenizer.ggml.tokens"], "<|start_header_id|>"]
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": None}

    def ids(pre):
        (tmp_path / str(pre)).mkdir()
        path = spoiled("llama_quant", tmp_path / str(pre), keys | {"tokenizer.ggml.pre": pre})
        return load_model(path).tokenizer.encode_raw("It'S (the 2024 story)\n\n  there")

    assert ids(None) == ids("default") == ids("llama-bpe")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen35", "ssm.v_head_reordered", False),
        ("qwen35", "attention.head_count_kv", [0, 1, 0, 2, 0]),
        ("laguna", "attention.sink_enabled", True),
        ("laguna", "rope.swa.scaling.factor", 2.0),
        ("laguna", "rope.freq_base_swa", 7.0),
    ],
)
def test_a_variant_that_we_cannot_run_is_refused_by_name(name, key, value, tmp_path):
    keys, tensors = LAYOUTS[name]()
    with pytest.raises(KVFlashError, match=key):
        load_model(write(tmp_path / "blob", keys | {f"{name}.{key}": value}, tensors))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen35", "gemma3", "gemma4", "laguna"])
@settings(max_examples=15)
@given(data=st.data())
def test_a_damaged_blob_gives_no_traceback(name, tmp_path_factory, data):
    path = write(tmp_path_factory.mktemp("ollama") / "blob", *data.draw(damaged(*LAYOUTS[name]())))
    with runs_or_is_refused_in_a_line():
        load_model(path)
    path.unlink()
