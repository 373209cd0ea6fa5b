"""`owner/repo:QUANT`, through the Hub's real client, against a small server of our own on the loopback interface."""

import json
import os
import re
import subprocess
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from gguf_tools import golden

from refimpl.checkpoints.gguf.on_the_hub import choose, find

COMMIT = "ab" * 20
NAMES = [
    "mmproj-F16.gguf", "M-BF16.gguf", "M-UD-Q4_K_M.gguf", "M-Q4_K_M.gguf", "M-UD-Q3_K_M.gguf", "M-IQ4_XS.gguf",
    "Q8_0/M-Q8_0-00002-of-00002.gguf", "Q8_0/M-Q8_0-00001-of-00002.gguf", "M-Q2_K.txt",
]  # fmt: skip


@pytest.mark.parametrize(
    ("quant", "chosen"),
    [
        ("q4_k_m", ["M-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["M-UD-Q4_K_M.gguf"]),
        ("Q3_K_M", ["M-UD-Q3_K_M.gguf"]),
        ("M-IQ4_XS.gguf", ["M-IQ4_XS.gguf"]),
        ("Q8_0", ["Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf"]),
        *((quant, []) for quant in ("Q4_K", "Q2_K")),
    ],
)
def test_which_file_a_tag_means(quant, chosen):
    assert choose(NAMES, quant) == chosen


@pytest.mark.parametrize(
    ("quant", "wanted", "others"),
    [
        ("F16", "M-F16.gguf", ["M-BF16.gguf"]),
        ("F16", "M-BF16.gguf", ["mmproj-F16.gguf"]),
        ("Q8_0", "M-Instruct-2507-Q8_0.gguf", ["MTP/M-MTP-Q8_0.gguf", "mtp-Q8_0.gguf", "dflash-Q8_0.gguf"]),
        ("Q6_K", "M-MTP-Q6_K.gguf", ["M-MTP-Q8_0.gguf", "dflash-Q6_K.gguf"]),
        ("Q4_K_M", "M-Imatrix-Q4_K_M.gguf", ["imatrix-Q4_K_M.gguf"]),
        ("IQ4_XS", "imatrix/M-IQ4_XS.gguf", []),
        ("Q4_K_M", "M7BQ4_K_M.gguf", []),
        ("Q4_K_M", "dflash-draft-3.6-q4_k_m.gguf", ["dflash-draft-3.6-q8_0.gguf"]),
        ("", "M-Q4_K_M.gguf", ["M-Q2_K.gguf", "M-Q8_0.gguf"]),
        ("", "M-Q8_0.gguf", ["M-Q2_K.gguf"]),
        ("", "M-Q2_K.gguf", ["M-Q6_K.gguf", "A-mmproj.gguf"]),
    ],
)
def test_what_llama_cpp_finds_is_found(quant, wanted, others):
    assert choose([*others, wanted], quant) == choose([wanted, *others], quant) == [wanted]


def test_a_loose_match_in_the_cache_does_not_hide_a_better_one_on_the_hub(tmp_path, monkeypatch):
    (snapshot := tmp_path / "models--owner--repo" / "snapshots" / COMMIT).mkdir(parents=True)
    (snapshot / "M-BF16.gguf").touch()
    files = [SimpleNamespace(rfilename=name, size=1) for name in ("M-BF16.gguf", "M-F16.gguf", "M-Q8_0.gguf")]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(
        "huggingface_hub.HfApi.model_info", lambda *_, **__: SimpleNamespace(siblings=files, sha=COMMIT)
    )
    found = [find(f"owner/repo:{quant}")[0].name for quant in ("BF16", "F16", "")]
    assert found == ["M-BF16.gguf", "M-F16.gguf", "M-Q8_0.gguf"]


class Hub(BaseHTTPRequestHandler):
    """The few routes that the client uses, for the one repository `owner/repo`."""

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if name := re.fullmatch(r"/owner/repo/resolve/\w+/(.*)", path):
            if name[1] not in files:
                return self.send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            return self.send_file(files[name[1]].read_bytes())
        entries = [{"rfilename": name, "size": file.stat().st_size} for name, file in files.items()]
        if re.fullmatch(r"/api/models/owner/repo(/revision/\w+)?", path):
            return self.send(200, json.dumps({"id": "owner/repo", "sha": COMMIT, "siblings": entries}).encode())
        if re.match(r"/api/models/owner/repo/(tree|paths-info)/", path):
            listed = [{"type": "file", "path": e["rfilename"], "size": e["size"], "oid": COMMIT} for e in entries]
            return self.send(200, json.dumps(listed).encode())
        self.send(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_POST = do_GET

    def send_file(self, content):
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{zlib.crc32(content):x}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            content = content[int(wanted[1]) : int(wanted[2]) + 1]
        self.server.sent += len(content) * (self.command == "GET")
        self.send(206 if wanted else 200, content, headers)

    def send(self, status, body, headers=None):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        parts = sorted(golden("qwen2_split").parent.glob("*.gguf"))
        server.files = {"Tiny-Q4_K_M.gguf": golden("qwen35moe_quant")}
        server.files |= {part.name.replace("model", "F16/Tiny-F16"): part for part in parts}
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        environment |= {"NO_PROXY": "*", "no_proxy": "*", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

        def kvflash(*arguments):
            server.sent = 0
            command = [sys.executable, "-m", "refimpl", *arguments, "--device", "cpu"]
            return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

        server.kvflash = kvflash
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["owner/repo:q4_k_m", "owner/repo"])
def test_a_plan_fetches_only_the_header(hub, kvflash, source):
    run = hub.kvflash("plan", source, "--json")
    local = json.loads(kvflash("plan", golden("qwen35moe_quant"), "--json", "--device", "cpu")[1])
    assert json.loads(run.stdout or "0") == local | {"model": source}, run.stderr
    assert 0 < hub.sent <= 1 << 16


@pytest.mark.slow
def test_a_split_model_is_downloaded_once_and_then_needs_no_network(hub, kvflash):
    flags = ["--prompt", "Hi", "--max-tokens", "8"]
    local = kvflash("generate", golden("qwen2_split"), *flags, "--device", "cpu")[1]
    run = hub.kvflash("generate", "owner/repo:F16", *flags)
    assert (run.returncode, run.stdout) == (0, local), run.stderr
    hub.shutdown()
    hub.server_close()
    assert hub.kvflash("generate", "owner/repo:F16", *flags).stdout == local
    run = hub.kvflash("plan", "owner/repo:Q4_K_M")
    assert run.returncode == 2 and run.stderr.count("\n") == 1 and "network" in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("owner/repo:Q2_K", "no GGUF file named for Q2_K; it has F16/Tiny-F16-00001-of-00003.gguf, Tiny-Q4_K_M.gguf"),
        ("owner/other:Q4_K_M", "answered 404 for owner/other"),
        ("owner/repo:F16", "lacks F16/Tiny-F16-00002-of-00003.gguf"),
    ],
)
def test_what_the_hub_lacks_is_named(hub, source, words):
    del hub.files["F16/Tiny-F16-00002-of-00003.gguf"]
    run = hub.kvflash("plan", source)
    assert run.returncode == 2 and run.stderr.count("\n") == 1 and words in run.stderr
