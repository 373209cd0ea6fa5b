"""What each route answers, and what it refuses."""

import numpy as np
import pytest
from server_tools import CHAT, COMPLETE, MESSAGES, RESPONSES, asking, text_in

from refimpl import Context, load_model

SAID = "Ebb at 6, 潮汐 🌊\n\n<b>flood</b> at 12"


def body_for(path, text, **fields):
    return {"prompt": text, **fields} if path == COMPLETE else asking(text, **fields)


@pytest.mark.parametrize("path", [CHAT, COMPLETE, MESSAGES])
@pytest.mark.parametrize("stream", [False, True])
def test_the_text_and_why_it_ended(server, path, stream):
    def ask(**fields):
        reply = server.ok(path, body_for(path, f"Say «{SAID}»", stream=stream, **fields))
        if path == MESSAGES:
            return text_in(path, reply), (reply[-2]["delta"] if stream else reply)["stop_reason"]
        return text_in(path, reply), (reply[-1] if stream else reply)["choices"][0]["finish_reason"]

    stop, reasons = "stop", ["stop", "length", "stop"]
    if path == MESSAGES:
        stop, reasons = "stop_sequences", ["end_turn", "max_tokens", "stop_sequence"]
    answers = [ask(), ask(max_tokens=3), ask(**{stop: ["flood", "🌊\n"]})]
    assert answers == list(zip([SAID, "Ebb", "Ebb at 6, 潮汐 "], reasons, strict=True))


def test_a_seeded_completion_and_its_logprobs_are_the_librarys(server, talking, device):
    sampling = {"max_tokens": 6, "temperature": 0.9, "top_k": 40, "seed": 5, "frequency_penalty": 1.5}
    context, prompt = Context(load_model(talking, device), 512, "scan"), list(range(40, 90))
    context.feed(prompt, lookahead=True)
    rows, tokens = [context.logits], []
    for token in context.generate(**sampling):
        tokens.append(token)
        rows.append(context.logits)
    expected = [row[token] - np.log(np.exp(row).sum()) for row, token in zip(rows, tokens, strict=False)]
    for stream in (False, True):
        reply = server.ok(COMPLETE, {"prompt": prompt, "logprobs": 3, "stream": stream, **sampling})
        given = [each["choices"][0]["logprobs"] for each in (reply if stream else [reply])]
        assert text_in(COMPLETE, reply) == context.model.tokenizer.decode(tokens)
        np.testing.assert_allclose(np.concatenate([each["token_logprobs"] for each in given]), expected, atol=2e-4)


def test_a_turn_reads_only_what_is_new_while_another_conversation_cuts_in(server):
    chat = asking("The tide tables. " * 60 + "«One»")
    first = server.ok(CHAT, chat)
    server.ok(CHAT, asking("Something else. " * 10 + "«Two»"))
    chat["messages"] += [first["choices"][0]["message"], {"role": "user", "content": "«Three»"}]
    second = server.ok(CHAT, chat)["usage"]
    assert first["usage"]["paging"]["page_outs"] > 5 and second["paging"]["absent_chunks"] > 5
    assert second["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["total_tokens"] - 1
    assert second["timings"]["prefill_ms"] > 0 and second["accept_rate"] == 0


def test_counted_tokens_are_those_read(server):
    body = asking("«Yes»", system="Be brief.", tools=[{"name": "tide", "input_schema": {"type": "object"}}])
    usage = server.ok(MESSAGES, body)["usage"]
    assert server.ok(f"{MESSAGES}/count_tokens", body) == {
        "input_tokens": usage["input_tokens"] + usage["cache_read_input_tokens"]
    }


def test_an_answer_ends_at_max_ctx(server):
    reply = server.ok(COMPLETE, {"prompt": "x" * 4080 + "«forever»"})
    assert reply["choices"][0]["finish_reason"] == "length" and reply["usage"]["total_tokens"] == 4096


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (CHAT, asking("Hi", n=2), "n:"),
        (CHAT, asking("Hi", logit_bias={"272": 5}), "logit_bias"),
        (CHAT, asking("Hi", response_format={"type": "grammar"}), "response_format"),
        (CHAT, asking("Hi", tool_choice="required"), "tool_choice"),
        (CHAT, asking("Hi", typical_p=0.1), "typical_p: this server does not support"),
        (CHAT, asking("Hi", chat_template="{{ 1 }}"), "chat_template"),
        (CHAT, asking("Hi", chat_template_kwargs={"messages": []}), "chat_template_kwargs.messages"),
        (CHAT, asking([{"type": "image_url", "image_url": {"url": "photo.png"}}]), "messages.0.content"),
        (CHAT, asking("Hi", temperature=-1), "temperature"),
        (CHAT, asking("\ud800"), "not valid JSON in UTF-8"),
        (CHAT, asking("x" * 5000), "max-ctx"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, b'{"messages": ', "JSON"),
        (CHAT, b"[" * 100_000, "body"),
        (COMPLETE, {"prompt": []}, "empty"),
        (COMPLETE, {"prompt": [10**6]}, "1000000"),
        (COMPLETE, {"prompt": ["a", ""]}, "empty"),
        (COMPLETE, {"prompt": [[1] * 4000] * 9, "echo": True, "logprobs": 9}, "echo"),
        (RESPONSES, {"input": "Hi", "previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": "Hi", "truncation": "auto"}, "truncation"),
        (RESPONSES, {"input": "Hi", "tools": [{"type": "web_search", "external_web_access": True}]}, "web_search"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        (MESSAGES, asking("Hi", context_management={"edits": [{"type": "compact_20260112"}]}), "context_management"),
        (MESSAGES, asking("Hi", tool_choice={"type": "tool"}), "tool_choice"),
        (MESSAGES, asking("Hi", tool_choice={"type": "any"}), "tool_choice"),
        (MESSAGES, asking("x" * 900_000), "max-ctx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_name_in_its_own_format(server, path, body, named):
    status, reply = server.call(path, body)
    assert status == 400 and named in reply["error"]["message"] and reply["error"]["type"] == "invalid_request_error"
    assert reply.keys() == ({"type", "error"} if path == MESSAGES else {"error"})


def test_the_other_routes(server):
    (model,) = server.ok("/v1/models")["data"]
    assert (model["id"], model["context_length"], server.ok("/health")) == ("talking", 4096, {"status": "ok"})
    assert [server.call(path)[0] for path in ("/v1/models/other", "/docs", CHAT)] == [404, 404, 405]
    assert server.ok("/v1/models/talking") == model
