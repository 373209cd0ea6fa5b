"""An oversized or too deeply nested request gets a quick 4xx, whichever field holds it."""

import json
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_model import QWEN, talking_checkpoint
from server_tools import CHAT, COMPLETE, MESSAGES, RESPONSES, asking, serving

from refimpl import KVFlashError
from refimpl.app.server import limits

USER = {"role": "user", "content": "Hi"}
BULK = {
    "text": json.dumps("lorem ipsum " * 80_000),
    "depth": "[" * 600 + "]" * 600,
    "lists": "[" + "[]," * 200_000 + "[]]",
    "a surrogate": r'"\ud800"',
}


def bodies(value):
    """The string "HERE" stands for the value."""
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": f'{{"a": {value}}}'}}
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": "HERE"}}
    yield CHAT, asking("HERE")
    yield CHAT, asking("Hi", model="HERE")
    yield CHAT, asking("Hi", tools=[{"type": "function", "function": {"name": "f", "parameters": {"a": "HERE"}}}])
    yield CHAT, {"messages": [USER, {"role": "assistant", "tool_calls": [call]}, USER]}
    yield CHAT, {"messages": [USER, {"role": "assistant", "content": "HERE"}, USER]}
    yield MESSAGES, {"messages": [USER, {"role": "assistant", "content": [use]}, USER]}
    yield MESSAGES, {"messages": [USER, {"role": "assistant", "content": "HERE"}]}
    yield MESSAGES, asking("Hi", system="HERE")
    yield COMPLETE, {"prompt": "HERE"}
    yield COMPLETE, {"prompt": ["Hi", "HERE"]}
    yield CHAT, asking("Hi", response_format={"type": "json_schema", "json_schema": {"schema": {"const": "HERE"}}})
    yield RESPONSES, {"input": "Hi", "instructions": "HERE"}
    yield RESPONSES, {"input": [USER, {"type": "function_call", "call_id": "1", **call["function"]}, USER]}


@pytest.mark.parametrize("value", BULK.values(), ids=BULK)
def test_bulk_is_refused_in_every_field(server, value):
    for path, body in bodies(value):
        status, reply = server.call(path, json.dumps(body | {"max_tokens": 1}).replace('"HERE"', value))
        assert status == 400 and reply["error"]["message"], (path, body.keys())


def depth_of(value):
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if items is None else 1 + max(map(depth_of, items), default=0)


awkward = st.text('[]{}",\\a', max_size=6)


@settings(max_examples=200)
@given(st.recursive(awkward, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(awkward, inner, max_size=2)))
def test_brackets_and_quotes_inside_strings_do_not_count(monkeypatch, value):
    monkeypatch.setattr(limits, "MOST_DEPTH", depth_of(value))
    assert limits.read_json(json.dumps(value).encode(), "it") == value
    with pytest.raises(KVFlashError, match="nested"):
        limits.read_json(json.dumps([value]).encode(), "it")


@pytest.mark.slow
def test_a_slow_template_is_stopped_and_an_endless_one_does_not_outlive_sigterm(tmp_path):
    folder = talking_checkpoint(tmp_path / "model", generation={"do_sample": True, "temperature": 5.0})
    (folder / "chat_template.jinja").write_text(
        "{% set many = range(99999) %}{% set last = messages[-1].content %}"
        "{% if last == 'slow' %}{% for a in many %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}"
        "{% if last == 'endless' %}{% for a in many %}{% for b in many %}{% endfor %}{% endfor %}{% endif %}" + QWEN
    )
    with serving(folder, "--device", "cpu") as server:
        status, reply = server.call(CHAT, asking("slow"))
        assert status == 400 and "too long" in reply["error"]["message"]

        replies = [server.ok(CHAT, asking("Hi", max_tokens=9, seed=1, **more)) for more in ({}, {"temperature": 5})]
        replies.append(server.ok(CHAT, asking("Hi", max_tokens=9, temperature=0)))
        default, sampled, greedy = (reply["choices"] for reply in replies)
        assert default == sampled != greedy and replies[0]["usage"]["paging"]["exact"]

        statuses = []
        (client := threading.Thread(target=lambda: statuses.append(server.call(CHAT, asking("endless"))[0]))).start()
        time.sleep(1)
        server.process.terminate()
        assert server.process.wait(20) == 0
        client.join()
        assert statuses == [503]
