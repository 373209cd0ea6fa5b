"""Every family on a GPU against NumPy: the tiny fixtures, and narrow models with the real heads."""

import zlib

import ml_dtypes
import numpy as np
import pytest
from checkpoint_tools import FIXTURES, VARIANTS, copy_of
from safetensors.numpy import save_file

from refimpl import Context, load_model
from refimpl.models.load import survey_model

pytestmark = pytest.mark.gpu

IDS = np.random.default_rng(0).integers(272, size=700).tolist()
DECODED = 8  # the last ids go in one at a time, through the CUDA graph

FLOAT32_TOLERANCE = 1e-3  # for every logit

# A rounding can tip a router's near tie, which moves that token's logits a long way. So in 16 bits the bound
# is on the median, over positions, of the worst logit's error. Logits have a deviation of about 1.
MEDIAN_TOLERANCES = {"f32": 2e-3, "f16": 2e-2}  # by KV format


def heads(query, kv, size):
    return {"num_attention_heads": query, "num_key_value_heads": kv, "head_dim": size}


def delta_net(value_heads):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    return sizes | {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads}


def gemma(query, kv, global_kv):
    return heads(query, kv, 256) | {"global_head_dim": 512, "num_global_key_value_heads": global_kv}


REAL_HEADS = {
    "SmolLM2-135M": ("llama", heads(9, 3, 64)),
    "Qwen3-0.6B": ("qwen3", heads(16, 8, 128)),
    "Qwen3.5-0.8B": ("qwen3_5", heads(8, 2, 256) | delta_net(16)),
    "Qwen3.6-27B": ("qwen3_5", heads(24, 4, 256) | delta_net(48)),
    "Qwen3.6-35B-A3B": ("qwen3_5_moe", heads(16, 2, 256) | delta_net(32) | {"num_experts": 256}),
    "gemma-4-31B": ("gemma4", gemma(32, 16, 4)),
    "gemma-4-26B-A4B": ("gemma4_moe", gemma(16, 8, 2) | {"num_experts": 128}),
    "gemma-4-E2B": ("gemma4_shared", gemma(8, 1, None) | {"hidden_size_per_layer_input": 256}),
    "gemma-4-E4B": ("gemma4_shared", gemma(8, 2, None) | {"hidden_size_per_layer_input": 256}),
    "Laguna-XS": ("laguna", heads(48, 8, 128) | {"num_attention_heads_per_layer": [48, 64, 48], "num_experts": 256}),
}


def random_tensor(name, shape, variant):
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if len(shape) > 1:
        return noise * shape[-1] ** -0.5
    if name.endswith("A_log"):
        return noise - 2.5
    if name.endswith("bias") or (variant.startswith("qwen3_5") and "linear_attn" not in name):
        return 0.2 * noise
    unscaled_scores = variant.startswith("gemma") and "q_norm" in name
    return (1 + 0.2 * noise) * (2 * shape[0] ** -0.5 if unscaled_scores else 1)


def write_with_real_heads(name, tmp_path):
    variant, sizes = REAL_HEADS[name]
    sizes = sizes | {"hidden_size": 256, "intermediate_size": 320}
    if "num_experts" in sizes:
        sizes |= {"num_experts_per_tok": 8, "top_k_experts": 8, "moe_intermediate_size": 64}
    if variant.startswith(("gemma", "laguna")):
        sizes |= {"sliding_window": 512}
    folder = copy_of(variant, tmp_path, **sizes)
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    requests = survey_model(folder)[1].requests
    tensors = {key: random_tensor(key, requests[key].shape, variant).astype(ml_dtypes.bfloat16) for key in requests}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module", params=[*VARIANTS, *REAL_HEADS])
def folder(request, tmp_path_factory):
    if request.param in VARIANTS:
        return FIXTURES / request.param
    return write_with_real_heads(request.param, tmp_path_factory.mktemp("real_heads"))


def logits_of(model, kv, pool=None, **settings):
    """[T, V]."""
    context = Context(model, pool, "lru", kv, max_ctx=len(IDS), **settings)
    prefilled = context.feed(IDS[:-DECODED], all_logits=True)
    return np.concatenate([prefilled, [context.feed([id_]) for id_ in IDS[-DECODED:]]])


@pytest.fixture(scope="module")
def on_cpu(folder):
    return logits_of(load_model(folder), "f32")


def test_float32_matches_numpy(folder, on_cpu):
    assert np.abs(logits_of(load_model(folder, "cuda", widen=True), "f32") - on_cpu).max() <= FLOAT32_TOLERANCE


def test_decoding_from_bfloat16_weights_rounds_nothing(folder, on_cpu):
    context = Context(load_model(folder, "cuda"), None, kv="f32", max_ctx=len(IDS))
    logits = np.stack([context.feed([id_]) for id_ in IDS[:70]])
    assert np.abs(logits - on_cpu[:70]).max() <= FLOAT32_TOLERANCE


@pytest.mark.parametrize(("kv", "tolerance"), MEDIAN_TOLERANCES.items())
def test_batches_from_bfloat16_weights_are_close(folder, on_cpu, kv, tolerance):
    errors = np.abs(logits_of(load_model(folder, "cuda"), kv) - on_cpu).max(axis=-1)
    assert np.isfinite(errors).all()
    assert np.median(errors) <= tolerance
    assert np.median(errors[-DECODED:]) <= tolerance


@pytest.mark.parametrize("kv", ["f16", "q8_0"])
def test_relocation_gives_the_same_bits(folder, kv):
    model = load_model(folder, "cuda")
    assert np.array_equal(logits_of(model, kv, pool=512), logits_of(model, kv, pool=512, placement_seed=1))


def test_the_fingerprint_is_the_same_on_both_devices(folder):
    assert load_model(folder, "cuda").fingerprint == load_model(folder).fingerprint


def test_random_weights_run(folder):
    assert 0.1 < logits_of(load_model(folder, "cuda", random_weights=True), "f16").std() < 10


def test_replaying_wide_batches_of_a_quantised_mixture_changes_no_bit(tmp_path, monkeypatch):
    folder, ids = write_with_real_heads("Qwen3.6-35B-A3B", tmp_path), (3 * IDS)[: 6 * 320]
    model = load_model(folder, "cuda", random_weights="q4_k_m", precise=False)

    def logits():
        return Context(model, 640, "lru", "q4_0", batch=5, max_ctx=len(ids)).feed(ids, all_logits=True)

    replayed = logits()
    monkeypatch.setattr("refimpl.batch_replay.LONG_PROMPT", 99)
    assert np.array_equal(replayed, logits())
