"""Constrained output. The weights are random, so whatever is well formed in an answer is the grammar's doing."""

import json

import jsonschema
import numpy as np
import pytest
from scripted_model import QWEN, talking_checkpoint
from written_calls import MARKERS, as_json, as_laguna, as_xml

from refimpl import Context, KVFlashError, load_proposer
from refimpl.app.serving.calls.tools import Tool
from refimpl.app.serving.engine import Engine, EngineOptions
from refimpl.app.serving.events import Reasoning, Text
from refimpl.app.serving.request import Chat, Request, Schema
from refimpl.app.serving.service import Service
from refimpl.decoding.speculation.proposers import pool_draft

STRING = {"type": "string"}
PLACE = {"type": "object", "properties": {"city": STRING}, "required": ["city"], "additionalProperties": False}
PROPERTIES = {
    "to": {"$ref": "#/$defs/Place"},
    "days": {"type": "integer", "minimum": 1, "maximum": 30},
    "by": {"enum": ["rail", "7", None]},
    "note": {"anyOf": [STRING, {"type": "null"}]},
    "code": {"type": "string", "pattern": "^[0-9]{3}$"},
    "either": {"type": ["string", "boolean"]},
}
TRIP = PLACE | {"properties": PROPERTIES, "required": list(PROPERTIES)[:-1], "$defs": {"Place": PLACE}}
EITHER = {"anyOf": [PLACE, PLACE | {"properties": {"n": {"const": 1}}, "required": ["n"]}]}  # elements cannot say this
USER = [{"role": "user", "content": "Plan a trip. " * 9}]
SIGNS = {"json": "", "xml": "<function=", "gemma": "<|tool_call>", "laguna": "<arg_key>"}
ENDINGS = ["</think>", "</tool_call>", "<tool_call|>", "</parameter>", "</arg_value>", "<|im_end|>"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Vocabularies with tokens for the markers, and without."""
    root, ends = tmp_path_factory.mktemp("constrained"), ["</parameter>", "</arg_value>"]
    return [
        talking_checkpoint(root / str(n), "llama", markers=markers) for n, markers in enumerate([MARKERS + ends, []])
    ]


@pytest.fixture
def service(folders, device):
    def make(form="json", spelled=False, pool=None, speculate=None, **options):
        engine = Engine(EngineOptions(str(folders[spelled]), device, precise=True))
        engine.tokenizer.chat_template = f"{QWEN}{{# {SIGNS[form]} #}}"
        proposer = (
            load_proposer(engine.model if speculate == "model" else speculate, engine.model) if speculate else False
        )
        return Service(
            engine, Context(engine.model, pool, kv="f32", max_ctx=3000, proposer=proposer, gate=None, **options), 0
        )

    return make


def answer(service, chat, seed=0, bias=None, **others):
    """The reasoning, the text and the report. A bias towards whatever ends things keeps the answer short."""
    tokenizer = service.engine.tokenizer
    ids = [*filter(None, map(tokenizer.id_of, ENDINGS)), *b'"}]\n']
    sampling = {"max_tokens": 500, "temperature": 1.0, "seed": seed}
    request = Request(chat, sampling, logit_bias=dict.fromkeys(ids, 4) | (bias or {}), **others)
    *pieces, report = service.answer(*service.prepare([request]), lambda length: None)
    return *("".join(piece for piece in pieces if isinstance(piece, kind)) for kind in (Reasoning, Text)), report


@pytest.mark.slow
@pytest.mark.parametrize("think", [False, True])
def test_an_answer_fits_its_schema_after_any_reasoning(service, think):
    serving, chat = service(), Chat(USER, {"enable_thinking": think}, format=Schema(TRIP, "here"))
    answers = [answer(serving, chat, seed) for seed in range(4)]
    for _, text, report in answers:
        jsonschema.validate(json.loads(text), TRIP)
        assert report.ending == "stop"
    assert not think or any(reasoning for reasoning, *_ in answers)


def test_a_budget_ends_the_reasoning_and_the_format_still_holds(service):
    serving = service()
    chat = Chat(USER, {"enable_thinking": True}, format=Schema(PLACE, "here"), budget=3)
    reasoning, text, _ = answer(serving, chat, bias={serving.engine.tokenizer.id_of("</think>"): -100, ord("a"): 30})
    assert reasoning == "aaa" and text.startswith("{")


@pytest.mark.slow
@pytest.mark.parametrize("form", SIGNS)
@pytest.mark.parametrize("schema", [TRIP, EITHER], ids=["trip", "either"])
def test_a_forced_call_fits_its_tool(service, form, schema):
    serving, tools = service(form), [Tool("other"), Tool("plan", parameters=schema)]
    for seed in range(3):
        _, text, report = answer(serving, Chat(USER, tools=tools, must_call="plan", one_call=True), seed)
        ((name, arguments),) = report.calls
        jsonschema.validate(json.loads(arguments), schema)
        assert (name, text.strip(), report.ending) == ("plan", "", "stop")


@pytest.mark.parametrize("form", SIGNS)
@pytest.mark.parametrize("spelled", [False, True], ids=["tokens", "spelled"])
def test_a_strict_tool_binds_only_its_own_calls(service, form, spelled):
    def as_gemma(name, arguments):
        return f"<|tool_call>call:{name}{json.dumps(arguments)}<tool_call|>"

    write = {"json": as_json, "xml": as_xml, "gemma": as_gemma}.get(
        form, lambda *call: as_laguna(*call).replace("\n", "")
    )
    serving = service(form, spelled)
    chat = Chat(USER, {"enable_thinking": True}, [Tool("go", parameters=PLACE, strict=True), Tool("loose")])

    def allows(text):
        (prepared,) = serving.prepare([Request(chat, {})])
        ids = serving.engine.tokenizer.encode_raw(f"Hm.\n</think>\n\n{text}")
        return prepared.matcher.try_consume_tokens(ids) == len(ids) and prepared.matcher.is_accepting()

    assert allows("Just words.") and allows(f"Well.\n{write('go', {'city': 'Oslo'})}\n{write('loose', {'x': 1})}")
    assert not allows(write("go", {})) and not allows(write("go", {"town": "Oslo"})) and not allows(write("no", {}))


@pytest.mark.slow
def test_speculation_and_exact_mode_give_the_same_tokens(service, monkeypatch):
    monkeypatch.setattr(pool_draft, "LINK_SLOWDOWN", 10**6)
    chat, small = Chat(USER, format=Schema(TRIP, "here")), {"pool": 64, "chunk": 8, "tail": 2}
    arms = [service(), service(**small), service(speculate="pool", **small), service(speculate="model", tree=5)]
    texts = [answer(each, chat, min_p=0.01)[1] for each in arms]
    assert len(set(texts)) == 1 and json.loads(texts[0]) and all(each.context.stats.rounds for each in arms[2:])


@pytest.mark.slow
def test_min_p_and_a_bias_follow_their_definitions(service):
    serving = service()
    (context := Context(serving.context.model, kv="f32")).feed([65])
    logits = context.logits + 2 * (np.arange(272) == 66)
    temperature = float(logits.max() - np.sort(logits)[-4])
    likely = np.flatnonzero(np.exp((logits - logits.max()) / temperature) >= 0.36)
    drawn = set()
    for seed in range(120):
        request = Request([65], {"max_tokens": 1, "temperature": temperature, "seed": seed}, (), 0.36, {66: 2})
        list(serving.answer(*serving.prepare([request]), lambda length: None))
        drawn.add(serving.context.tokens[-1])
    assert drawn == set(likely) and len(drawn) > 1


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(3000)} | {"3000": {}}}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (
            {"properties": {"a": STRING, "b": {"items": {"uniqueItems": True}}}},
            r"here\.properties\.b\.items: .*uniqueItems",
        ),
        (
            TRIP | {"$defs": {"Place": {"type": "string", "format": "zz"}}},
            r"here\.(\$defs\.Place|properties\.to): .*zz",
        ),
        ({"properties": {"a": {"$ref": "other.json"}}}, r"here\.properties\.a\.\$ref: only references within"),
        (CHAIN, "here: the schema has over"),
        ({"type": "object", "description": "x" * 200_000}, "here: .* characters"),
        ({"$ref": "#"}, "be held to"),
    ],
    ids=["keyword", "format", "remote", "chain", "size", "endless"],
)
def test_a_schema_that_cannot_be_held_to_is_refused_by_its_place(service, schema, words):
    with pytest.raises(KVFlashError, match=words):
        answer(service(), Chat(USER, format=Schema(schema, "here")))


def test_the_longest_chain_that_is_allowed_compiles(service):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(395)}
    assert service().prepare([Request(Chat(USER, format=Schema(CHAIN | {"$defs": links | {"395": {}}}, "")), {})])


def test_only_a_strict_tool_needs_a_schema_that_is_supported(service):
    serving, schema = service("xml"), {"properties": {"a": {"uniqueItems": True}}}
    with pytest.raises(KVFlashError, match=r"^tools\.properties\.a: "):
        serving.prepare([Request(Chat(USER, tools=[Tool("f", "", schema, strict=True)]), {})])
    assert answer(serving, Chat(USER, tools=[Tool("f", "", schema)], must_call=True, one_call=True))[2].calls
