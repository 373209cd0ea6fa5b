"""A real server process on a free port of the loopback, and a bare client for it."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryFile

CHAT, COMPLETE, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
TESTS = Path(__file__).parent.parent


class Server:
    def __init__(self, process, log_file):
        self.process, self._log_file = process, log_file
        wait_until(lambda: "listening on" in self.log or process.poll() is not None, seconds=200)
        assert process.poll() is None, self.log
        self.port = int(re.search(r"listening on .*:(\d+)", self.log)[1])
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return os.pread(self._log_file.fileno(), 1 << 20, 0).decode()

    def send(self, path, body=None, **headers):
        """The connection, with the request sent and nothing read. A dict goes as JSON."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers = {"content-type": "application/json"} | {name.replace("_", "-"): v for name, v in headers.items()}
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, **headers):
        """The status, and the JSON: for a stream, a list of its events."""
        return received(self.send(path, body, **headers))

    def ok(self, path, body=None, **headers):
        status, reply = self.call(path, body, **headers)
        assert status == 200, reply
        return reply

    def wait_for(self, **expected):
        wait_until(lambda: expected.items() <= self.ok("/status").items())


def received(connection):
    with closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    if response.headers.get_content_type() == "text/event-stream":
        return response.status, [json.loads(data) for data in re.findall(r"^data: (\{.*)$", text, re.MULTILINE)]
    return response.status, json.loads(text)


@contextmanager
def serving(model, *flags, program=TESTS / "server/parrot.py"):
    command = [sys.executable, program, "serve", model, "--port", "0", *flags]
    with TemporaryFile() as log, subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process:
        try:
            yield Server(process, log)
        finally:
            process.kill()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def asking(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def text_in(path, reply):
    """The answer, from a whole reply or a stream of any route."""
    if path == MESSAGES:
        blocks = reply["content"] if isinstance(reply, dict) else [event.get("delta", {}) for event in reply]
        return "".join(block.get("text", "") for block in blocks)
    choices = [choice for each in ([reply] if isinstance(reply, dict) else reply) for choice in each["choices"]]
    return "".join(
        c["text"] if path == COMPLETE else c.get("message", c.get("delta")).get("content", "") for c in choices
    )
