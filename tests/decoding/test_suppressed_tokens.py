"""The tokens that a checkpoint lists under `suppress_tokens` are never written, however the text is decoded."""

import json
import shutil

import numpy as np
import pytest
from gguf_tools import golden, spoiled
from tiny_checkpoints import tiny

from refimpl import Context, KVFlashError, load_model, load_proposer

PROMPT, SMALL = list(range(20, 80)), {"pool": 40, "chunk": 8, "sinks": 1, "tail": 2}
BARRED = [*range(1, 600, 2)]  # some are past the vocabulary, which transformers and llama.cpp allow too


def in_a_folder(tmp_path, ids):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": ids}))
    return folder


def in_gguf(tmp_path, ids):
    return spoiled("qwen3", tmp_path, {"tokenizer.ggml.suppress_tokens": ids})


def written(model, context=(), **sampling):
    context = Context(model, **{"pool": None, "kv": "f32"} | dict(context))
    context.feed(PROMPT)
    return list(context.generate(10, stop=[], **sampling))


def bar(logits):
    return np.where(np.isin(np.arange(len(logits)), BARRED), -np.inf, logits)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_k": 5, "seed": 0, "repetition_penalty": 1.3}])
@pytest.mark.parametrize(("plain", "listing"), [(tiny("llama"), in_a_folder), (golden("qwen3"), in_gguf)])
def test_their_logits_count_as_minus_infinity(plain, listing, sampling, tmp_path, device):
    free, model = load_model(plain, device), load_model(listing(tmp_path, BARRED), device)
    assert set(written(free, **sampling)) & set(BARRED), "or this shows nothing"
    assert written(model, **sampling) == written(free, constrain=bar, **sampling)


@pytest.mark.parametrize("proposer", [False, "pool", tiny("llama")])
def test_in_exact_mode_and_with_guesses(proposer, tmp_path, device):
    """The last proposer is the same model without the list, so it guesses those very tokens."""
    model = load_model(in_a_folder(tmp_path, BARRED), device, widen=True)
    options = SMALL | {"exact": True, "gate": None, "proposer": proposer and load_proposer(proposer, model)}
    assert written(model, options) == written(load_model(tiny("llama")), constrain=bar)


def test_the_command_obeys_even_when_it_is_told_to_be_greedy(tmp_path, kvflash):
    ask = ["--raw", "--prompt", "Once", "--max-tokens", 3, "--temperature", 0]
    model = load_model(tiny("llama"))
    (kept,) = model.tokenizer.encode("z")
    folder = in_a_folder(tmp_path, [token for token in range(model.vocab_size) if token != kept])
    assert kvflash("generate", folder, *ask)[1].strip() == "zzz"


@pytest.mark.parametrize("listing", [in_a_folder, in_gguf])
@pytest.mark.parametrize("ids", [3, [-1], [0.5], ["a"]])
def test_a_bad_list_is_refused(listing, ids, tmp_path):
    with pytest.raises(KVFlashError, match=r"suppress_tokens in .* must be a list of token ids"):
        load_model(listing(tmp_path, ids))
