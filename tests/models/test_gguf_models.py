"""GGUF files against what transformers computed from their sources, and published ones against llama.cpp."""

import json
import shutil

import gguf
import numpy as np
import pytest
from checkpoint_tools import FIXTURES, TOLERANCE, copy_of, failure_of, needs_published, published_copy
from gguf_tools import GOLDEN, PUBLISHED, QUANTISED, contents, expected, floats, golden, published, spoiled, write
from safetensors.numpy import load_file
from scripts import assert_close

from refimpl import Context, KVFlashError, PrefixCache, load_model
from refimpl.checkpoints.config import FULL, SLIDING
from refimpl.models.load import survey_model
from refimpl.models.rotary import read_rope
from refimpl.ops.formats.weights import WEIGHT_FORMATS, random_matrix


def logits_of(model, ids, one_by_one=0):
    """The last ids go in singly, as in decoding."""
    context, cut = Context(model, pool=None, kv="f32", max_ctx=len(ids)), len(ids) - one_by_one
    return np.vstack([context.feed(ids[:cut], all_logits=True), *(context.feed([id_]) for id_ in ids[cut:])])


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_logits_on_the_exact_path(name, device):
    """A GPU rounds activations for 16-bit weights, so files that have no others are widened."""
    ids, theirs = expected(name)
    model = load_model(golden(name), device, widen=None if name in QUANTISED else True, round_activations=False)
    assert np.abs(logits_of(model, ids, one_by_one=4) - theirs).max() <= TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTISED)
def test_golden_logits_on_the_default_path(name, device):
    """Rounding can tip a router, so the bound is on the median position. llama.cpp's mean error is 0.09."""
    ids, theirs = expected(name)
    errors = np.abs(logits_of(load_model(golden(name), device), ids, one_by_one=32) - theirs).max(axis=1)
    assert np.median(errors[:-32]) <= 0.09 and np.median(errors[-32:]) <= 0.09


@pytest.mark.parametrize(("name", "widen"), [("qwen35moe_quant", True), ("gemma3", False)])
def test_the_other_way_to_hold_the_weights(name, widen):
    ids, theirs = expected(name)
    model = load_model(golden(name), widen=widen)
    assert model.embedding.dtype == (np.float32 if widen else np.float16)
    assert np.abs(logits_of(model, ids) - theirs).max() <= TOLERANCE


ADDED_TYPES = {  # those that no committed file holds -> a tensor to store in each
    "iq2_xxs": "blk.0.ffn_up_exps.weight",
    "iq2_xs": "blk.0.ffn_gate_exps.weight",
    "iq2_s": "blk.1.attn_q.weight",
    "iq1_s": "blk.1.attn_k.weight",
    "iq1_m": "blk.0.ssm_out.weight",
    "mxfp4": "blk.0.ffn_down_exps.weight",
}


def test_the_files_of_these_tests_hold_every_type():
    types = {kind for name in QUANTISED for kind, _, _ in contents(golden(name))[1].values()}
    assert types | ADDED_TYPES.keys() >= WEIGHT_FORMATS.keys()


@pytest.mark.parametrize("widen", [True, pytest.param(None, marks=pytest.mark.slow)])
def test_the_added_types_give_the_logits_of_what_gguf_expands_them_to(widen, tmp_path, device):
    stored, expanded, tensors = {}, {}, contents(golden("qwen35moe_quant"))[1]
    for seed, (kind, name) in enumerate(ADDED_TYPES.items()):
        shape = tensors[name][1]
        blocks = random_matrix(kind, shape, shape[-1] ** -0.5, seed).blocks
        stored[name] = kind, shape, blocks.tobytes()
        expanded[name] = floats(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind.upper()]))
    ids = list(range(20, 36))
    theirs = logits_of(load_model(spoiled("qwen35moe_quant", tmp_path, tensors=expanded), widen=True), ids)
    (tmp_path / "stored").mkdir()
    path = spoiled("qwen35moe_quant", tmp_path / "stored", tensors=stored)
    ours = logits_of(load_model(path, device, widen=widen, round_activations=False), ids, one_by_one=2)
    assert np.abs(ours - theirs).max() <= TOLERANCE


@pytest.mark.parametrize(("written", "meant"), [(None, 1.4158883), (1.0, 1.4158883), (1.4158883,) * 2, (1.2, 1.2)])
def test_lagunas_yarn_gain_is_the_same_in_both_containers(written, meant, tmp_path, caplog):
    """The usual gain for a factor of 64 is 1 + 0.1 ln 64."""
    folder = shutil.copytree(FIXTURES / "laguna", tmp_path / "folder")
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"][FULL] |= {"factor": 64.0, "attention_factor": written}
    (folder / "config.json").write_text(json.dumps(config))
    for source in (folder, spoiled("laguna", tmp_path, {"laguna.rope.scaling.yarn_attn_factor": written})):
        assert read_rope(load_model(source).config, 32, FULL, partial=True).gain == pytest.approx(meant)
    assert caplog.text.count("attention_factor 1.0") == (written == 1)


def test_any_other_family_means_a_yarn_gain_of_1(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "yarn_attn_factor": 1.0}
    path = spoiled("qwen3", tmp_path, {f"qwen3.rope.scaling.{key}": value for key, value in yarn.items()})
    assert read_rope(load_model(path).config, 32).gain == 1


def test_lagunas_sliding_layers_lack_rope_keys_as_in_llama_cpp(tmp_path):
    absent = dict.fromkeys(["laguna.rope.freq_base_swa", "laguna.rope.dimension_count_swa"])
    rope = read_rope(load_model(spoiled("laguna", tmp_path, absent)).config, 32, SLIDING, partial=True)
    assert rope.frequencies == pytest.approx(500_000 ** -(np.arange(8) / 8))  # the full layers' base and 16 dimensions


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_tokens(name):
    tokenizer = load_model(golden(name)).tokenizer
    bos = tokenizer.encode_raw("")
    for case in json.loads(golden(name).with_name("tokens.json").read_text()):
        assert tokenizer.encode_raw(case["text"]) in (bos + case["ids"], case["ids"])
        assert tokenizer.encode_raw(tokenizer.decode(case["ids"], special=True)) == tokenizer.encode_raw(case["text"])


@pytest.mark.parametrize(
    ("name", "bos", "stops"),
    [
        ("gemma3", ["<bos>"], {"<eos>", "<end_of_turn>"}),
        ("qwen2_split", [], {"<|im_end|>", "<|endoftext|>"}),
        ("llama_rope_freqs", ["<|begin_of_text|>"], {"<|eot_id|>", "<|end_of_text|>"}),
        ("gemma4", ["<bos>"], {"<eos>", "<turn|>", "<|tool_response>"}),
    ],
)
def test_bos_stop_ids_and_chat_template(name, bos, stops):
    model = load_model(golden(name))
    tokenizer = model.tokenizer
    assert {tokenizer.decode([id_], special=True) for id_ in model.stop_ids} == stops
    assert [tokenizer.decode([id_], special=True) for id_ in tokenizer.encode_raw("")] == bos

    def specials(content):
        ids = tokenizer.encode_chat([{"role": "user", "content": content}])
        assert content in tokenizer.decode(ids)
        return [tokenizer.decode([id_], special=True) for id_ in ids if tokenizer.special_among([id_])]

    assert specials("a") == specials(f"a{min(stops)}b"), "a user's text must not become a control token"
    assert [token for token in specials("a") if token in bos] == bos


def test_user_defined_tokens_survive_decoding_and_fillers_do_not():
    model = load_model(golden("qwen35moe_quant"))
    (think,) = model.tokenizer.encode_raw("<think>")
    assert model.tokenizer.decode([think, model.vocab_size - 1]) == "<think>"


def test_sentencepiece_with_a_space_prefix(tmp_path):
    plain = load_model(golden("gemma3")).tokenizer
    prefixed = load_model(spoiled("gemma3", tmp_path, {"tokenizer.ggml.add_space_prefix": None})).tokenizer
    assert prefixed.encode("the ship") == plain.encode(" the ship") != plain.encode("the ship")
    assert prefixed.decode(prefixed.encode("the ship")) == "the ship"


def test_gemma_gets_its_bos_even_if_the_file_says_no(tmp_path):
    model = load_model(spoiled("gemma3", tmp_path, {"tokenizer.ggml.add_bos_token": False}))
    assert model.tokenizer.encode_raw("") == [2]


def test_a_file_without_a_vocabulary_runs_on_ids(tmp_path):
    assert load_model(spoiled("gemma3", tmp_path, {"tokenizer.ggml.model": "none"})).tokenizer is None


def test_any_part_names_a_split_model_and_a_file_needs_no_suffix(tmp_path):
    first = golden("qwen2_split")
    assert load_model(first.with_name("model-00003-of-00003.gguf")).fingerprint == load_model(first).fingerprint
    (blob := tmp_path / "blob").write_bytes(golden("gemma3").read_bytes())
    assert load_model(blob).fingerprint == load_model(golden("gemma3")).fingerprint


def test_one_bit_of_a_quantised_weight_changes_the_fingerprint(tmp_path, device):
    kind, shape, data = contents(golden("llama_quant"))[1][name := "blk.0.ffn_up.weight"]
    flipped = data[:9] + bytes([data[9] ^ 1]) + data[10:]
    changed = spoiled("llama_quant", tmp_path, tensors={name: (kind, shape, flipped)})
    original = load_model(golden("llama_quant"), device).fingerprint
    assert load_model(golden("llama_quant"), widen=True).fingerprint == original != load_model(changed).fingerprint


def test_a_prefix_cache_keeps_the_exact_path_apart(tmp_path):
    cache, ids = PrefixCache(tmp_path), expected("llama_quant")[0]
    models = [load_model(golden("llama_quant"), **how) for how in ({}, {"round_activations": False}, {"widen": True})]
    ids = [*ids, *ids][:100]
    assert [cache.prefill(Context(model, max_ctx=128), ids, lookahead=False) for model in models * 2] == [0] * 3 + [
        64
    ] * 3


def test_quantised_experts_stored_fused(tmp_path, device):
    gate, up, fused = (f"blk.0.ffn_{name}_exps.weight" for name in ("gate", "up", "gate_up"))
    stored = contents(golden("qwen35moe_quant"))[1]
    kind, (experts, rows, width), _ = stored[gate]
    halves = [np.frombuffer(stored[name][2], np.uint8).reshape(experts, -1) for name in (gate, up)]
    change = {gate: None, up: None, fused: (kind, (experts, 2 * rows, width), np.hstack(halves).tobytes())}
    model = load_model(spoiled("qwen35moe_quant", tmp_path, tensors=change), device, round_activations=False)
    ids, theirs = expected("qwen35moe_quant")
    assert np.abs(logits_of(model, ids, one_by_one=2) - theirs).max() <= TOLERANCE


# No golden file has these two architectures, so the tests convert them here.

BLOCK = {
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v", "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm", "mlp.gate.": "ffn_gate_inp.",
    "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down", "model.": "", "layers.": "blk.",
}  # fmt: skip


def converted(path, architecture, config, tensors, top_level, own_keys):
    keys = own_keys | {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(config.get("rope_parameters", config)["rope_theta"]),
    }
    stored = {}
    for name, tensor in tensors.items():
        for ours, theirs in BLOCK.items():
            name = name.replace(ours, theirs)
        stored[top_level.get(name.removesuffix(".weight"), name.removesuffix(".weight")) + ".weight"] = floats(tensor)
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    return write(path, {"general.architecture": architecture} | keys, stored)


def test_qwen3_moe(tmp_path):
    folder = FIXTURES / "qwen3_moe"
    tensors = {name: x for shard in folder.glob("*.safetensors") for name, x in load_file(shard).items()}
    for layer in range(2):
        for part in ("gate", "up", "down"):
            names = [f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight" for expert in range(5)]
            tensors[f"blk.{layer}.ffn_{part}_exps.weight"] = np.stack([tensors.pop(name) for name in names])
    top_level = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
    keys = {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 12}
    config = json.loads((folder / "config.json").read_text())
    path = converted(tmp_path / "model.gguf", "qwen3moe", config, tensors, top_level, keys)
    assert failure_of(load_model(path), "qwen3_moe") is None


# Random weights.


@pytest.mark.parametrize("name", QUANTISED)
@pytest.mark.parametrize("mix", [pytest.param(True, marks=pytest.mark.slow), "q4_k_m"])
def test_random_quantised_weights(name, mix, device):
    model = load_model(golden(name), device, random_weights=mix)
    _, survey = survey_model(golden(name), mix)
    assert model.embedding.format == survey.requests["model.embed_tokens.weight"].type
    assert 0.1 < logits_of(model, list(range(20)), one_by_one=2).std() < 10


def test_the_usual_mix(tmp_path):
    config = json.loads((FIXTURES / "qwen3/config.json").read_text())
    sizes = {"num_hidden_layers": 16, "hidden_size": 256, "intermediate_size": 96, "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes))
    types = {name: request.type for name, request in survey_model(tmp_path, "q4_k_m")[1].requests.items()}
    wider = [0, 1, 4, 7, 10, 13, 14, 15]
    assert [types[f"model.layers.{n}.self_attn.v_proj.weight"] for n in range(16)] == [
        "q6_k" if n in wider else "q4_k" for n in range(16)
    ]
    assert [types[f"model.layers.{n}.mlp.down_proj.weight"] for n in (1, 2)] == ["q8_0", "q5_0"]  # rows of 96
    assert (types["lm_head.weight"], types["model.embed_tokens.weight"]) == ("q6_k", "q4_k")
    with pytest.raises(KVFlashError, match="q4_k_m"):
        load_model(tmp_path, random_weights="q9")


@needs_published
def test_the_usual_mix_of_the_27b_has_the_published_size(tmp_path):
    assert 16.0e9 < survey_model(published_copy("Qwen3.6-27B", tmp_path), "q4_k_m")[1].loaded_bytes() < 17.0e9


# The two published files.


@pytest.mark.real_model
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tokens(name):
    path, theirs = published(name)
    tokenizer = load_model(path).tokenizer
    for index, text in enumerate(theirs["strings"].tolist()):
        ids = theirs[f"string_ids_{index}"].tolist()
        assert tokenizer.encode_raw(text) in (tokenizer.encode_raw("") + ids, ids)
    assert tokenizer.encode_raw(str(theirs["text"]))[:700] == theirs["ids"].tolist()


@pytest.mark.real_model
@pytest.mark.parametrize("round_activations", [False, True], ids=["exact", "default"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_log_probabilities(name, round_activations, device):
    """The reference is llama.cpp on its own float32 expansion of the file."""
    path, theirs = published(name)
    context = Context(load_model(path, device, round_activations=round_activations), pool=None, kv="f32", max_ctx=700)
    errors, same = [], []
    for rows in np.split(np.arange(700), [*range(64, 641, 64), *range(680, 700)]):  # the last 20 as in decoding
        logits = context.feed(theirs["ids"][rows].tolist(), all_logits=True)
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        top_ids = theirs["exact_top_ids"][rows]
        errors += list(np.abs(np.take_along_axis(logits, top_ids, axis=1) - theirs["exact_top_logprobs"][rows]))
        same += list(logits.argmax(axis=1) == top_ids[:, 0])
    print(
        f"{name}: same top token at {np.mean(same):.2%}; errors: mean {np.mean(errors):.2g}, max {np.max(errors):.2g}"
    )
    assert np.mean(same) >= 0.97 if round_activations else np.max(errors) <= 0.02


def test_a_smollm3_file_is_a_llama_whose_every_fourth_layer_has_no_rope(tmp_path):
    """The tiny SmolLM3, written as llama.cpp's converter would: with the rows of q and k interleaved."""
    folder = copy_of("smollm3", tmp_path, no_rope_layers=[1, 1, 1, 0])
    model, names = load_model(folder), {"embed_tokens": "token_embd", "norm": "output_norm", "o_proj": "attn_output"}
    names |= {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
    names |= {f"{part}_proj": f"attn_{part}" for part in "qkv"} | {
        f"{p}_proj": f"ffn_{p}" for p in ("gate", "up", "down")
    }
    heads, tensors = model.layout[0].heads, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        _, *path, _ = name.split(".")
        if path[-1] in ("q_proj", "k_proj"):
            weight = weight.reshape(-1, 2, heads.size // 2, model.width).swapaxes(1, 2).reshape(weight.shape)
        layer = f"blk.{path[1]}." if path[0] == "layers" else ""
        tensors[f"{layer}{names[path[-1]]}.weight"] = "f32", weight.shape, weight.astype(np.float32).tobytes()
    keys = {"block_count": 4, "embedding_length": model.width, "context_length": 8192, "feed_forward_length": 24}
    keys |= {"attention.head_count": heads.query_heads, "attention.head_count_kv": heads.kv_heads}
    keys |= {"attention.key_length": heads.size, "attention.layer_norm_rms_epsilon": model.config.eps}
    keys = {f"smollm3.{key}": value for key, value in (keys | {"rope.freq_base": 50_000.0}).items()}
    twin = load_model(write(tmp_path / "model.gguf", {"general.architecture": "smollm3"} | keys, tensors))
    assert_close(*(Context(each).feed(range(90), all_logits=True) for each in (twin, model)))


@pytest.mark.parametrize("layers", [[1, 0], [1, 0, 1, 2], "all"])
def test_a_wrong_no_rope_layers_is_refused_by_name(tmp_path, layers):
    with pytest.raises(KVFlashError, match="no_rope_layers"):
        load_model(copy_of("smollm3", tmp_path, no_rope_layers=layers))
