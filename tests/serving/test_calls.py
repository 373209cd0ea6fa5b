"""Reading tool calls, and the markers around them, as models really write them."""

import json
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_model import talking_checkpoint
from written_calls import MARKERS, WRITERS, as_gemma, as_json, as_laguna, as_xml

from refimpl.app.serving.calls.reader import CallReader
from refimpl.app.serving.calls.tools import Tool
from refimpl.app.serving.events import Arguments, CallStart, Reasoning, Text, Withdrawn
from refimpl.app.serving.reply import Reply
from refimpl.app.serving.scanner import Scanner
from refimpl.models.load import load_tokenizer

STRING, NULL = {"type": "string"}, {"type": "null"}
TIDE = Tool("tide", parameters={"properties": {"port": STRING, "note": STRING, "days": {"type": "integer"}}})
CALL, DAYS = as_xml("tide", {"days": 2}), [{"days": 2}]


def read(written, tool=TIDE, cuts=()):
    """The arguments, or None if the call is garbled."""
    edges = [0, *sorted(cut % len(written) for cut in cuts), len(written)]
    text = Scanner(written[start:stop] for start, stop in pairwise(edges))
    reader, sent = CallReader(text, [tool], str, lambda: False), []
    try:
        sent.extend(reader.read(text.take(*reader.fences)))
    except ValueError:
        with pytest.raises(json.JSONDecodeError):  # what a stream has sent must not pass for a call
            json.loads("".join(sent[1:]))
        return None
    assert sent[0] == tool.name
    return json.loads("".join(sent[1:]))


def values(strings):
    numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    keys = st.text("abc_é 1", min_size=1, max_size=4).map(lambda key: f"k{key}z")
    inner = st.recursive(
        st.none() | st.booleans() | numbers | strings,
        lambda each: st.lists(each, max_size=3) | st.dictionaries(keys, each, max_size=3),
        max_leaves=5,
    )
    return st.dictionaries(st.sampled_from(["port", "note", "days"]), strings | inner)


def tool_for(arguments):
    names = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
    return Tool(
        "tide", parameters={"properties": {k: {"type": names.get(type(v), "null")} for k, v in arguments.items()}}
    )


def joined(*parts):
    return st.lists(st.sampled_from(parts), max_size=8).map("".join)


cuts = st.lists(st.integers(0, 400), max_size=30) | st.just(range(400))
AWKWARD = st.text() | joined(*"\n \"'\\{}[],:<>", "null", "True", "7", "3.10", "🌊", "\\u00e9", "<b>", "</b>")
TAGS = ["<parameter=note>", "<parameter=x>", "</parameter>", "<function=tide>", "</function>", *MARKERS[2:]]
TAGS += ["<arg_key>note</arg_key><arg_value>", "<arg_key>", "</arg_value>"]


@settings(max_examples=400)
@given(st.sampled_from(WRITERS), values(AWKWARD), cuts)
def test_a_call_that_is_written_and_cut_anywhere_comes_back(write, arguments, cuts):
    assert json.dumps(read(write("tide", arguments), tool_for(arguments), cuts)) == json.dumps(arguments)


@settings(max_examples=400)
@given(st.sampled_from([as_xml, as_laguna]), joined(*TAGS, *(f"\n{tag}\n" for tag in TAGS), "\n", " word "), cuts)
def test_a_value_full_of_tags_is_never_altered(write, value, cuts):
    """But for a value that spells, to the letter, another argument or the end of the call. No reader could tell."""
    arguments = {"port": f"a{value}z", "note": "n"}
    got = read(write("tide", arguments), cuts=cuts)
    assert got == read(write("tide", arguments))
    assert got in (arguments, None) or "<tool_call>" in value or write("tide", got) == write("tide", arguments)


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    "value",
    [
        "Put </parameter> or </arg_value> last.",
        "Put </function></tool_call> last, then rest.",
        "Compare <parameter=a>1</parameter> with <parameter=note>2</parameter> today.",
        "So:\n<parameter=x>\n1\n</parameter>\nand no more.",
        "\n two lines \n\n",
    ],
)
def test_a_value_may_mention_tags(write, value):
    assert read(write("tide", {"port": value, "note": "n"})) == {"port": value, "note": "n"}


BOTH = {"port": "Hull", "days": 2}


@pytest.mark.parametrize(
    ("write", "old", "new", "arguments"),
    [
        (as_xml, "Hull\n</parameter>", "Hull", BOTH),
        (as_xml, "2\n</parameter>", "2", BOTH),
        (as_xml, "</function>\n", "", BOTH),
        (as_xml, "\n</tool_call>", "", BOTH),
        (as_xml, "\n", "", BOTH),
        (as_xml, "<tool_call>", "<tool_call>\n<tool_call>", BOTH),
        (as_xml, "</function>", "</function>\n</function>", BOTH),
        (as_xml, "Hull\n</parameter>\n<parameter=days>", "Hull\n<parameter=weeks>", None),
        (as_xml, "Hull\n</parameter>", "Hull\n</parameter>\n</parameter>", None),
        (as_xml, "Hull\n</parameter>", "Hull\n</parameter>\nand then", None),
        (as_xml, "=days", "=port", None),
        (as_xml, "\n</parameter>\n<parameter=days>\n", "</parameter><parameter=days>", BOTH),
        (as_xml, "\n</parameter>\n<parameter=days>\n", "</parameter><parameter=weeks>", None),
        (as_xml, "\n</function>\n</tool_call>", "", None),
        (as_laguna, "Hull</arg_value>\n", "Hull", BOTH),
        (as_laguna, "</arg_value>\n</tool_call>", "</tool_call>", BOTH),
        (as_json, "2}}", "2,}", BOTH),
        (as_json, "2", '"2"', BOTH),
        (as_json, '"Hull"', "3.10", {"port": "3.10", "days": 2}),
        (as_json, '"Hull"', r'"C:\docs"', {"port": r"C:\docs", "days": 2}),
        (as_json, '"arguments"', '"parameters"', BOTH),
        (as_json, json.dumps(BOTH), json.dumps(json.dumps(BOTH)), BOTH),
        (as_json, '"arguments"', '"days"', None),
        (as_json, "Hull", 'the "Hull"', None),
        (as_json, "Hull", r"\ud83c", None),
        (as_json, "2", "NaN", None),
        (as_json, "2", "1e999", None),
        (as_json, "2", "[" * 5000, None),
        (as_gemma, '<|"|>', "'", BOTH),
        (as_gemma, '<|"|>Hull<|"|>', '"a, b: c"', {"port": "a, b: c", "days": 2}),
        (as_gemma, '<|"|>', "", None),
    ],
)
def test_a_flawed_call_is_read_only_if_it_has_one_meaning(write, old, new, arguments):
    assert old in (written := write("tide", BOTH)) and read(written.replace(old, new)) == arguments


@pytest.mark.parametrize(("write", "free"), [(as_json, None), (as_xml, {"at": '{"a": 1, "a": 2}'})])
def test_a_key_may_come_twice_only_under_a_grammar(write, free):
    written, schema = write("tide", {"at": {"a": 1, "b": 2}}).replace('"b"', '"a"'), {"properties": {"at": {}}}
    assert read(written, Tool("tide", parameters=schema)) == free
    assert read(written, Tool("tide", parameters=schema, held=True)) == {"at": {"a": 2}}


CODE = {"$ref": "#/$defs/Code"}


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        (STRING, "null", "null"),
        (STRING, '"quoted"', '"quoted"'),
        (CODE, "90210", "90210"),
        ({"anyOf": [CODE, NULL]}, "3.10", "3.10"),
        ({"anyOf": [CODE, NULL]}, "null", None),
        ({"oneOf": [STRING, NULL]}, "true", "true"),
        ({"allOf": [CODE]}, "77", "77"),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"const": "2"}, "2", "2"),
        ({"type": ["string", "integer"]}, "3.10", "3.10"),
        ({"type": ["string", "integer"]}, "3", 3),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', False,]", ["a", False]),
        ({"type": "integer"}, "about 3", "about 3"),
        ({"$ref": "#/properties/x"}, "3", 3),
        ({"type": 7, "anyOf": "no", "enum": 3}, "3", 3),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, written, meant):
    tool = Tool("tide", parameters={"properties": {"x": schema}, "$defs": {"Code": STRING}})
    assert json.dumps(read(as_xml("tide", {"x": written}), tool)) == json.dumps({"x": meant})


class Dictation:
    """A context with no model, which writes these tokens."""

    def __init__(self, tokenizer, prompt, said):
        self.model = SimpleNamespace(tokenizer=tokenizer, stop_ids={tokenizer.eos_id})
        self.ids, self.said, self.stop_reason = tokenizer.encode_raw(prompt), tokenizer.encode_raw(said), None

    def __len__(self):
        return len(self.ids)

    def tokens_from(self, start):
        return self.ids[start:]

    def generate(self, max_tokens):
        for token in self.said[:max_tokens]:
            self.ids.append(token)
            yield token
        self.stop_reason = "stop" if max_tokens > len(self.said) else "max_tokens"


@pytest.fixture(scope="module")
def reply_to(tmp_path_factory):
    tokenizer = load_tokenizer(talking_checkpoint(tmp_path_factory.mktemp("calls") / "model", markers=MARKERS))

    def run(said, prompt="Hi", max_tokens=9999, tools=(TIDE,), **options):
        pieces = list(
            reply := Reply(Dictation(tokenizer, prompt, said), {"max_tokens": max_tokens}, tools=tools, **options)
        )
        texts = ("".join(piece for piece in pieces if isinstance(piece, kind)) for kind in (Reasoning, Text))
        return (*texts, [json.loads(call.arguments) for call in reply.calls]), pieces

    return run


THOUGHT = "<|channel>thought\nA\n<channel|>"
GARBLED = CALL.replace("</parameter>", "</parameter>\n</parameter>")


@pytest.mark.parametrize(
    ("said", "reasoning", "text", "calls"),
    [
        (f"Looking.\n\n{CALL}\n{CALL}\n</tool_call>", "", "Looking.", DAYS * 2),
        (f"{GARBLED}{CALL}", "", GARBLED, DAYS),
        ("<tool_call>{oops</tool_call>.", "", "<tool_call>{oops</tool_call>.", []),
        (f"Use <tool_call> and </tool_call> so.{CALL}", "", "Use <tool_call> and </tool_call> so.", DAYS),
        (f"<think>\nHm.\n{CALL}\n{CALL}", "Hm.\n", "", DAYS * 2),
        (f"<think>\nOr {CALL}?\n</think>\n\nNo.", f"Or {CALL}?", "No.", []),
        (f"<think>\n{CALL}\n</think>\n\n{CALL}", CALL, "", DAYS),
        ("<think>\n<think>\nA\n</think>\n\n</think>\n\nYes.\n</think>", "A", "Yes.\n", []),
        ("It ends in </think>, after <think>.", "", "It ends in </think>, after <think>.", []),
        (f"{THOUGHT}Eight. {THOUGHT}Surely.<channel|>", "AA", "Eight. Surely.", []),
    ],
)
def test_a_reply_is_taken_apart(reply_to, said, reasoning, text, calls):
    assert reply_to(said)[0] == (reasoning, text, calls)


def test_calls_are_text_if_no_tool_is_offered_and_one_may_end_the_reply(reply_to):
    assert reply_to(CALL, tools=())[0] == ("", CALL, [])
    assert reply_to(CALL * 2, one_call=True)[0] == ("", "", DAYS)


@pytest.mark.parametrize("write", WRITERS)
def test_a_call_that_is_cut_off_anywhere_leaves_no_text_and_no_call(reply_to, write):
    for count in range(3, 200):
        parts, _ = reply_to("Hm." + write("tide", BOTH), max_tokens=count)
        assert parts in [("", "Hm.", []), ("", "Hm.", [BOTH])]
    assert parts[2]


@pytest.mark.parametrize("write", [as_json, as_xml, as_gemma, as_laguna])
def test_long_arguments_go_out_as_they_are_written(reply_to, write):
    said = write("tide", long := {"port": 'a "ripe" pear\n' * 30})
    (*_, calls), pieces = reply_to(said)
    assert calls == [long] == [json.loads("".join(piece for piece in pieces if isinstance(piece, Arguments)))]
    (*_, calls), (name, *pieces) = reply_to(said, max_tokens=300)
    assert (calls, type(name), name) == ([], CallStart, "tide") and len(pieces) > 50


def test_a_long_call_that_turns_out_garbled_is_withdrawn(reply_to):
    said = as_xml("tide", {"port": "x" * 200, "note": "n"}).replace("=note", "=port")
    parts, pieces = reply_to(said)
    assert parts == ("", said, []) and isinstance(pieces[-2], Withdrawn)
