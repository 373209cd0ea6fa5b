"""Who may call the server, and what a busy, failing or ending one does."""

import signal
import socket
from contextlib import closing

import pytest
from scripted_model import talking_checkpoint
from server_tools import CHAT, COMPLETE, MESSAGES, asking, received, serving, text_in, wait_until

from refimpl import ExpertProfile

HELLO, FOREVER = asking("«Hello»"), asking("«forever»")


def test_a_web_page_cannot_drive_it(server):
    foreign = [{"origin": "https://example.com"}, {"origin": "null"}, {"host": "example.com"}, {"host": "192.0.2.1"}]
    assert [server.call(CHAT, HELLO, **headers)[0] for headers in foreign] == [403] * 4
    with closing(server.send("/health", origin=server.url)) as connection:
        response = connection.getresponse()
        assert response.status == 200 and "access-control-allow-origin" not in response.headers
    assert server.ok(CHAT, HELLO, host=f"localhost:{server.port}")


def test_a_large_body_is_refused_announced_or_not(server):
    status, reply = server.call(MESSAGES, b"", content_length=str(1 << 30))  # at once, with none of it sent
    assert (status, reply["error"]["type"]) == (413, "request_too_large")
    assert server.call(CHAT, iter([b" " * (1 << 20), b" "]))[0] == 413


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_in_order_and_bounded_and_a_disconnect_frees_it(server, stream):
    running = server.send(CHAT, FOREVER | {"stream": stream})
    server.wait_for(doing="writing")
    leaving = server.send(CHAT, FOREVER | {"stream": stream})
    server.wait_for(waiting=1)
    first = server.send(CHAT, asking("«First»"))
    server.wait_for(waiting=2)
    status, reply = server.call(MESSAGES, HELLO)
    assert (status, reply["error"]["type"], server.ok("/health")["status"]) == (429, "rate_limit_error", "ok")
    leaving.close()
    server.wait_for(waiting=1)
    second = server.send(CHAT, asking("«And second»"))
    server.wait_for(waiting=2)
    running.close()
    assert [text_in(CHAT, received(each)[1]) for each in (first, second)] == ["First", "And second"]
    assert server.ok("/status")["last"]["completion"] == len("And second") + 1


def test_a_disconnect_stops_the_reading_of_a_prompt(server, device):
    if device != "cpu":
        pytest.skip("a GPU has read it before the client can leave")
    reading = server.send(COMPLETE, {"prompt": "y" * 4000})
    server.wait_for(doing="reading")
    reading.close()
    server.wait_for(doing="idle")
    assert server.ok("/status")["tokens"] < 3000


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_spares_the_others_and_logs_no_prompt(server, stream):
    chat = asking("A long story. " * 20 + "«Once»")
    chat["messages"] += [server.ok(CHAT, chat)["choices"][0]["message"], {"role": "user", "content": "«Twice»"}]
    status, reply = server.call(CHAT, asking("My secret. «fail»", stream=stream))
    assert (status, (reply[-1] if stream else reply)["error"]["type"]) == (200 if stream else 500, "server_error")
    after = server.ok(CHAT, chat)
    assert text_in(CHAT, after) == "Twice" and after["usage"]["prompt_tokens_details"]["cached_tokens"] > 280
    assert "RuntimeError" in server.log and "secret" not in server.log + str(reply)


def test_a_key_and_named_pages_and_then_sigterm(talking):
    flags = ["--api-key", "k3y", "--allow-origin", "https://example.com/", "--allow-host", "Models.example"]
    with serving(talking, "--device", "cpu", *flags) as server:
        guarded = [(CHAT, HELLO), (COMPLETE, {}), (f"{MESSAGES}/count_tokens", HELLO), ("/status",), ("/v1/models",)]
        for headers in ({}, {"authorization": "Bearer k3"}, {"x_api_key": "kéy"}):
            assert {server.call(*request, **headers)[0] for request in guarded} == {401}
        assert server.ok("/health") and server.ok(CHAT, HELLO, authorization="Bearer k3y", host="models.example")
        with closing(server.send("/status", x_api_key="k3y", origin="https://example.com")) as connection:
            assert connection.getresponse().headers["access-control-allow-origin"] == "https://example.com"

        running = server.send(MESSAGES, FOREVER | {"stream": True}, x_api_key="k3y")
        wait_until(lambda: server.ok("/status", x_api_key="k3y")["doing"] == "writing")
        waiting = server.send(CHAT, HELLO, x_api_key="k3y")
        wait_until(lambda: server.ok("/status", x_api_key="k3y")["waiting"])
        server.process.send_signal(signal.SIGTERM)
        assert received(running)[1][-1]["type"] == "error" and received(waiting)[0] == 503
        assert server.process.wait(30) == 0 and "Traceback" not in server.log and "warning" not in server.log


@pytest.mark.slow
def test_the_experts_profile_is_saved_as_the_server_ends(tmp_path):
    mixture, path = talking_checkpoint(tmp_path / "mixture", "qwen3_5_moe"), tmp_path / "uses.json"
    with serving(mixture, "--device", "cpu", "--max-ctx", 1024, "--save-expert-profile", path) as server:
        server.ok(CHAT, HELLO)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0 and ExpertProfile.load(path).uses.sum() > 0


def test_another_address_without_a_key_gets_a_warning(kvflash, talking, monkeypatch):
    class Unbound(socket.socket):
        """Stands in for the listener, so that the test opens no port to the outside."""

        def getsockname(self):
            return "192.0.2.1", 8080

        def listen(self):
            pass

    monkeypatch.setattr("refimpl.app.cli.serve._listener", lambda host, port: Unbound())
    monkeypatch.setattr("refimpl.app.server.listening.serve", lambda app, worker, listener: worker.stop())
    command = ["serve", talking, "--device", "cpu", "--host", "192.0.2.1"]
    assert "give --api-key" in kvflash(*command)[2] and "warning" not in kvflash(*command, "--api-key", "k")[2]


def test_a_taken_port_is_refused_before_the_model_is_looked_for(kvflash, server):
    status, _, error = kvflash("serve", "no-such-model", "--port", server.port)
    assert status == 2 and f"cannot listen on 127.0.0.1, port {server.port}" in error
