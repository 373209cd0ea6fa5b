"""The tiny DFlash draft, written as GGUF in each layout that is published."""

import json
import shutil

import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
import numpy as np
import pytest
from gguf_tools import damaged, floats, runs_or_is_refused_in_a_line, write
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from scripts import assert_close
from tiny_checkpoints import FIXTURES

from refimpl import KVFlashError, load_model, load_proposer

DRAFT, GOLDEN = FIXTURES / "dflash" / "draft", np.load(FIXTURES / "dflash" / "expected.npz")
WIDTH, HEADS, KV_HEADS, SIZE, LAYERS, TAPS, MASK, WINDOW = 48, 6, 2, 16, 3, [1, 2, 4, 6], 250, 24
KEYS = {
    "block_count": LAYERS, "context_length": 4096, "embedding_length": WIDTH, "feed_forward_length": 80,
    "attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS, "attention.key_length": SIZE,
    "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e4, "attention.sliding_window": WINDOW,
    "attention.sliding_window_pattern": [True, True, False],
}  # fmt: skip
NESTED = {"dflash.block_size": 8, "dflash.mask_token_id": MASK, "dflash.target_layer_ids": TAPS}
NAMES = {
    "input_layernorm": "attn_norm", "q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output",
    "q_norm": "attn_q_norm", "k_norm": "attn_k_norm", "gate_proj": "ffn_gate", "up_proj": "ffn_up",
    "down_proj": "ffn_down", "post_attention_layernorm": "ffn_norm", "norm": "output_norm", "fc": "dflash.fc",
    "hidden_norm": "dflash.hidden_norm",
}  # fmt: skip


@pytest.fixture(scope="module")
def target(device):
    return load_model(FIXTURES / "dflash" / "target", device, widen=True)


def weights(**renamed):
    """By GGUF's names, less ".weight"."""
    found = {}
    for name, tensor in load_file(DRAFT / "model.safetensors").items():
        parts = name.split(".")
        found[f"blk.{parts[1]}." * (parts[0] == "layers") + (NAMES | renamed)[parts[-2]]] = tensor.astype(np.float32)
    return found


def lagunas(gates=0, norms=False):
    rng = np.random.default_rng(0)
    added = {f"blk.{layer}.attn_gate": rng.normal(0, 0.2, (gates, WIDTH)) for layer in range(LAYERS if gates else 0)}
    return weights() | added | {f"dflash.aux_hidden_norm.{n}": rng.uniform(0.5, 2, WIDTH) for n in range(4 * norms)}


def stored(architecture, keys, tensors, unprefixed=()):
    own = {f"{architecture}.{key}": value for key, value in (KEYS | keys).items() if value is not None}
    tensors = {f"{name}.weight": floats(tensor) for name, tensor in tensors.items()}
    return {"general.architecture": architecture} | own | dict(unprefixed), tensors


def originals(keys=(), tensors=None):
    return stored("qwen35-dflash-draft", NESTED | {"dflash.n_target_layers": 4} | dict(keys), tensors or weights())


def qwen36s():
    keys = NESTED | {"attention.causal": False, "dflash.n_target_features": 4 * WIDTH, "rope.dimension_count": SIZE}
    names = {"fc": "dflash_fc", "hidden_norm": "dflash_hidden_norm", "post_attention_layernorm": "post_attention_norm"}
    return stored("dflash-draft", keys, weights(**names))


def llama_cpps(keys=()):
    own = {"block_size": 8, "target_layers": [tap + 1 for tap in TAPS], "rope.dimension_sections": [SIZE // 2, 0, 0, 0]}
    tensors = weights(fc="fc", hidden_norm="enc.output_norm")
    return stored("dflash", own | dict(keys), tensors, {"tokenizer.ggml.mask_token_id": MASK})


def drafted(source, target, **options):
    """The block's hidden rows and logits, for the golden features."""
    draft, features = load_proposer(source, target, **options).draft, GOLDEN["target_features"]
    assert draft.target_layers == tuple(TAPS)
    hidden = draft.forward(target.device.upload(features), int(GOLDEN["block_ids"][0]), len(features))
    return target.device.download(hidden), target.device.download(draft.logits(hidden))


def by_the_book(w, target, norms_context=False, window=WINDOW):
    """The block's hidden rows in float64, a head at a time. It shares no code with the model."""

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[name]

    def turned(x, positions):
        pairs = (x[:, : SIZE // 2] + 1j * x[:, SIZE // 2 :]) * np.exp(
            1j * np.outer(positions, 1e4 ** -(np.arange(0, SIZE, 2) / SIZE))
        )
        return np.hstack([pairs.real, pairs.imag])

    features = GOLDEN["target_features"].astype(np.float64)
    if "dflash.aux_hidden_norm.0" in w:
        features = np.hstack([norm(x, f"dflash.aux_hidden_norm.{n}") for n, x in enumerate(np.hsplit(features, 4))])
    context = norm(features @ w["dflash.fc"].T, "dflash.hidden_norm")
    h = target.device.download(target.embedding)[GOLDEN["block_ids"]].astype(np.float64)
    positions = np.arange(len(context) + len(h))
    behind = positions[len(context) :, None] - positions
    for layer in range(LAYERS):
        at, heads = f"blk.{layer}.", []
        x = norm(h, at + "attn_norm")
        rows = np.vstack([norm(context, at + "attn_norm") if norms_context else context, x])
        for head in range(HEADS):
            own, shared = (slice(n * SIZE, (n + 1) * SIZE) for n in (head, head * KV_HEADS // HEADS))
            q = turned(norm(x @ w[at + "attn_q"][own].T, at + "attn_q_norm"), positions[len(context) :])
            k = turned(norm(rows @ w[at + "attn_k"][shared].T, at + "attn_k_norm"), positions)
            mass = np.exp(q @ k.T / SIZE**0.5) * ((layer == LAYERS - 1) | (behind >= 0) & (behind < window))
            heads.append(mass / mass.sum(1, keepdims=True) @ rows @ w[at + "attn_v"][shared].T)
            if (gate := w.get(at + "attn_gate")) is not None:
                heads[-1] *= np.log1p(np.exp(x @ gate[[head] if len(gate) == HEADS else own].T))
        h = h + np.hstack(heads) @ w[at + "attn_output"].T
        gates, up = (norm(h, at + "ffn_norm") @ w[at + name].T for name in ("ffn_gate", "ffn_up"))
        h = h + gates / (1 + np.exp(-gates)) * up @ w[at + "ffn_down"].T
    return norm(h, "output_norm")


def test_the_book_agrees_with_dflashs_authors(target):
    assert_close(by_the_book(weights(), target), GOLDEN["draft_hidden"], 1e-4)


@pytest.mark.parametrize("layout", [originals, qwen36s, llama_cpps])
def test_each_layout_gives_the_authors_logits(layout, target, tmp_path):
    path = write(tmp_path / "draft.gguf", *layout())
    assert_close(drafted(path, target)[1], GOLDEN["draft_logits"], 1e-4)
    with pytest.raises(KVFlashError, match="is a DFlash draft"):
        load_model(path)


def edited_folder(tmp_path, **changes):
    folder = shutil.copytree(DRAFT, tmp_path / "draft")
    (folder / "config.json").write_text(json.dumps(json.loads((DRAFT / "config.json").read_text()) | changes))
    return folder


def test_llama_cpps_optional_keys_mean_the_configs(target, tmp_path):
    keys = {"logit_scale": 0.5, "embedding_scale": 3.0, "final_logit_softcapping": 2.0, "attention.causal": False}
    config = {
        "output_multiplier": 0.5,
        "input_embedding_scale": 3.0,
        "final_logit_softcapping": 2.0,
        "is_causal": False,
    }
    ours = drafted(write(tmp_path / "draft.gguf", *llama_cpps(keys)), target)[1]
    assert np.array_equal(ours, drafted(edited_folder(tmp_path, **config), target)[1])


@pytest.mark.parametrize(
    ("gates", "norms", "key"), [(HEADS, True, None), (HEADS * SIZE, False, None), (0, True, None), (0, False, 1)]
)
def test_lagunas_gates_and_norms(gates, norms, key, target, tmp_path):
    tensors = lagunas(gates, norms)
    path = write(tmp_path / "draft.gguf", *originals({"dflash.context_kv_layer_norm": key}, tensors))
    assert_close(drafted(path, target)[0], by_the_book(tensors, target, norms_context=True), 1e-4)


@pytest.mark.parametrize("keys", [{}, dict.fromkeys(["attention.sliding_window", "attention.sliding_window_pattern"])])
def test_a_window_makes_all_layers_but_the_last_slide(keys, target, tmp_path):
    path = write(tmp_path / "draft.gguf", *originals(keys))
    assert_close(drafted(path, target, window=11)[0], by_the_book(weights(), target, window=11), 1e-4)


@pytest.mark.parametrize(
    ("keys", "tensor", "words"),
    [
        ({}, "selector_hidden.weight", "selector_hidden.weight, so it is a DFlash2 draft"),
        ({}, "markov_w1.weight", "markov_w1.weight, so it is a DSpark draft"),
        ({}, "dflash.domino.start", "Domino"),
        ({}, "d2t", "d2t, so it is a draft with a vocabulary of its own"),
        ({}, "blk.0.attn_sinks.weight", "has a tensor blk.0.attn_sinks.weight"),
        ({}, "blk.1.attn_gate.weight", "has a tensor blk.1.attn_gate.weight"),
        ({"decoder_arch": "laguna"}, None, "decoder_arch"),
        ({"target_layers": None}, None, "target_layers"),
        ({"target_layers": [0, 1, 2, 3]}, None, "target_layers"),
        ({"rope.freq_base": None}, None, "has no rope.freq_base"),
        ({"attention.sliding_window_pattern": None}, None, "has no attention.sliding_window_pattern"),
    ],
)
def test_another_kind_of_draft_is_refused_by_name(keys, tensor, words, target, tmp_path):
    keys, tensors = llama_cpps(keys)
    with pytest.raises(KVFlashError, match=words):
        load_proposer(write(tmp_path / "draft.gguf", keys, tensors | ({tensor: floats([1])} if tensor else {})), target)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel"),
        ({"architectures": ["Qwen3DSparkModel"]}, "Qwen3DSparkModel"),
        ({"dflash_config": {"mask_token_id": MASK, "projector_type": "domino"}}, "projector_type"),
        ({}, "has a tensor markov_head.weight"),
    ],
)
def test_so_is_one_in_a_folder(changes, words, target, tmp_path):
    folder = edited_folder(tmp_path, **changes)
    save_file(load_file(DRAFT / "model.safetensors") | {"markov_head.weight": np.ones(2)}, folder / "model.safetensors")
    with pytest.raises(KVFlashError, match=words):
        load_proposer(folder, target)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [qwen36s, llama_cpps, lambda: originals(tensors=lagunas(HEADS, norms=True))])
@settings(max_examples=25)
@given(data=st.data())
def test_a_damaged_draft_gives_no_traceback(layout, tmp_path_factory, data):
    target = load_model(FIXTURES / "dflash" / "target")
    path = write(tmp_path_factory.mktemp("draft") / "draft.gguf", *data.draw(damaged(*layout())))
    with runs_or_is_refused_in_a_line():
        draft = load_proposer(path, target).draft
        draft.forward(GOLDEN["target_features"], 3, 100)
    path.unlink()
