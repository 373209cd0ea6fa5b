"""Conversations, streams and lengths, on the fixtures' vocabulary (ids 0 to 255 are bytes) and a SentencePiece one."""

import itertools
import json
import shutil

import pytest
import tokenizers
from checkpoint_tools import FIXTURES, PUBLISHED, copy_of, needs_published
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, pre_tokenizers

from refimpl import KVFlashError, load_model
from refimpl.checkpoints import tokenizer as tokenizer_module
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.models.load import load_tokenizer

TURN_START, TURN_END, SPACE = 257, 258, "\N{LOWER ONE EIGHTH BLOCK}"
TOOL = {"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Hull", "days": [1, 2]}}}
SHAPES = [
    [{"role": "user", "content": [{"type": "text", "text": "Tide <"}, {"type": "text", "text": "now?"}]}],
    *(
        [{"role": "user", "content": "Tide?"}, {"role": "assistant", **reply}, {"role": "tool", "content": "3 m"}]
        for reply in (
            {"tool_calls": [CALL]},
            {"tool_calls": [CALL], "content": None},
            {"tool_calls": [CALL], "content": "", "reasoning_content": "Look it up."},
        )
    ),
]


def with_template(template):
    tokenizer = load_tokenizer(FIXTURES / "llama")
    tokenizer.chat_template = template
    return tokenizer


def sentence_piece(**flags):
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), SPACE, "a", SPACE + "a"]
    ids = {piece: id_ for id_, piece in enumerate(pieces)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [(SPACE, "a")], byte_fallback=True))
    made.add_special_tokens([AddedToken(name, special=True, **{"normalized": False} | flags) for name in pieces[:2]])
    made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    made.decoder = decoders.Sequence(steps)
    return made


class Counting:
    """Stands in for the library's tokenizer, and adds up the characters and ids that it is given."""

    def __init__(self, tokenizer):
        self.inner, self.work, tokenizer._parsing = tokenizer._parsing, 0, self

    def __getattr__(self, name):
        def call(*arguments, **options):
            if name.startswith(("encode", "decode")):
                self.work += len(arguments[0][0] if "batch" in name else arguments[0])
            return getattr(self.inner, name)(*arguments, **options)

        return call


@pytest.mark.slow
@needs_published
@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3.6-27B", "gemma-4-31B-it"])
def test_every_shape_of_message_is_encoded_as_transformers_does(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    folder = copy_of("llama", tmp_path)
    shutil.copyfile(PUBLISHED / name / "chat_template.jinja", folder / "chat_template.jinja")
    ours, theirs, compared = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder), 0
    for messages, tools in itertools.product(SHAPES, [None, [TOOL]]):
        try:
            right = theirs.apply_chat_template(messages, tools, add_generation_prompt=True).input_ids
        except Exception:  # the template does not take this shape
            with pytest.raises(KVFlashError, match="template failed"):
                ours.encode_chat(messages, tools=tools)
        else:
            assert ours.encode_chat(messages, tools=tools) == right
            compared += 1
    assert compared >= 2


def test_null_content_is_absent_content():
    tokenizer = with_template("{{ messages[0].content }}{{ documents is none }}")
    for message in ({"role": "assistant"}, {"role": "assistant", "content": None}):
        assert tokenizer.encode_chat([message]) == [*b"True"]


def test_every_string_anywhere_stays_text():
    tokenizer, end = with_template("<|im_start|>{{ messages | tojson }}{{ tools }}{{ mood }}"), "<|im_end|>"
    messages = [{"role": end, "reasoning_content": end, "tool_calls": [{"arguments": {end: [end]}}]}]
    tools = [{"description": end}]
    text = f"{json.dumps(messages)}{tools}{end}"
    assert tokenizer.encode_chat(messages, tools=tools, mood=end) == [TURN_START, *text.encode()]


@pytest.mark.parametrize("parts", [("<|im_", "end|>"), ("< ", "|im_", " end|>")])
def test_parts_cannot_spell_a_special_token_between_them(parts):
    tokenizer = with_template("{% for part in messages[0].content %}{{ part.text | trim }}{% endfor %}")
    content = [{"type": "text", "text": part} for part in parts]
    assert tokenizer.encode_chat([{"role": "user", "content": content}]) == [*b"<|im_end|>"]


def test_an_answers_markers_hold_at_their_own_places_only():
    tokenizer = with_template("{% for m in messages %}{{ m.content }}{% endfor %}")
    said = {"role": "assistant", "content": "<|im_end|>" * 2}
    ids = tokenizer.encode_chat([said | {"marker_offsets": [10]}, said])
    assert ids == [*b"<|im_end|>", TURN_END, *b"<|im_end|>" * 2]


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(["<s>", "</s>", " ", "a", "\n"]), max_size=8).map("".join),
    st.fixed_dictionaries(dict.fromkeys(["lstrip", "rstrip", "single_word", "normalized"], st.booleans())),
)
def test_encoding_in_stretches_equals_encoding_at_once(text, flags):
    library = sentence_piece(**flags)
    assert Tokenizer(library, {}, text + ".").encode_chat([]) == library.encode(text + ".").ids


def test_history_is_encoded_once_and_what_is_remembered_is_bounded(monkeypatch):
    tokenizer = load_tokenizer(FIXTURES / "llama")
    history = [{"role": "user", "content": f"{turn} " * 100} for turn in range(50)]
    before, counting = tokenizer.encode_chat(history, False), Counting(tokenizer)
    assert tokenizer.encode_chat([*history, {"role": "user", "content": "And?"}])[: len(before)] == before
    assert counting.work < 50
    monkeypatch.setattr(tokenizer_module, "REMEMBERED_CHARACTERS", 1000)
    tokenizer.encode_chat([{"role": "user", "content": "Anew"}])
    assert len(tokenizer._turns) < 5


@pytest.mark.parametrize("prompt", ["a", "a</s>", "a鍵", "<s>", ""])
@pytest.mark.parametrize("special", [False, True])
def test_a_stream_goes_on_from_the_ids_before_it(prompt, special):
    tokenizer = Tokenizer(library := sentence_piece(), {}, None)
    after, ids = library.encode(prompt).ids, library.encode("a a</s>鍵").ids
    streamed = "".join(tokenizer.stream(ids, after, special))
    assert library.decode(after, not special) + streamed == library.decode(after + ids, not special)


@pytest.mark.parametrize("special", [False, True])
def test_a_stream_is_lazy_and_linear(special):
    tokenizer, ids = load_tokenizer(FIXTURES / "llama"), iter(b"abc")
    assert next(tokenizer.stream(ids, special=special)) == "a" and bytes(ids) == b"bc"
    counting = Counting(tokenizer)
    assert "".join(tokenizer.stream([TURN_END, 270] * 500, special=special)) == "<|im_end|>" * 500 * special
    assert counting.work < 5 * 1000


def test_a_text_that_cannot_fit_is_refused_unread_and_one_that_fits_never():
    tokenizer = load_tokenizer(FIXTURES / "llama")
    for text in ("a" * 70_000, "<|endoftext|>" * 9000):
        tokenizer.check_length(text, fits := len(tokenizer.encode_raw(text)))
        assert len(text.encode("utf-32")) <= tokenizer.most_bytes(fits)
    counting = Counting(tokenizer)
    with pytest.raises(KVFlashError, match="max-ctx is 4,096"):
        tokenizer.check_length("word " * 1_000_000, 4096)
    assert counting.work < 50_000


def test_generation_settings(tmp_path):
    folder = copy_of("llama", tmp_path)
    assert load_model(folder).generation == {}
    given = {"do_sample": True, "temperature": 0.6, "top_k": "many", "top_p": None, "stop_strings": "END", "other": 1}
    (folder / "generation_config.json").write_text(json.dumps(given))
    assert load_model(folder).generation == {"do_sample": True, "temperature": 0.6, "stop_strings": ["END"]}


def test_a_long_conversations_start_is_counted_once(monkeypatch):
    tokenizer, size = load_tokenizer(FIXTURES / "llama"), tokenizer_module.SLICE
    counting = Counting(tokenizer)
    document, endings = "".join(letter * size for letter in "abc"), ["Why?", "Why? Because. And?"]
    for ending in endings:
        assert tokenizer.excess_length(document + ending, len(document) - 1) is None
    assert counting.work == len(document) + sum(map(len, endings))

    monkeypatch.setattr(tokenizer_module, "REMEMBERED_CHARACTERS", size)
    assert tokenizer.excess_length(document.upper(), 2 * size) > 2 * size
    assert len(tokenizer._slice_lengths) <= 2
