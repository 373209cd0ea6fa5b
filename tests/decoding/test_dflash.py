"""The DFlash drafter against its authors' outputs, and the ways in which loaders have misread its files."""

import json
import shutil

import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scripts import assert_close, assert_same_bits
from tiny_checkpoints import FIXTURES, tiny_model

from refimpl import Context, KVFlashError, load_model, load_proposer
from refimpl.device import CpuDevice
from refimpl.models.dflash import default_target_layers
from refimpl.ops.types import GPU_DEFAULTS

DRAFT = FIXTURES / "dflash" / "draft"
GOLDEN = np.load(FIXTURES / "dflash" / "expected.npz")
IDS = GOLDEN["context_ids"].tolist()
SMALL = {"pool": 40, "chunk": 8, "sinks": 1, "tail": 2, "tau": 11, "kv": "f32", "exact": False}


@pytest.fixture(scope="module")
def target(device):
    return load_model(FIXTURES / "dflash" / "target", device, widen=True)


def edited(tmp_path, tensors=None, nested=(), **changes):
    folder = shutil.copytree(DRAFT, tmp_path / "draft", dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["dflash_config"] |= dict(nested)
    (folder / "config.json").write_text(json.dumps(config | changes))
    if tensors:
        save_file(tensors(load_file(DRAFT / "model.safetensors")), folder / "model.safetensors")
    return folder


def drafted(proposer, target, ids=IDS, seed=7):
    """The features, the block's hidden rows and its logits, on the host."""
    context = Context(target, None, kv="f32", max_ctx=256, proposer=proposer)
    context.feed(ids)
    features = context.sequence.latest_features()
    hidden = proposer.draft.forward(features, seed, len(ids))
    return context, *map(target.device.download, (features, hidden, proposer.draft.logits(hidden)))


@pytest.mark.parametrize(("prefix", "cap"), [("", 2048), ("short_", 2048), ("capped_", 32)])
def test_every_golden_array(target, prefix, cap):
    golden = {name: GOLDEN.get(prefix + name, GOLDEN[name]) for name in GOLDEN if not name.startswith(("short", "cap"))}
    assert {name for name in GOLDEN if name.startswith(prefix or "context")} <= {prefix + name for name in golden}
    proposer, seed = load_proposer(DRAFT, target, context_cap=cap), int(golden["block_ids"][0])
    context, features, hidden, logits = drafted(proposer, target, golden["context_ids"].tolist(), seed)
    if prefix != "short_":  # which has none
        assert_close(context.logits, golden["target_last_logits"], 1e-4)
    assert [context.logits.argmax()] + [proposer.draft.mask_id] * 7 == golden["block_ids"].tolist()
    assert_close(features, golden["target_features"][-cap:], 1e-4)
    assert_close(hidden, golden["draft_hidden"], 1e-4)
    assert_close(logits, golden["draft_logits"], 1e-4)
    assert proposer.propose(context, seed, 5) == golden["draft_logits"][1:6].argmax(axis=1).tolist()


def test_with_16_bit_weights_a_gpu_keeps_the_drafts_keys_in_float16(device, monkeypatch):
    monkeypatch.setattr(CpuDevice, "defaults", GPU_DEFAULTS)
    target = load_model(FIXTURES / "dflash" / "target", device, widen=False)
    proposer = load_proposer(DRAFT, target)
    *_, logits = drafted(proposer, target, seed=int(GOLDEN["block_ids"][0]))
    assert {layer.kv for layer in proposer.draft.layers} == {"f16"}
    assert 1e-4 < np.abs(logits - GOLDEN["draft_logits"]).max() < 1e-2


@pytest.mark.parametrize("tree", [None, 12])
def test_drafts_survive_a_wrapped_ring_a_probe_and_a_snapshot(target, tmp_path, tree):
    proposer = load_proposer(DRAFT, target, context_cap=10)
    context, plain = Context(target, **SMALL, proposer=proposer, gate=None, tree=tree), Context(target, **SMALL)
    for each in (context, plain):
        each.feed(IDS * 2, lookahead=True)
    assert list(context.generate(30, stop=[])) == list(plain.generate(30, stop=[]))
    assert context.stats.rounds > 0 and context.resident_chunks() == plain.resident_chunks()
    context.save(tmp_path / "snapshot")
    loaded = Context.load(tmp_path / "snapshot", target, proposer=proposer)
    assert_same_bits(proposer.probabilities(loaded, 3, 7), proposer.probabilities(context, 3, 7))

    plain.save(tmp_path / "snapshot")
    with pytest.raises(KVFlashError, match="lacks the features"):
        Context.load(tmp_path / "snapshot", target, proposer=proposer)
    with pytest.raises(KVFlashError, match="proposer="):
        proposer.propose(plain, 3, 7)


def test_a_prompt_longer_than_the_ring_leaves_the_last_true_features(target):
    context = Context(target, **SMALL | {"pool": None}, proposer=load_proposer(DRAFT, target, context_cap=5))
    context.feed(IDS)
    assert_close(target.device.download(context.sequence.latest_features()), GOLDEN["target_features"][-5:], 1e-4)


@pytest.mark.parametrize(("changes", "causal"), [({}, True), ({"is_causal": False}, False)])
def test_sliding_layers_are_causal_inside_the_block(target, tmp_path, changes, causal):
    def first_row(mask):
        folder = edited(tmp_path, nested={"mask_token_id": mask}, layer_types=["sliding_attention"] * 3, **changes)
        return drafted(load_proposer(folder, target), target)[2][0]

    assert np.array_equal(first_row(250), first_row(4)) == causal


def test_the_tensors_outrank_the_config(target, tmp_path, caplog):
    folder = edited(tmp_path, intermediate_size=17408, num_hidden_layers=5, num_target_layers=30, head_dim=None)
    assert_same_bits(
        drafted(load_proposer(folder, target), target)[3], drafted(load_proposer(DRAFT, target), target)[3]
    )
    assert "intermediate_size = 17408" in caplog.text


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": 1e6},
        {"rope_scaling": {"rope_type": "yarn", "factor": 64, "original_max_position_embeddings": 64}},
        {"nested": {"target_layer_ids": [2, 1, 4, 6]}},
        {"nested": {"input_embedding_scale": 2}},
        {"output_multiplier": 2},
        {"final_logit_softcapping": 1},
    ],
)
def test_the_drafts_own_settings_are_used(target, tmp_path, changes):
    usual = drafted(load_proposer(DRAFT, target), target)[3]
    assert np.abs(drafted(load_proposer(edited(tmp_path, **changes), target), target)[3] - usual).max() > 0.01


def test_default_target_layers(target, tmp_path):
    assert default_target_layers(6, depth=60) == [1, 12, 23, 35, 46, 57] and default_target_layers(1, depth=9) == [4]
    assert load_proposer(edited(tmp_path, nested={"target_layer_ids": None}), target).taps.layers == (1, 2, 4, 5)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"vocab_size": 300}, "vocabulary is 300"),
        ({"nested": {"target_layer_ids": [1, 2, 4, 8]}}, "only 8 layers"),
        ({"nested": {"target_layer_ids": [1, 2]}}, "reads 4 layers"),
        ({"nested": {"mask_token_id": None}}, "mask_token_id"),
        ({"nested": {"mask_token_id": 256}}, "mask_token_id"),
        ({"rope_theta": None}, "rope_theta"),
        ({"rope_theta": float("inf")}, "rope_theta"),
        ({"head_dim": 24}, "q_proj"),
        ({"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel"),
        ({"tensors": lambda t: t | {"fc.weight": t["fc.weight"][:, :100].copy()}}, "no multiple of its width"),
        ({"tensors": lambda t: t | {"fc.weight": t["fc.weight"][:40].copy()}}, "width is 40"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused_by_name(target, tmp_path, changes, words):
    with pytest.raises(KVFlashError, match=words):
        load_proposer(edited(tmp_path, **changes), target)


def draft_for(model, tmp_path):
    """The golden draft, cut or stretched to another target's width."""

    def resized(tensors):
        shapes = {name: [model.width if n == 48 else n for n in tensor.shape] for name, tensor in tensors.items()}
        shapes["fc.weight"] = [model.width, 2 * model.width]
        return {name: np.resize(tensor, shapes[name]) for name, tensor in tensors.items()}

    nested = {"target_layer_ids": [0, len(model.layout) - 1]}
    return load_proposer(edited(tmp_path, resized, nested, hidden_size=model.width, vocab_size=272), model)


def test_it_drafts_for_every_family(model, tmp_path):
    context = Context(model, **SMALL, proposer=draft_for(model, tmp_path), gate=None, tree=9)
    plain = Context(model, **SMALL)
    for each in (context, plain):
        each.feed(IDS)
    assert list(context.generate(12, stop=[])) == list(plain.generate(12, stop=[])) and context.stats.rounds


def test_a_gemma_block_has_scaled_embeddings_and_neither_the_targets_norm_nor_its_cap(tmp_path):
    gemma = tiny_model("gemma4")
    proposer = draft_for(gemma, tmp_path)
    proposer.draft.layers, proposer.draft.norm = [], lambda block: block
    _, _, block, logits = drafted(proposer, gemma, seed=7)
    assert_close(block[0], gemma.embedding[7] * gemma.width**0.5)
    assert_close(logits, block @ gemma.lm_head.T)
