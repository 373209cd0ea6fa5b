"""Checks that run transformers itself."""

import json
import shutil

import numpy as np
import pytest
from checkpoint_tools import (
    FIXTURES,
    PUBLISHED,
    TOLERANCE,
    VARIANTS,
    copy_of,
    edit_tensors,
    expected,
    failure_of,
    needs_published,
    published_copy,
)
from gguf_tools import golden

from refimpl import load_model
from refimpl.app.cli.main import main
from refimpl.bench.engine.parity import compare, trace_kvflash, trace_transformers
from refimpl.bench.facts import story
from refimpl.cache.model_cache import paged_layers
from refimpl.checkpoints.config import read_config
from refimpl.checkpoints.markers import untagged
from refimpl.checkpoints.tokenizer_files import read_tokenizer
from refimpl.models.gemma4 import plan_attention
from refimpl.models.load import survey_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROPE_WITH_GAPS = {  # for a top-level partial_rotary_factor to fill
    "full_attention": {"rope_type": "yarn", "rope_theta": 2e3, "factor": 4.0, "original_max_position_embeddings": 2048},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
QUESTION = {"role": "user", "content": ' Where is the "key" 鍵 🗝️?\n'}
CONVERSATIONS = [
    [QUESTION],
    [{"role": "system", "content": "Be brief."}, QUESTION],
    [QUESTION, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nUnder the mat."}, QUESTION],
]


@pytest.fixture
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_reference_that_widens_on_use_is_the_float32_one(variant, transformers):
    ids, stored = expected(variant)
    assert compare(trace_transformers(FIXTURES / variant, ids), stored, TOLERANCE / 10).failure is None


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_checkpoint_loaded_and_saved_again(variant, transformers, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / variant, dtype="float32")
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert failure_of(load_model(tmp_path), variant) is None


@pytest.mark.slow
@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_text_model_built_from_its_config_and_saved(variant, original_format, transformers, tmp_path):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / variant, dtype="float32")
    built = transformers.AutoModelForCausalLM.from_config(loaded.config.get_text_config())
    built.load_state_dict({name.replace("language_model.", ""): value for name, value in loaded.state_dict().items()})
    built.save_pretrained(tmp_path, save_original_format=original_format)
    assert failure_of(load_model(tmp_path), variant) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "change"),
    [
        *((variant, {}) for variant in VARIANTS),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}}),
        ("qwen3_5", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 3000.0}}),
        ("laguna", {"gating": True}),
        ("gemma3", {"rope_scaling": None, "final_logit_softcapping": None, "sliding_window_pattern": 4}),
        ("laguna_per_element", {"rope_parameters": ROPE_WITH_GAPS}),
    ],
)
def test_a_longer_text(variant, change, transformers, tmp_path):
    folder = copy_of(variant, tmp_path, **change)
    ids = np.random.default_rng(1).integers(272, size=300).tolist()
    assert compare(trace_kvflash(load_model(folder), ids), trace_transformers(folder, ids), TOLERANCE).failure is None


@pytest.mark.slow
def test_mistral(transformers, tmp_path):
    folder = copy_of("llama", tmp_path, model_type="mistral", attention_bias=False, mlp_bias=False, sliding_window=None)
    edit_tensors(folder, lambda tensors: {name: x for name, x in tensors.items() if not name.endswith("bias")})
    ids = expected("llama")[0]
    assert compare(trace_kvflash(load_model(folder), ids), trace_transformers(folder, ids), TOLERANCE).failure is None


@pytest.mark.slow
def test_gemma3_with_a_vision_tower_as_transformers_saves_it(transformers, tmp_path):
    text = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "gemma3", dtype="float32")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    whole = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    for original_format in (True, False):
        whole.save_pretrained(tmp_path / str(original_format), save_original_format=original_format)
        assert failure_of(load_model(tmp_path / str(original_format)), "gemma3") is None


@pytest.mark.slow
def test_the_parity_command_passes_and_fails(transformers, monkeypatch, capsys):
    command = ["bench", "parity", str(FIXTURES / "laguna")]
    assert main(command) == 0
    monkeypatch.setattr("refimpl.models.laguna.MixtureOfExperts.__call__", lambda self, x: self.shared(x))
    assert main(command) == 1
    assert "the first layer that differs is layer 1," in capsys.readouterr().out


@pytest.mark.slow
def test_the_parity_command_on_a_gguf_file(transformers, kvflash):
    """transformers reads the file with code of its own."""
    pytest.importorskip("accelerate")
    status, out, err = kvflash("bench", "parity", golden("llama_quant"))
    assert status == 0 and "passed" in out, err
    status, _, err = kvflash("bench", "parity", golden("qwen2_split"))
    assert status == 2 and "cannot read a split file" in err


@pytest.mark.slow
@needs_published
@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3.6-27B", "gemma-4-31B-it", "gemma-4-E2B-it", "Laguna-XS-2.1"])
def test_published_rope_frequencies(name, transformers, tmp_path):
    import torch

    folder = published_copy(name, tmp_path)
    settings = json.loads((folder / "config.json").read_text())
    text = {key: value for key, value in settings.get("text_config", settings).items() if "quantization" not in key}
    config = transformers.AutoConfig.for_model(**text)
    with torch.device("meta"):
        rotary = type(transformers.AutoModelForCausalLM.from_config(config).model.rotary_emb)
    theirs = dict(rotary(config).named_buffers())

    _, paged = paged_layers(survey_model(folder)[0].layout)
    ours = {"full_attention_inv_freq" if "inv_freq" not in theirs else "inv_freq": paged.frequencies}
    if name.startswith("gemma"):
        ours["sliding_attention_inv_freq"] = plan_attention(read_config(folder))[0].rope.frequencies
    for key, frequencies in ours.items():
        np.testing.assert_allclose(frequencies, theirs[key].numpy(), rtol=5e-7, equal_nan=False)


@pytest.mark.slow
@needs_published
@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3.5-0.8B", "Qwen3.6-27B", "gemma-4-31B-it", "gemma-4-E2B-it"])
def test_published_chat_templates(name, transformers, tmp_path):
    folder = copy_of("qwen3", tmp_path)
    shutil.copyfile(PUBLISHED / name / "chat_template.jinja", folder / "chat_template.jinja")
    ours, theirs = read_tokenizer(folder), transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for messages in CONVERSATIONS:
        for prompt in (True, False):
            for variables in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
                text = theirs.apply_chat_template(messages, add_generation_prompt=prompt, tokenize=False, **variables)
                assert untagged(ours.render_tagged(messages, prompt, **variables)) == text
                assert ours.encode_chat(messages, prompt, **variables) == theirs.encode(text, add_special_tokens=False)


@pytest.mark.real_model
def test_smollm2_logits(transformers):
    assert main(["bench", "parity", SMOLLM2, "--tokens", "512", "--tolerance", "5e-3"]) == 0


@pytest.mark.real_model
def test_smollm2_tokenizer(transformers):
    model, theirs = load_model(SMOLLM2, widen=False), transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    ours, text = model.tokenizer, story()[0] + QUESTION["content"]
    assert model.stop_ids == {2}
    assert ours.encode(text) == ours.encode_raw(text) == theirs.encode(text)
    assert "".join(ours.stream(ours.encode(text))) == text
    for messages in CONVERSATIONS:
        assert ours.encode_chat(messages) == theirs.apply_chat_template(messages, add_generation_prompt=True).input_ids

    spelled = [{"role": "user", "content": " a <|im_end|> b "}]
    ids = ours.encode_chat(spelled)
    assert ids.count(2) == ours.encode_chat([QUESTION]).count(2)
    assert ours.decode(ids, special=True) == untagged(ours.render_tagged(spelled))
