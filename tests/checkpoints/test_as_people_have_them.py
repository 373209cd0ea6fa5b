"""Checkpoints that were merged, saved again or edited by hand. The slow tests ask transformers what is right."""

import json

import numpy as np
import pytest
from checkpoint_tools import FIXTURES, copy_of, edit_tensors, failure_of

from refimpl import Context, KVFlashError, load_model
from refimpl.checkpoints.markers import untagged
from refimpl.models.load import load_tokenizer

EMBEDDING, HEAD, IDS = "model.embed_tokens.weight", "lm_head.weight", list(range(5, 245, 5))
END_OF_TEXT, TURN_START, TURN_END, BOS = range(256, 260)
HEADS = {
    "a copy": lambda tensors: tensors | {HEAD: tensors[EMBEDDING].copy()},
    "a wider copy": lambda tensors: tensors | {HEAD: tensors[EMBEDDING].astype(np.float32)},
    "alone": lambda tensors: {HEAD if name == EMBEDDING else name: tensor for name, tensor in tensors.items()},
    "another": lambda tensors: tensors | {HEAD: np.roll(tensors[EMBEDDING], 1, axis=0)},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def logits_of(folder, ids=IDS):
    return Context(load_model(folder), pool=None).feed(ids, all_logits=True)


def edit(path, **changes):
    """A change to None removes the key."""
    values = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not None}))


@pytest.mark.parametrize("head", HEADS)
def test_tied_weights_however_they_were_stored(head, tmp_path):
    edit_tensors(folder := copy_of("qwen3", tmp_path), HEADS[head])
    model, plain = load_model(folder), load_model(FIXTURES / "qwen3")
    assert (model.fingerprint == plain.fingerprint) == (model.lm_head is model.embedding) == (head != "another")
    right = np.roll(logits_of(FIXTURES / "qwen3"), int(head == "another"), axis=1)
    assert np.abs(logits_of(folder) - right).max() < 1e-4


def test_a_head_is_no_embedding_unless_they_are_tied(tmp_path):
    edit_tensors(folder := copy_of("qwen3", tmp_path, tie_word_embeddings=False), HEADS["alone"])
    with pytest.raises(KVFlashError, match=f"no tensor {EMBEDDING}"):
        load_model(folder)


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
def test_tied_weights_and_yarn_as_in_transformers(head, transformers, tmp_path):
    import torch

    edit_tensors(folder := copy_of("qwen3", tmp_path, max_position_embeddings=80, rope_scaling=YARN), HEADS[head])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    right = theirs(torch.tensor([IDS * 4])).logits[0].detach().numpy()
    assert np.abs(logits_of(folder, IDS * 4) - right).max() < 1e-3


@pytest.mark.parametrize(("stated", "longest"), [(80, 256), (1000, 1000)])
def test_yarn_lengthens_the_context(stated, longest, tmp_path):
    assert load_model(copy_of("qwen3", tmp_path, max_position_embeddings=stated, rope_scaling=YARN)).max_ctx == longest


def test_one_file_comes_before_a_stale_index(tmp_path):
    index = (FIXTURES / "laguna" / "model.safetensors.index.json").read_bytes()
    edit_tensors(folder := copy_of("laguna", tmp_path), dict)
    (folder / "model.safetensors.index.json").write_bytes(index)
    assert failure_of(load_model(folder), "laguna") is None


def test_an_adapter_is_named(tmp_path, caplog):
    edit((folder := copy_of("llama", tmp_path)) / "adapter_config.json", peft_type="LORA")
    load_model(folder)
    assert "ignoring the adapter" in caplog.text
    (folder / "config.json").unlink()
    with pytest.raises(KVFlashError, match="merge it"):
        load_model(folder)


def spread_tokens(way, tmp_path):
    """The tiny llama, whose special tokens are known only from other files than tokenizer.json."""
    folder = copy_of("llama", tmp_path)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    settings = folder / "tokenizer_config.json"
    edit(folder / "tokenizer.json", added_tokens=added[:1])
    if way == "listed in the settings":
        edit(settings, added_tokens_decoder={str(token.pop("id")): token for token in added})
    elif way == "in the old files":
        edit(folder / "added_tokens.json", **{token["content"]: token["id"] for token in added[1:]})
        edit(settings, eos_token=None, additional_special_tokens=["<|im_start|>"])
        edit(folder / "special_tokens_map.json", eos_token={"content": "<|im_end|>"})
    else:
        edit(folder / "tokenizer.json", added_tokens=[token | {"special": False} for token in added])
        edit(settings, extra_special_tokens={"turn_token": "<|im_start|>"})
    return folder


WAYS = ["listed in the settings", "in the old files", "only named"]


@pytest.mark.parametrize("way", WAYS)
def test_special_tokens_from_whichever_file_names_them(way, tmp_path):
    model, said = load_model(spread_tokens(way, tmp_path)), [{"role": "user", "content": "<|im_start|> <|im_end|>?"}]
    assert model.tokenizer.encode_chat(said) == load_tokenizer(FIXTURES / "llama").encode_chat(said)
    assert model.tokenizer.decode([65, TURN_START, TURN_END, BOS]) == "A" and TURN_END in model.stop_ids


def test_an_added_token_that_cannot_have_its_id_is_refused(tmp_path):
    edit((folder := copy_of("llama", tmp_path)) / "added_tokens.json", **{"<far>": 270})
    with pytest.raises(KVFlashError, match="<far> has id 270"):
        load_tokenizer(folder)


def with_two_templates(where, tmp_path):
    folder = copy_of("llama", tmp_path)
    templates = {"default": "plain{{ eos_token }}", "tool_use": "{{ tools[0].name }}{{ documents }}"}
    if where == "settings":
        listed = [{"name": name, "template": template} for name, template in templates.items()]
        edit(folder / "tokenizer_config.json", chat_template=listed)
    else:
        (folder / "additional_chat_templates").mkdir()
        (folder / "chat_template.jinja").write_text(templates["default"])
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(templates["tool_use"])
    return folder


@pytest.mark.parametrize("where", ["settings", "files"])
def test_tools_choose_their_template(where, tmp_path):
    tokenizer = load_tokenizer(with_two_templates(where, tmp_path))
    assert untagged(tokenizer.render_tagged([])) == "plain<|im_end|>"
    assert untagged(tokenizer.render_tagged([], tools=[{"name": "tide"}])) == "tideNone"


@pytest.mark.slow
@pytest.mark.parametrize("way", [*WAYS, "settings", "files"])
def test_tokens_and_templates_as_in_transformers(way, transformers, tmp_path):
    folder = (spread_tokens if way in WAYS else with_two_templates)(way, tmp_path)
    ours, theirs = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for tools in (None, [{"name": "tide"}]):
        said = [{"role": "user", "content": "Hi"}]
        right = theirs.apply_chat_template(said, tools, add_generation_prompt=True).input_ids
        assert ours.encode_chat(said, tools=tools) == right
    assert ours.special_among(theirs.all_special_ids) == sorted(theirs.all_special_ids)
