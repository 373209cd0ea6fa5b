"""From a folder or a Hugging Face id to a folder on disk. Only data files are fetched, never code."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from refimpl.checkpoints.config import read_json
from refimpl.checkpoints.safetensors_files import INDEX, SINGLE, shard_names
from refimpl.checkpoints.tokenizer_files import SETTINGS, TEMPLATES, TOKENIZER_FILES
from refimpl.support.errors import KVFlashError, user_path

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a real model that any laptop runs, and so the usual default
HUB_ID = r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w.-]*(?:/\w[\w.-]*)*))?"  # owner/name, and perhaps @revision
ADAPTER, MERGE_IT = "adapter_config.json", "to use an adapter, first merge it into its base model with PEFT"
SMALL_FILES = ["config.json", "generation_config.json", *TOKENIZER_FILES, ADAPTER, INDEX]


class NoConfig(KVFlashError):
    """A repository on the Hub has no config.json. It may hold GGUF files."""


def locate(source: str | os.PathLike[str], config_only: bool = False) -> Path:
    """The folder with the checkpoint's settings and tokenizer. Its weights come with `fetch_weights`."""
    folder = user_path(source)
    if os.path.isfile(folder):  # pathlib's own test raises for a name that is too long
        raise KVFlashError(f"{source} is a file, but not GGUF; give the folder that holds config.json and the weights")
    if not os.path.isdir(folder):
        if not isinstance(source, str) or not (id_ := re.fullmatch(HUB_ID, source)):
            raise KVFlashError(f"there is no folder {source}, and that is no Hugging Face id (owner/name) either")
        folder = _download(id_[1], ["config.json"] if config_only else SMALL_FILES, revision=id_[2])
    if not (folder / "config.json").is_file():
        cure = MERGE_IT if (folder / ADAPTER).is_file() else "name a GGUF file itself"
        raise KVFlashError(f"{source} has no config.json, so it is no Hugging Face checkpoint; {cure}")
    return folder


def fetch_weights(source: str | os.PathLike[str], folder: Path) -> None:
    """Download the weights of a Hub model into the `folder` that `locate` gave, which is named after its commit."""
    if os.path.isdir(user_path(source)) or _has_weights(folder):
        return
    repo = str(source).partition("@")[0]
    try:
        _download(repo, shard_names(folder), revision=folder.name)
    except KVFlashError:
        if (folder / INDEX).is_file():  # it may be stale
            with suppress(KVFlashError):
                _download(repo, [SINGLE], revision=folder.name)
        if not _has_weights(folder):
            raise


def _has_weights(folder: Path) -> bool:
    return all((folder / name).is_file() for name in shard_names(folder))


def _hub_status(repo: str, revision: str | None) -> int | None:
    """Ask once, because a download that finds no network keeps trying for a long time. None is no answer."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    try:
        get_hf_file_metadata(hf_hub_url(repo, "config.json", revision=revision))
    except HfHubHTTPError as error:
        return error.response.status_code
    except Exception:  # the HTTP client's own errors differ between versions of huggingface_hub
        return None
    return 200


def _download(repo: str, names: list[str], revision: str | None = None) -> Path:
    """All from one commit. The first must exist, and so must any weights."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

    folder, status = None, cache(lambda: _hub_status(repo, revision))
    for name in names:
        optional = folder is not None and name in SMALL_FILES
        try:
            cached = try_to_load_from_cache(repo, name, revision=revision)
            if cached is not None and not isinstance(cached, str):
                raise EntryNotFoundError(name)  # known not to exist
            if cached is None and optional and folder and _is_usable(folder, status):
                continue
            if cached is None and status() is None:
                raise LocalEntryNotFoundError(name)
            path = Path(cached or hf_hub_download(repo, name, revision=revision))
        except LocalEntryNotFoundError as error:
            if optional and getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
                continue  # a mirror's plain 404, which the client does not take for "no such file"
            raise KVFlashError(
                f"{repo} is not on this machine and huggingface.co did not deliver it; "
                "check the id and the network, or give a local folder"
            ) from error
        except EntryNotFoundError as error:
            if optional:
                continue
            kind = NoConfig if name == "config.json" else KVFlashError
            raise kind(f"{repo} has no {name}; for a GGUF file, give {repo}:QUANT, and {MERGE_IT}") from error
        except HfHubHTTPError as error:
            raise KVFlashError(
                f"there is no folder {repo}, and huggingface.co answered {error.response.status_code} for that id; "
                "check the spelling and any @revision, or log in with `hf auth login` if the model is gated"
            ) from error
        except KVFlashError:
            raise
        except Exception as error:  # the HTTP client's own errors differ between versions of huggingface_hub
            cause = " ".join(str(error).split()) or type(error).__name__
            raise KVFlashError(f"downloading {name} of {repo} failed ({cause}); check the network and disk") from error
        folder = folder or path.parent
        revision = folder.name
    assert folder is not None
    return folder


def _is_usable(folder: Path, status: Callable[[], int | None]) -> bool:
    """Whether to do without the files that a cached model lacks. The Hub is asked only if it cannot chat as it is."""
    if not _has_weights(folder):
        return False
    has_tokenizer = (folder / "tokenizer.json").is_file() and (folder / SETTINGS).is_file()
    template = folder / TEMPLATES["default"]
    can_chat = has_tokenizer and (template.is_file() or "chat_template" in read_json(folder / SETTINGS))
    return can_chat or status() != 200
