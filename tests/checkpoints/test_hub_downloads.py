"""What is fetched for a Hugging Face id, through the Hub's real client, from a server of our own on the loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from checkpoint_tools import FIXTURES, failure_of
from gguf_tools import golden
from huggingface_hub import constants, hf_hub_download

from refimpl import KVFlashError, load_model
from refimpl.checkpoints.gguf.on_the_hub import find
from refimpl.models.load import load_tokenizer, survey_model

OLD, NEW, ID = "a" * 40, "b" * 40, "owner/tiny"


def files_of(variant, **changes):
    files = {path.name: path.read_bytes() for path in (FIXTURES / variant).iterdir() if path.suffix != ".npz"}
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        commit = hub.refs.get(revision, revision)
        content, status, headers = hub.commits.get(commit, {}).get(name, b""), 200, {"X-Repo-Commit": commit}
        if hub.refusal or commit not in hub.commits:
            content, (status, headers) = b"", hub.refusal or (404, {"X-Error-Code": "RevisionNotFound"})
        elif not content:
            status, headers = hub.not_found or (404, headers | {"X-Error-Code": "EntryNotFound"})
        elif self.command == "GET":
            hub.fetched.append(name)
        self.send_response(status)
        for header in (headers | {"ETag": hashlib.sha1(content).hexdigest(), "Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves `hub.commits[commit][name]`. At first `main` is the commit OLD, and that is the tiny llama."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.commits, hub.refs = {OLD: files_of("llama")}, {"main": OLD}
        hub.fetched, hub.requests, hub.refusal, hub.not_found = [], 0, None, None
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        files = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        for name, value in {"CACHE": str(tmp_path), "OFFLINE": False, "DISABLE_IMPLICIT_TOKEN": True}.items():
            monkeypatch.setattr(constants, f"HF_HUB_{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


def test_a_sharded_model_comes_with_its_data_files_only(hub):
    hub.commits[OLD] = files_of("laguna") | {"modeling_laguna.py": b"code"}
    assert failure_of(load_model(ID), "laguna") is None
    assert set(hub.fetched) == set(files_of("laguna"))


def test_a_survey_fetches_the_config_alone(hub):
    survey_model(ID)
    assert hub.fetched == ["config.json"]


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    hub.commits[OLD] = files_of("laguna", hidden_act="relu")
    with pytest.raises(KVFlashError, match="hidden_act"):
        load_model(ID)
    assert not any(name.endswith(".safetensors") for name in hub.fetched)


def test_a_repository_without_safetensors(hub):
    del hub.commits[OLD]["model.safetensors"]
    with pytest.raises(KVFlashError, match=r"owner/tiny has no model\.safetensors"):
        load_model(ID)


def test_a_stale_index_on_the_hub(hub):
    hub.commits[OLD]["model.safetensors.index.json"] = files_of("laguna")["model.safetensors.index.json"]
    assert failure_of(load_model(ID), "llama") is None


def test_a_mirrors_plain_404_means_no_such_file_and_another_failure_does_not(hub):
    hub.not_found = 400, {}
    with pytest.raises(KVFlashError, match="did not deliver"):
        load_model(ID)
    hub.not_found = 404, {}
    assert failure_of(load_model(ID), "llama") is None


@pytest.mark.parametrize("lacking", [None, "tokenizer.json"])
@pytest.mark.parametrize("refusal", [(401, {"X-Error-Code": "GatedRepo"}), (429, {}), (503, {})])
def test_a_cached_model_loads_whatever_the_hub_answers(hub, refusal, lacking):
    for name in hub.commits[OLD].keys() - {lacking}:  # as another program leaves it
        hf_hub_download(ID, name)
    hub.refusal, hub.requests = refusal, 0
    assert failure_of(load_model(ID), "llama") is None
    assert hub.requests == bool(lacking)


def test_a_template_that_another_program_left_out_is_fetched(hub):
    hub.commits[OLD] = files_of("qwen3")
    for name in hub.commits[OLD].keys() - {"chat_template.jinja"}:
        hf_hub_download(ID, name)
    assert load_tokenizer(ID).chat_template


def test_revisions_and_refreshing(hub):
    old = load_model(ID).tokenizer.chat_template
    templates = {"chat_template.jinja": b"new", "additional_chat_templates/tool_use.jinja": b"t"}
    hub.commits[NEW] = hub.commits[OLD] | templates
    hub.refs = {"main": NEW, "v2": NEW}
    pinned = load_model(f"{ID}@v2").tokenizer
    assert (pinned.chat_template, pinned.tool_template) == ("new", "t")
    assert load_model(ID).tokenizer.chat_template == old
    hf_hub_download(ID, "config.json")  # as `hf download` does
    assert [load_model(source).tokenizer.chat_template for source in (ID, f"{ID}@{OLD}")] == ["new", old]
    with pytest.raises(KVFlashError, match="404"):
        load_model(f"{ID}@v3")


def test_a_cached_gguf_file_is_found_by_its_revision(hub):
    hub.commits = {commit: {"M-F16.gguf": golden("gemma3").read_bytes()} for commit in (OLD, NEW)}
    hub.refs = {"main": OLD, "v2": NEW}
    old, new = (hf_hub_download(ID, "M-F16.gguf", revision=revision) for revision in hub.refs)
    hub.requests = 0
    found = [str(*find(f"{ID}{revision}:F16")) for revision in ("", "@v2", f"@{OLD}")]
    assert found == [old, new, old] and not hub.requests
