"""Whatever is wrong with a checkpoint is refused in one line that names it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
from checkpoint_tools import FIXTURES, VARIANTS, copy_of, edit_config, edit_tensors

from refimpl import KVFlashError, load_model
from refimpl.device import CpuDevice
from refimpl.models.load import survey_model


def refusal(source, **options):
    with pytest.raises(KVFlashError) as caught:
        load_model(source, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        ("llama", "hidden_act", "relu"),
        ("llama", "rope_interleaved", True),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "sliding_window", 16),
        ("llama", "is_causal", False),
        ("llama", "num_hidden_layers", 10**9),
        ("llama", "head_dim", 33),
        ("qwen2", "use_sliding_window", True),
        ("qwen3_moe", "norm_topk_prob", None),
        ("qwen3_moe", "mlp_only_layers", [0]),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("qwen3", "use_sliding_window", True),
        ("qwen3", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5", "layer_types", ["full_attention"]),
        ("qwen3_5", "layer_types", ["mamba"] * 4),
        ("qwen3_5", "linear_num_value_heads", 5),
        ("qwen3_5_moe", "norm_topk_prob", False),
        ("qwen3_5_moe", "mlp_only_layers", [0]),
        ("qwen3_5_moe", "num_experts_per_tok", 6),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "attn_logit_softcapping", 50.0),
        ("gemma4", "hidden_activation", "gelu"),
        ("gemma4", "layer_types", ["full_attention", "sliding_attention"] * 2),
        ("gemma4", "per_layer_config", {"00": {"sliding_window": 5}}),
        ("gemma4", "rope_parameters", {"full_attention": {"rope_theta": 100}}),
        ("gemma4", "rope_parameters", {"rope_theta": 100}),
        ("gemma4_shared", "num_kv_shared_layers", 5),
        ("gemma4_shared", "vocab_size_per_layer_input", 100),
        ("laguna", "moe_apply_router_weight_on_input", True),
        ("laguna", "gating", False),
        ("laguna", "gating_types", ["per_head", "none", "per_head"]),
        ("laguna", "swa_attention_sink_enabled", True),
        ("laguna", "mlp_only_layers", [0, 1]),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(variant, key, value, tmp_path):
    assert key in refusal(copy_of(variant, tmp_path, **{key: value}))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "mamba"}, "unknown model type 'mamba'"),
        ({"model_type": "mistral", "sliding_window": 4096}, "sliding_window"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, '"dynamic"'),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "mscale": 1}}, "mscale"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
    ],
)
def test_other_refusals_say_why(change, words, tmp_path):
    assert words in refusal(copy_of("llama", tmp_path, **change))


def places_in(value):
    """Every (container, key) in a JSON value, at any depth."""
    for key in list(value) if isinstance(value, dict) else [0]:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_no_malformed_value_gives_a_traceback(variant, tmp_path):
    config = json.loads((FIXTURES / variant / "config.json").read_text())
    for container, key in places_in(config):
        original = container[key]
        for container[key] in (None, "text", -1, 0, 1, 0.5, float("nan"), 10**400, True, [[]], {"a": {}}):
            (tmp_path / "config.json").write_text(json.dumps(config))
            with contextlib.suppress(KVFlashError):
                survey_model(tmp_path)
        container[key] = original


def test_a_missing_tensor_is_named_as_the_files_would(tmp_path):
    name = "model.language_model.layers.2.linear_attn.dt_bias"
    edit_tensors(folder := copy_of("qwen3_5", tmp_path), lambda old: {key: old[key] for key in old if key != name})
    assert f"no tensor {name} (expected shape [6])" in refusal(folder)


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (np.zeros((40, 12), np.float32), "has shape [40, 12], and config.json implies [12, 40]"),
        (np.zeros((12, 40), np.int8), "is I8, so this checkpoint is quantised"),
    ],
)
def test_a_wrong_tensor_is_named(tensor, words, tmp_path):
    name = "model.layers.2.mlp.experts.4.up_proj.weight"
    edit_tensors(folder := copy_of("laguna", tmp_path), lambda old: old | {name: tensor})
    assert f"{name} {words}" in refusal(folder)


SHARD = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize("keep", [0, 0.01, 0.9])
@pytest.mark.parametrize("name", [SHARD, "config.json", "model.safetensors.index.json", "tokenizer.json"])
def test_a_cut_off_file_is_named(name, keep, tmp_path):
    path = copy_of("laguna", tmp_path) / name
    os.truncate(path, int(keep * path.stat().st_size))
    assert name in refusal(path.parent)


@pytest.mark.parametrize("name", [SHARD, "config.json"])
def test_a_missing_file_is_named(name, tmp_path):
    (folder := copy_of("laguna", tmp_path)).joinpath(name).unlink()
    assert name in refusal(folder)


def test_a_source_that_is_no_checkpoint(tmp_path):
    assert "no folder" in refusal(tmp_path / "absent")
    assert "is a file" in refusal(FIXTURES / "llama/model.safetensors")


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    folder = copy_of("laguna", tmp_path)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": f"../{SHARD}"}}))
    assert "in its own folder" in refusal(folder)


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    folder = copy_of("laguna", tmp_path)
    (folder / "custom.py").write_text("raise SystemExit('code from a checkpoint was run')")
    edit_config(folder, lambda config: config.update(auto_map={"AutoConfig": "custom.Config"}))
    assert load_model(folder).vocab_size == 272


def test_weights_that_cannot_fit_are_refused_before_they_are_read(monkeypatch, tmp_path):
    class SmallGpu(CpuDevice):
        name, description = "cuda", "small GPU"

        def free_memory(self):
            return 100 << 10

    (tmp_path / "config.json").write_bytes((FIXTURES / "llama/config.json").read_bytes())
    monkeypatch.setattr("refimpl.models.fitting.available_host_memory", lambda: 1 << 10)
    assert "1.0 KiB free" in refusal(tmp_path, random_weights=True)
    monkeypatch.setattr("refimpl.models.load.open_device", lambda *_: SmallGpu())
    assert "the weights take 174.0 KiB, and the small GPU has 100.0 KiB free" in refusal(tmp_path, device="cuda")


def test_no_network_gives_one_line_quickly(tmp_path):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))  # ours, and not listening
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{unanswered.getsockname()[1]}", "NO_PROXY": "*", "no_proxy": "*"}
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        script = "from refimpl.app.cli.main import main; raise SystemExit(main())"
        command = [sys.executable, "-c", script, "generate", "someone/model", "--prompt", "Hi", "--device", "cpu"]
        environment |= hub | {"HF_HOME": str(tmp_path)}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=15)
    assert result.returncode == 2 and result.stderr.count("\n") == 1 and "network" in result.stderr


@pytest.mark.parametrize("step", ["safe_open", "mmap.mmap"])
@pytest.mark.parametrize("error", [OSError("The paging file is too small"), MemoryError("Cannot allocate memory")])
def test_a_file_that_cannot_be_mapped_is_not_called_damaged(step, error):
    with patch(f"refimpl.checkpoints.safetensors_files.{step}", side_effect=error):
        message = refusal(FIXTURES / "llama")
    assert "cannot map" in message and str(error) in message and "damaged" not in message
