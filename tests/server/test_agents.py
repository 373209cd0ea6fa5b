"""What agents and evaluation harnesses send, and what they need back."""

import json
import re

import numpy as np
import pytest
from server_tools import CHAT, COMPLETE, MESSAGES, RESPONSES, asking, text_in

from refimpl import Context, load_model

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
FUNCTION = {"name": "tide", "parameters": SCHEMA}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    MESSAGES: [{"name": "tide", "input_schema": SCHEMA}],
    RESPONSES: [{"type": "namespace", "name": "sea", "tools": [{"type": "function", **FUNCTION}]}],
}
LONG = 'a "ripe" pear, ' * 20


def call(port):
    return f"<tool_call>\n<function=tide>\n<parameter=port>\n{port}\n</parameter>\n</function>\n</tool_call>"


def body_for(path, said, **fields):
    return {"input": f"«{said}»", **fields} if path == RESPONSES else asking(f"«{said}»", **fields)


def argument_deltas(path, events):
    if path == CHAT:
        calls = [
            call
            for event in events
            for each in event.get("choices", [])
            for call in each["delta"].get("tool_calls", [])
        ]
        return [call["function"]["arguments"] for call in calls]
    if path == MESSAGES:
        return [event["delta"]["partial_json"] for event in events if "partial_json" in event.get("delta", {})]
    return [event["delta"] for event in events if event["type"] == "response.function_call_arguments.delta"]


@pytest.mark.slow
@pytest.mark.parametrize("path", TOOLS)
def test_arguments_stream_and_a_call_that_is_not_whole_is_never_delivered(server, path):
    def ask(said, **fields):
        return server.ok(path, body_for(path, said, tools=TOOLS[path], **fields))

    pieces = argument_deltas(path, ask(call(LONG), stream=True))
    assert json.loads("".join(pieces)) == {"port": LONG} and len(pieces) > 50
    cut_off = ask(call(LONG), stream=True, max_tokens=250)
    assert "pear" in "".join(argument_deltas(path, cut_off)) and "output_item.done" not in json.dumps(cut_off)
    assert "pear" not in json.dumps(ask(call(LONG), max_tokens=250))

    garbled = call(f"{LONG}\n</parameter>\n<parameter=port>\nagain")
    assert "garbled a tool call" in json.dumps(ask(garbled, stream=True)[-1])
    assert json.dumps(garbled) in json.dumps(ask(garbled))


def test_a_response_is_streamed_in_items_and_its_output_serves_as_input(server):
    body = body_for(
        RESPONSES, f"<think>Hm.</think>Look.{call('Hull')}", tools=TOOLS[RESPONSES], instructions="Be brief."
    )
    events = server.ok(RESPONSES, body | {"stream": True})
    steps = " ".join(
        dict.fromkeys(event["type"].removeprefix("response.") for event in events if event.get("output_index") == 1)
    )
    assert (
        steps
        == "output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done"
    )
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]

    thought, message, called = server.ok(RESPONSES, body)["output"]
    assert (thought["summary"], thought["content"][0]["text"], message["content"][0]["text"]) == ([], "Hm.", "Look.")
    assert (called["namespace"], called["name"], called["arguments"]) == ("sea", "tide", '{"port": "Hull"}')
    result = {"type": "function_call_output", "call_id": called["call_id"], "output": "«Six.»"}
    second = server.ok(RESPONSES, body | {"input": [{"role": "user", "content": body["input"]}, *items, result]})
    assert second["output"][0]["content"][0]["text"] == "Six."
    assert second["usage"]["input_tokens_details"]["cached_tokens"] > len(json.dumps(FUNCTION))
    assert server.ok(RESPONSES, body | {"max_output_tokens": 2})["incomplete_details"] == {
        "reason": "max_output_tokens"
    }


ONLY = {
    "type": "object",
    "properties": {"port": {"const": "Hull"}},
    "required": ["port"],
    "additionalProperties": False,
}
TYPED = [
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": ONLY}}}),
    (CHAT, {"tools": [{"type": "function", "function": {"name": "f", "parameters": ONLY}}], "tool_choice": "required"}),
    (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": ONLY}}}),
    (MESSAGES, {"tools": [{"name": "f", "input_schema": ONLY}], "tool_choice": {"type": "tool", "name": "f"}}),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "a", "schema": ONLY}}}),
    (RESPONSES, {"tools": [{"type": "function", "name": "f", "parameters": ONLY}], "tool_choice": "required"}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("path", "fields"), TYPED)
def test_each_api_can_ask_for_typed_output_and_names_a_bad_schemas_place(server, path, fields):
    body = ({"input": "Hi"} if path == RESPONSES else asking("Hi")) | fields | {"max_tokens": 200}
    reply = server.ok(path, body)
    assert "Hull" in json.dumps([reply.get(key) for key in ("choices", "content", "output")])

    strict = json.dumps(body).replace('"name": "f", ', '"name": "f", "strict": true, ')
    for bad, words in [
        ('"contains": {}', r"properties\.port: .*contains"),
        ('"a": ' + "[" * 70 + "]" * 70, "deep, in "),
    ]:
        status, refusal = server.call(path, strict.replace('"const": "Hull"', bad))
        assert (
            status == 400 and re.search(words, message := refusal["error"]["message"]) and next(iter(fields)) in message
        )


def test_claude_codes_fields_are_taken_and_its_billing_line_is_not_read(server):
    def count(**fields):
        return server.ok(f"{MESSAGES}/count_tokens", asking("Hi", system="Be brief.", tools=TOOLS[MESSAGES]) | fields)

    line = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=1f;"}
    later = {"name": "later", "description": "x" * 500, "input_schema": SCHEMA, "defer_loading": True}
    tools = [TOOLS[MESSAGES][0] | {"eager_input_streaming": True, "defer_loading": False}, later]
    assert count() == count(
        system=[line, {"type": "text", "text": "Be brief."}],
        tools=tools,
        output_config={"effort": "high"},
        thinking={"type": "disabled", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    use = {"type": "tool_use", "id": "1", "name": "tide", "input": {}, "caller": {"type": "direct"}}
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "later"}]}
    turns = [("user", "Hi"), ("system", "So."), ("assistant", [use]), ("user", [found])]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert count(tools=tools, messages=messages)["input_tokens"] > count(messages=messages)["input_tokens"] + 500


@pytest.mark.slow
def test_any_length_is_counted_and_an_overflow_has_the_words_that_clients_know(server):
    short, long = (server.ok(f"{MESSAGES}/count_tokens", asking("ab cd " * n))["input_tokens"] for n in (1, 100_001))
    assert long - short == 600_000
    for text in ("x" * 4100, "x" * 50_000):
        for path in TOOLS:
            error = server.call(path, body_for(path, text))[1]["error"]
            assert re.match(r"prompt is too long: \d+ tokens > 4095 maximum", error["message"])
            assert path == MESSAGES or error["code"] == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_spell_the_content_in_bytes_and_nothing_else(server, stream):
    said = f"<think>Hm.</think>\n\nThé: 2€.\n{call('Hull')}ST and STOP here"
    body = body_for(CHAT, said, logprobs=True, top_logprobs=2, stop="STOP", tools=TOOLS[CHAT], stream=stream)
    reply = server.ok(CHAT, body)
    assert text_in(CHAT, reply) == "Thé: 2€.ST and "
    for (choice,) in (each["choices"] for each in (reply if stream else [reply])):
        content, entries = choice.get("delta", choice.get("message")).get("content", ""), choice["logprobs"]["content"]
        assert [entry["bytes"] for entry in entries] == [[byte] for byte in content.encode()]
        assert all(len(entry["top_logprobs"]) == 2 for entry in entries)


def test_a_batch_is_echoed_with_each_prompt_tokens_logprob_and_one_more(server, talking, device):
    model = load_model(talking, device)
    prompts = [[65 + n % 26 for n in range(300)], [66], model.tokenizer.encode("«»")]  # the last is answered by a stop
    reply = server.ok(COMPLETE, {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0})
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2] and reply["usage"]["prompt_tokens"] == 305
    for ids, choice in zip(prompts, reply["choices"], strict=True):
        rows, given = Context(model, None).feed(ids, all_logits=True), choice["logprobs"]
        rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
        assert len(given["token_logprobs"]) == len(ids) + 1 and given["token_logprobs"][0] is None
        assert choice["text"].startswith(model.tokenizer.decode(ids))
        np.testing.assert_allclose(
            given["token_logprobs"][1:-1], rows[range(len(ids) - 1), ids[1:]], atol=2e-2 if device == "cuda" else 2e-4
        )
        np.testing.assert_allclose(
            [max(top.values()) for top in given["top_logprobs"][1:]],
            rows.max(axis=1),
            atol=2e-2 if device == "cuda" else 2e-4,
        )
