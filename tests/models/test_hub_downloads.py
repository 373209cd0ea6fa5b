"""What is fetched for a Hugging Face id, from a stand-in for the Hub's client that serves the fixtures."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from checkpoint_tools import FIXTURES, copy_of, failure_of
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from refimpl import KVFlashError, load_model
from refimpl.models.load import survey_model


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves the folders in `tmp_path` as `owner/<folder>`, and lists the files that were fetched."""
    fetched = []
    snapshot = tmp_path / "0123abcd"
    snapshot.mkdir()

    def download(repo, name, revision):
        assert revision == (snapshot.name if fetched else None), "all files must come from one commit"
        path = tmp_path / repo.removeprefix("owner/") / name
        if not path.is_file():
            raise EntryNotFoundError(name)
        fetched.append(name)
        return str(shutil.copy(path, snapshot))

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *args, **kwargs: None)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda url: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return fetched


def test_a_sharded_model_comes_with_its_data_files_only(hub, tmp_path):
    (copy_of("laguna", tmp_path) / "modeling_laguna.py").touch()
    assert failure_of(load_model("owner/laguna"), "laguna") is None
    assert set(hub) == {path.name for path in (FIXTURES / "laguna").iterdir()} - {"expected.npz"}


def test_a_survey_fetches_the_config_alone(hub, tmp_path):
    copy_of("laguna", tmp_path)
    survey_model("owner/laguna")
    assert hub == ["config.json"]


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    copy_of("laguna", tmp_path, hidden_act="relu")
    with pytest.raises(KVFlashError, match="hidden_act"):
        load_model("owner/laguna")
    assert not any(name.endswith(".safetensors") for name in hub)


def test_a_repository_without_safetensors(hub, tmp_path):
    (copy_of("llama", tmp_path) / "model.safetensors").unlink()
    with pytest.raises(KVFlashError, match=r"owner/llama has no model\.safetensors"):
        load_model("owner/llama")


@pytest.mark.parametrize("status", [404, 503])
def test_a_mirrors_plain_404_means_no_such_file_and_its_failure_does_not(hub, tmp_path, monkeypatch, status):
    copy_of("llama", tmp_path)
    download, answer = huggingface_hub.hf_hub_download, OSError()
    answer.response = SimpleNamespace(status_code=status)

    def through_a_mirror(repo, name, revision):
        try:
            return download(repo, name, revision)
        except EntryNotFoundError:
            raise LocalEntryNotFoundError(name) from answer

    monkeypatch.setattr("huggingface_hub.hf_hub_download", through_a_mirror)
    if status == 404:
        assert failure_of(load_model("owner/llama"), "llama") is None
    else:
        with pytest.raises(KVFlashError, match="did not deliver"):
            load_model("owner/llama")
