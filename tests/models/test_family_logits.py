"""Every family against the numbers that transformers computed from the same files."""

import json
import tracemalloc

import numpy as np
import pytest
from checkpoint_tools import (
    FIXTURES,
    TOLERANCE,
    VARIANTS,
    copy_of,
    edit_config,
    edit_tensors,
    expected,
    failure_of,
    write_hollow_weights,
)

from refimpl import Context, load_model
from refimpl.bench.engine.parity import compare
from refimpl.cache_spec import Shared
from refimpl.checkpoints.weights import Holding
from refimpl.models.load import survey_model


@pytest.mark.parametrize("widen", [True, False], ids=["widened", "mapped"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(variant, widen):
    assert failure_of(load_model(FIXTURES / variant, widen=widen), variant) is None


@pytest.mark.parametrize("chunk", [1, 8], ids=["token_by_token", "batches_shorter_than_the_window"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_in_small_batches(variant, chunk):
    ids, theirs = expected(variant)
    context = Context(load_model(FIXTURES / variant), pool=None, chunk=chunk, max_ctx=len(ids))
    assert np.abs(context.feed(ids, all_logits=True) - theirs.logits).max() <= TOLERANCE


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_fixture_depends_on_text_beyond_its_windows(variant):
    ids, theirs = expected(variant)
    logits = Context(load_model(FIXTURES / variant), pool=None).feed([0] * 8 + ids[8:])
    assert np.abs(logits - theirs.logits[-1]).max() > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("variant", "change", "layer"),
    [
        ("llama", {"rope_scaling": None}, 0),
        ("qwen3", {"rms_norm_eps": 1e-6}, 0),
        ("qwen3_5_moe", {"num_experts_per_tok": 3}, 0),
        ("gemma4", {"sliding_window": 14}, 0),
        ("laguna", {"sliding_window": 16}, 1),
        ("laguna_per_element", {"moe_router_logit_softcapping": 0.0}, 1),
    ],
)
def test_a_wrong_setting_fails_naming_the_first_layer_that_differs(variant, change, layer, tmp_path):
    model = load_model(copy_of(variant, tmp_path, **change))
    assert f"the first layer that differs is layer {layer}," in failure_of(model, variant)


def test_a_wrong_head_is_told_from_a_wrong_layer(tmp_path):
    model = load_model(copy_of("gemma4", tmp_path, final_logit_softcapping=None))
    assert "every layer agrees" in failure_of(model, "gemma4")


def test_nan_fails_the_comparison():
    _, theirs = expected("llama")
    _, ours = expected("llama")
    ours.layers[1, 5, 0] = ours.logits[5, 0] = np.nan
    assert "layer 1, from position 5" in compare(ours, theirs, TOLERANCE).failure


def test_sharing_layers_read_the_last_owner_of_their_type():
    assert load_model(FIXTURES / "gemma4_shared").layout[4:] == [Shared(2), Shared(3)]


@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
@pytest.mark.parametrize("variant", ["qwen3_5", "gemma4"])
def test_a_text_only_save_may_have_either_prefix(variant, prefix, tmp_path):
    folder = copy_of(variant, tmp_path)
    edit_config(folder, lambda config: config.update(config.pop("text_config")))
    edit_tensors(folder, lambda old: {name.replace("model.language_model.", prefix): old[name] for name in old})
    assert failure_of(load_model(folder), variant) is None


def test_gemma_heads_may_be_given_layer_by_layer(tmp_path):
    full = {"head_dim": 32, "num_key_value_heads": 2}
    changes = {"global_head_dim": None, "num_global_key_value_heads": None, "per_layer_config": {"01": full, "3": full}}
    assert failure_of(load_model(copy_of("gemma4", tmp_path, **changes)), "gemma4") is None


@pytest.mark.parametrize("variant", ["qwen3_5_moe", "gemma4_moe"])
def test_fused_experts_may_be_stored_separately(variant, tmp_path):
    def separate(tensors):
        for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
            stem = name.removesuffix("gate_up_proj")
            stacks = [*np.split(tensors.pop(name), 2, axis=1), tensors.pop(f"{stem}down_proj")]
            for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
                tensors |= {f"{stem}{expert}.{part}_proj.weight": matrix.copy() for expert, matrix in enumerate(stack)}
        return tensors

    folder = copy_of(variant, tmp_path)
    edit_tensors(folder, separate)
    assert failure_of(load_model(folder), variant) is None


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_other_float_types(dtype, tmp_path):
    folder = copy_of("laguna", tmp_path)
    edit_tensors(folder, lambda tensors: {name: tensor.astype(dtype) for name, tensor in tensors.items()})
    assert failure_of(load_model(folder, widen=False), "laguna") is None


def test_experts_of_mixed_types_reach_the_device_in_one(tmp_path):
    name = "model.layers.1.mlp.experts.3.up_proj.weight"
    edit_tensors(folder := copy_of("laguna", tmp_path), lambda old: old | {name: old[name].astype(np.float32)})
    model = load_model(folder, widen=False)
    assert {matrix.itemsize for matrix in model.layers[1].mlp.experts.store.up_proj} == {4}
    assert failure_of(model, "laguna") is None


def test_the_spellings_of_rope_mean_the_same(tmp_path):
    old = json.loads((FIXTURES / "llama/config.json").read_text())["rope_scaling"]
    flat = old | {"rope_theta": 50_000}
    spellings = [
        {"rope_scaling": old | {"rope_type": None, "type": "llama3"}},
        {"rope_scaling": None, "rope_theta": None, "rope_parameters": flat},
        {"rope_scaling": None, "rope_theta": 7, "rope_parameters": {"full_attention": flat}},
    ]
    for index, spelling in enumerate(spellings):
        assert failure_of(load_model(copy_of("llama", tmp_path / str(index), **spelling)), "llama") is None


@pytest.mark.parametrize("variant", VARIANTS)
def test_random_weights_need_only_the_config(variant, tmp_path):
    (tmp_path / "config.json").write_bytes((FIXTURES / variant / "config.json").read_bytes())
    logits = Context(load_model(tmp_path, random_weights=True), pool=None).feed(range(20))
    assert logits.dtype == np.float32 and 0.1 < logits.std() < 10


def test_the_fingerprint_follows_weights_and_settings_but_not_widening(tmp_path):
    def flip_one_bit(tensors):
        tensors["model.language_model.embed_tokens_per_layer.weight"].view(np.uint16)[100, 3] ^= 1
        return tensors

    original = load_model(FIXTURES / "gemma4_shared").fingerprint
    assert load_model(copy_of("gemma4_shared", tmp_path / "a"), widen=False).fingerprint == original
    assert load_model(copy_of("gemma4_shared", tmp_path / "b", sliding_window=9)).fingerprint != original
    edit_tensors(folder := copy_of("gemma4_shared", tmp_path / "c"), flip_one_bit)
    assert load_model(folder).fingerprint != original


@pytest.mark.parametrize(
    ("variant", "widen", "sizes"),
    [
        ("qwen3_5", False, {"hidden_size": 1024, "intermediate_size": 8192}),
        ("qwen3_5_moe", False, {"hidden_size": 1024, "num_experts": 64, "moe_intermediate_size": 512}),
        ("gemma4_shared", True, {"vocab_size_per_layer_input": 4_000_000}),
    ],
)
def test_large_weights_stay_in_the_file(variant, widen, sizes, tmp_path):
    folder = copy_of(variant, tmp_path, **sizes)
    (folder / "model.safetensors.index.json").unlink()
    _, survey = survey_model(folder)
    write_hollow_weights(folder, {name: ("BF16", request.shape) for name, request in survey.requests.items()})
    assert survey.loaded_bytes() > 190 << 20

    tracemalloc.start()  # sees NumPy's arrays, but not mapped pages, which the system can drop
    try:
        logits = Context(load_model(folder, widen=widen), pool=None, max_ctx=64).feed([1, 2, 3])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.isfinite(logits).all() and peak < 16 << 20


def test_weights_are_widened_only_if_that_takes_half_of_memory_at_most(monkeypatch):
    widened = survey_model(FIXTURES / "llama")[1].loaded_bytes(Holding(widen_floats=True))
    for memory, itemsize in [(2 * widened, 4), (2 * widened - 2, 2)]:
        monkeypatch.setattr("refimpl.models.load.total_host_memory", lambda memory=memory: memory)
        assert load_model(FIXTURES / "llama").embedding.itemsize == itemsize
