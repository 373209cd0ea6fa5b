"""The tokenizer, on the fixtures' vocabulary: ids 0 to 255 are bytes."""

import json

import pytest
import tokenizers
from checkpoint_tools import FIXTURES, copy_of
from hypothesis import given
from hypothesis import strategies as st

from refimpl import KVFlashError, load_model
from refimpl.checkpoints.chat_template import render_chat

END_OF_TEXT, TURN_START, TURN_END, BOS = range(256, 260)
TOKENIZER = load_model(FIXTURES / "llama").tokenizer

fragments = st.sampled_from(["<|im_end|>", "<|im_", "start|>", "<bos>", "<", " ", "\n", "\U00020000", "鍵", "🗝️"])
tricky_text = st.lists(fragments | st.text(max_size=3), max_size=6).map("".join)


def user_says(text):
    return [{"role": "user", "content": text}]


@given(tricky_text)
def test_spellings_of_special_tokens_stay_text(text):
    assert TOKENIZER.encode(text) == list(text.encode())
    turn = [TURN_START, *f"user\n{text}".encode(), TURN_END]
    assert TOKENIZER.encode_chat(user_says(text)) == [*turn, *b"\n", TURN_START, *b"assistant\n"]


def test_raw_text_obeys_special_tokens():
    assert TOKENIZER.encode_raw("a<|im_end|>") == [*b"a", TURN_END]


@given(tricky_text.filter(lambda text: "\N{REPLACEMENT CHARACTER}" not in text))
def test_streaming_gives_each_character_whole_and_at_once(text):
    assert list(TOKENIZER.stream(TOKENIZER.encode(text))) == list(text)


def test_streaming_shows_an_unfinished_character_at_the_end():
    assert list(TOKENIZER.stream([*b"a", TURN_END, *"鍵".encode()[:2]])) == ["a", "\N{REPLACEMENT CHARACTER}"]


@pytest.mark.parametrize("variant", ["gemma4", "laguna"])
def test_bos_comes_exactly_once(variant, tmp_path):
    tokenizer = load_model(folder := copy_of(variant, tmp_path)).tokenizer
    assert tokenizer.encode_raw("a") == tokenizer.encode_raw("<bos>a") == [BOS, *b"a"]
    assert tokenizer.encode_chat(user_says("a"))[:2] == [BOS, TURN_START]
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert load_model(folder).tokenizer.encode_chat(user_says("a")) == [BOS, *b"a"]


def test_other_families_get_a_bos_only_from_their_tokenizer(tmp_path):
    folder = copy_of("qwen3", tmp_path)
    assert load_model(folder).tokenizer.encode_raw("a") == [*b"a"]
    adding = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    adding.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)])
    adding.save(str(folder / "tokenizer.json"))
    tokenizer = load_model(folder).tokenizer
    assert tokenizer.encode_raw("a") == tokenizer.encode_raw("<bos>a") == [BOS, *b"a"]


def test_stop_ids_are_the_union_of_all_the_files(tmp_path):
    folder = copy_of("gemma4", tmp_path, eos_token_id=7)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [8, 9]}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<|im_start|>"}}))
    assert load_model(folder).stop_ids == {7, 8, 9, TURN_START, END_OF_TEXT, TURN_END}


def test_generation_blocks_are_rendered():
    assert render_chat("{% generation %}{{ messages[0].content }}{% endgeneration %}", user_says("a")) == "a"


@pytest.mark.parametrize(
    "template",
    ["{{ messages.__class__.__mro__ }}", "{{ messages.clear() }}", "{% if", "{{ raise_exception('no\nuser') }}"],
)
def test_a_template_that_misbehaves_gives_one_line(template):
    with pytest.raises(KVFlashError, match=r"^the model's chat template failed: .*\Z"):
        render_chat(template, user_says("a"))


@pytest.mark.parametrize("text", ["\ud800", b"bytes"])
def test_what_is_not_text_is_refused(text):
    for encode in (TOKENIZER.encode, TOKENIZER.encode_raw, lambda text: TOKENIZER.encode_chat(user_says(text))):
        with pytest.raises(KVFlashError, match="valid Unicode"):
            encode(text)
