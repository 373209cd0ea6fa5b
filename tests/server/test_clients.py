"""The official clients, a browser, a fuzzer and a crowd, each against a real server process."""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from browser import chromium
from selenium.webdriver.common.by import By
from server_tools import CHAT, COMPLETE, MESSAGES, asking, serving, text_in, wait_until

pytestmark = pytest.mark.slow

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}, "days": {"type": "integer"}}}
CALLS = {
    "qwen3": '<tool_call>\n{"name": "tide", "arguments": {"port": "7", "days": 2}}\n</tool_call>',
    "qwen3.6": "<tool_call>\n<function=tide>\n<parameter=port>\n7\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>",
    "gemma": '<|tool_call>call:tide{days:2,port:<|"|>7<|"|>}<tool_call|>',
}


@pytest.mark.parametrize("written", CALLS)
@pytest.mark.parametrize("stream", [False, True])
def test_openai_with_a_tool(server, stream, written):
    import openai

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    tools = [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}]

    def ask(messages):
        request = {"model": client.models.list().data[0].id, "messages": messages, "tools": tools, "logprobs": True}
        if not stream:
            return client.chat.completions.create(**request)
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            return events.get_final_completion()

    messages = [{"role": "user", "content": f"«<think>\nHm.\n</think>\n\nLet me look.{CALLS[written]}»"}]
    (choice,) = ask(messages).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Hm.")
    assert (choice.message.content, call.function.name) == ("Let me look.", "tide")
    assert json.loads(call.function.arguments) == {"port": "7", "days": 2}
    reply = ask([*messages, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "«At six.»"}])
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason, reply.usage.completion_tokens) == ("At six.", "stop", 8)
    assert "".join(each.token for each in choice.logprobs.content) == "At six."

    assert client.completions.create(model="", prompt="«Yes»").choices[0].text == "Yes"
    with pytest.raises(openai.BadRequestError) as refusal:
        ask([{"role": "user", "content": "x" * 5000}])
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic_with_a_tool(server, stream):
    import anthropic

    client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    request = {"model": client.models.list().data[0].id, "tools": [{"name": "tide", "input_schema": SCHEMA}]}

    def ask(messages):
        if not stream:
            return client.messages.create(**request, messages=messages, max_tokens=400)
        with client.messages.stream(**request, messages=messages, max_tokens=400) as events:
            return events.get_final_message()

    messages = [{"role": "user", "content": f"«<think>\nHm.\n</think>\n\nLet me look.{CALLS['qwen3.6']}»"}]
    reply = ask(messages)
    thought, text, use = reply.content
    assert (reply.stop_reason, thought.thinking, text.text) == ("tool_use", "Hm.", "Let me look.")
    assert (use.name, use.input) == ("tide", {"port": "7", "days": 2})
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "«At six.»"}
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    reply = ask(messages)
    assert ([block.text for block in reply.content], reply.stop_reason) == (["At six."], "end_turn")
    counted = client.messages.count_tokens(**request, messages=messages).input_tokens
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    with pytest.raises(anthropic.BadRequestError, match="max-ctx"):
        ask([{"role": "user", "content": "x" * 5000}])


def test_the_page_asks_for_the_key_and_follows_the_work(talking):
    name, key = "<img src=x onerror=alert(1)>", {"x_api_key": "k3y"}
    with (
        serving(talking, "--device", "cpu", "--pool", 512, "--api-key", "k3y", "--model-name", name) as server,
        chromium() as window,
    ):

        def shown(selector):
            return window.execute_script(
                "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
            )

        window.get(server.url)
        wait_until(window.find_element(By.ID, "key").is_displayed)
        window.find_element(By.ID, "key").send_keys("k3y")
        wait_until(lambda: shown("#what") == ["Idle"])
        assert shown("#title") == [name] and shown("img") == []

        server.ok(COMPLETE, {"prompt": "z" * 1200 + "«Done»"}, **key)
        wait_until(lambda: "5 tokens" in shown("#last td"))
        assert len(shown("#chunks button")) == 19 and len(shown("#chunks .host")) == 19 - 8
        clients = [server.send(CHAT, asking("«forever»"), **key) for _ in range(2)]
        wait_until(lambda: shown("#what")[0].startswith("Writing, at") and shown("#why")[0].startswith("1 waiting"))
        fetched = window.execute_script("return performance.getEntriesByType('resource').map(e => e.name)")
        assert set(fetched) == {f"{server.url}/status"}
        assert [
            entry for entry in window.get_log("browser") if entry["level"] != "DEBUG" and "401" not in entry["message"]
        ] == []
        for client in clients:
            client.close()


def test_no_request_from_the_schema_fails_the_server(talking, tmp_path):
    with serving(talking, "--device", "cpu", "--pool", 512, "--max-ctx", 768, "--max-tokens", 4) as server:
        checks = ["--checks", "not_a_server_error,negative_data_rejection", "--phases", "coverage,fuzzing"]
        command = ["run", f"{server.url}/openapi.json", *checks, "--max-examples", "60", "--seed", "1"]
        fuzzer = subprocess.run(
            [sys.executable, "-m", "schemathesis.cli", *command], cwd=tmp_path, capture_output=True, text=True
        )
        assert fuzzer.returncode == 0 and "passed" in fuzzer.stdout, fuzzer.stdout + fuzzer.stderr
        assert server.ok("/status")["served"] > 20 and "warning" not in server.log and "Traceback" not in server.log


def test_eight_clients_get_their_own_answers_and_memory_stays_flat(talking):
    def client(server, name, count):
        rng, history = random.Random(name), []
        for number in range(count):
            word, path = f"{name}-{number}", rng.choice([CHAT, MESSAGES, COMPLETE])
            history = history[: rng.choice([0, 2, 4, 4])]
            turn = [*history, {"role": "user", "content": f"{name} speaks. " * rng.randrange(1, 20) + f"«{word}»"}]
            body = {"prompt": turn[-1]["content"]} if path == COMPLETE else {"messages": turn}
            body["stream"], fate = rng.random() < 0.5, rng.random()
            if fate < 0.1:
                assert server.call(path, json.dumps(body)[: -rng.randrange(1, 20)].encode())[0] == 400
            elif fate < 0.2:
                leaving = server.send(CHAT, asking(f"{word} «forever»", stream=True))
                leaving.getresponse().read(rng.choice([0, 400]))
                leaving.close()
            else:
                assert text_in(path, server.ok(path, body)) == word
                history = [*turn, {"role": "assistant", "content": word}]

    def memory_after(server, batch, each):
        with ThreadPoolExecutor(8) as clients:
            list(clients.map(lambda number: client(server, f"{batch}{number}", each), range(8)))
        server.wait_for(doing="idle", waiting=0)
        return map(int, text_in(COMPLETE, server.ok(COMPLETE, {"prompt": "«memory»"})).split())

    with serving(talking, "--device", "cpu", "--pool", 512, "--max-ctx", 4096) as server:
        memory_after(server, "nothing", 0)  # starts the count
        (warm, _), (later, stores) = memory_after(server, "warm", 20), memory_after(server, "then", 63)
        print(f"{warm} KiB after 160 requests, and {later} KiB and {stores} host stores after 504 more")
        assert later - warm < 2048 and 0 < stores <= 9  # eight conversations parked, and one in the pool
        assert "warning" not in server.log and "Traceback" not in server.log
