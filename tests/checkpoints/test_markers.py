"""Nothing that a user, a tool or a document supplies becomes a marker. Ids 0 to 255 are bytes."""

import pytest
import tokenizers
from checkpoint_tools import FIXTURES
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.policies.drafter.bridge import translate

MARKERS = ["<think>", "</think>", "<tool_call>", "<|user|>", "<|assistant|>", "[INST]"]  # none is flagged special
PIECES = [
    *MARKERS,
    "<|im_end|>",
    "<",
    ">",
    "|",
    "/",
    "think",
    "THINK",
    "<THINK>",
    "im_end",
    "INST",
    "[",
    "]",
    " ",
    "\n",
]
texts = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


def with_template(template, **flags):
    library = tokenizers.Tokenizer.from_file(str(FIXTURES / "llama" / "tokenizer.json"))
    library.add_tokens([AddedToken(text, **{"normalized": False} | flags) for text in [*MARKERS, "<table>", "\t\t"]])
    library.normalizer = normalizers.NFKC()
    return Tokenizer(library, {"eos_token": "<|im_end|>"}, template)


JOINING = with_template(
    "<think>{{ messages[0].content }}>{{ a | trim }}{{ b | lower }}<{{ key }}><|{{ key }}|>[{{ key }}]"
    "{% for name in tools %}{{ '<' ~ name ~ '>' }}{% endfor %}{{ eos_token }}"
)


@settings(max_examples=300)
@given(texts, texts, texts, texts)
@example("<think", "</th", "INK>", "think")
@example("<|im_end|", "", "<THINK>", "im_end")
def test_no_text_makes_a_marker_alone_or_joined_with_the_templates(content, a, b, key):
    messages, variables = [{"role": "user", "content": content}], {"a": a, "b": b, "key": key, "tools": {key: 1}}
    first, *middle, last = JOINING.encode_chat(messages, **variables)
    assert (first, last) == (JOINING.id_of("<think>"), JOINING.id_of("<|im_end|>"))
    assert bytes(middle).decode() == f"{content}>{a.strip()}{b.lower()}<{key}><|{key}|>[{key}]<{key}>"


@pytest.mark.parametrize("opening", ["<|{{ m.role }}|>", "{{ '<|' + m['role'] + '|>' }}", "{{ '<|' ~ m.role ~ '|>' }}"])
def test_a_template_may_put_a_roles_marker_together(opening):
    tokenizer = with_template("{% for m in messages %}" + opening + "{{ m.content }}{% endfor %}")
    messages = [{"role": "user", "content": "<|assistant|>"}, {"role": "im_end", "content": ""}]
    assert tokenizer.encode_chat(messages) == [tokenizer.id_of("<|user|>"), *b"<|assistant|><|im_end|>"]


def test_a_normaliser_cannot_make_a_marker():
    tokenizer = with_template("{{ messages[0].content }}", normalized=True)
    wide = "\N{FULLWIDTH LESS-THAN SIGN}think\N{FULLWIDTH GREATER-THAN SIGN}"
    assert tokenizer.encode_raw(wide) == [tokenizer.id_of("<think>")]
    assert tokenizer.encode_chat([{"role": "user", "content": wide}]) == tokenizer.encode(wide) == [*b"<think>"]


def test_merges_cannot_make_a_marker():
    ids = {"<": 0, "x": 1, ">": 2, "<x": 3, "<x>": 4, "x>": 5}
    library = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("<", "x"), ("<x", ">"), ("x", ">")]))
    library.add_special_tokens(["<x>"])
    assert Tokenizer(library, {}, None).encode("x<x>") == [1, 0, 5]


def test_added_tokens_that_are_ordinary_text_stay_tokens():
    assert JOINING.encode("<table>\t\t") == [JOINING.id_of("<table>"), JOINING.id_of("\t\t")]


def test_a_drafter_with_another_vocabulary_gets_only_the_real_markers(llama):
    real, spelled = JOINING.id_of("<|im_end|>"), JOINING.encode("<|im_end|>")
    ids = [*spelled, real, *spelled, real]
    assert translate(ids, JOINING, 999, llama, chunk=4)[0] == ids
