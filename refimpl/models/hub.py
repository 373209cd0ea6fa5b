"""From a folder or a Hugging Face id to a folder on disk. Only data files are fetched, never code."""

import os
import re
from functools import cache
from pathlib import Path

from refimpl.errors import KVFlashError, user_path
from refimpl.models.checkpoint import INDEX, shard_names

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a real model that any laptop runs, and so the usual default
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    INDEX,
]


def locate(source: str | os.PathLike[str], config_only: bool = False) -> Path:
    """The folder with the checkpoint's settings and tokenizer. Its weights come with `fetch_weights`."""
    folder = user_path(source)
    if os.path.isfile(folder):  # pathlib's own test raises for a name that is too long
        raise KVFlashError(f"{source} is a file; give the folder that holds config.json and the safetensors weights")
    if not os.path.isdir(folder):
        if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
            raise KVFlashError(f"there is no folder {source}, and that is no Hugging Face id (owner/name) either")
        folder = _download(source, ["config.json"] if config_only else SMALL_FILES)
    if not (folder / "config.json").is_file():
        raise KVFlashError(f"{source} has no config.json, so it is not a Hugging Face checkpoint")
    return folder


def fetch_weights(source: str | os.PathLike[str], folder: Path) -> None:
    """Download the weights of a Hub model into the `folder` that `locate` gave."""
    if not os.path.isdir(user_path(source)):
        _download(str(source), shard_names(folder), revision=folder.name)  # a snapshot is named after its commit


def _hub_answers(repo: str) -> bool:
    """Ask once, because a download that finds no network keeps trying for a long time."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    try:
        get_hf_file_metadata(hf_hub_url(repo, "config.json"))
    except HfHubHTTPError:
        pass  # a refusal is an answer too, and the download will report it
    except Exception:  # the HTTP client's own errors differ between versions of huggingface_hub
        return False
    return True


def _download(repo: str, names: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

    folder, reachable = None, cache(lambda: _hub_answers(repo))
    for name in names:
        try:
            cached = try_to_load_from_cache(repo, name, revision=revision)
            if cached is not None and not isinstance(cached, str):
                continue  # known not to exist
            if cached is None and not reachable():
                raise LocalEntryNotFoundError(name)
            path = Path(cached or hf_hub_download(repo, name, revision=revision))
        except LocalEntryNotFoundError as error:
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if folder is not None and name in SMALL_FILES and status == 404:
                continue  # a mirror's plain 404, which the client does not take for "no such file"
            if folder is not None and name in SMALL_FILES and any(folder.glob("*.safetensors")):
                continue  # offline, with a model that another program downloaded
            raise KVFlashError(
                f"{repo} is not on this machine and huggingface.co did not deliver it; "
                "check the id and the network, or give a local folder"
            ) from error
        except EntryNotFoundError as error:
            if folder is not None and name in SMALL_FILES:
                continue
            raise KVFlashError(f"{repo} has no {name}; kvflash reads Hugging Face safetensors checkpoints") from error
        except HfHubHTTPError as error:
            raise KVFlashError(
                f"there is no folder {repo}, and huggingface.co answered {error.response.status_code} for that id; "
                "check the spelling, or log in with `hf auth login` if the model is gated"
            ) from error
        except Exception as error:  # the HTTP client's own errors differ between versions of huggingface_hub
            cause = " ".join(str(error).split()) or type(error).__name__
            raise KVFlashError(f"downloading {name} of {repo} failed ({cause}); check the network and disk") from error
        folder = path.parent
        revision = folder.name
    if folder is None:
        raise KVFlashError(f"{repo} has no {names[0]}; kvflash reads Hugging Face safetensors checkpoints")
    return folder
