"""The snapshot format: a header that says whose state this is, around tensors. See docs/snapshots.md."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from refimpl.paging.settings import Settings
from refimpl.support.errors import FilePath, KVFlashError, user_path
from refimpl.support.tensor_file import TensorFile, Tensors, tensor_file_kind, write_tensor_file

FORMAT, VERSION = "kvflash-snapshot", 2  # version 1 lacks the setting `exact`, which is then off
SNAPSHOT = tensor_file_kind("a snapshot", FORMAT)


@dataclass(frozen=True)
class Snapshot:
    model_name: str  # for messages only
    fingerprint: str
    settings: Settings
    tensors: Tensors
    details: dict[str, Any]  # whatever else the owner of the tensors needs, as JSON


def write_snapshot(path: FilePath, snapshot: Snapshot) -> None:
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "model": snapshot.model_name,
        "fingerprint": snapshot.fingerprint,
        "settings": json.dumps(asdict(snapshot.settings)),
    }
    try:
        details = np.frombuffer(json.dumps(snapshot.details).encode(), np.uint8)  # may be too long for a header
    except (TypeError, ValueError) as error:
        raise KVFlashError(f"cannot save {path}: its notes must be plain JSON values ({error})") from error
    try:
        target = user_path(path).resolve()
        if target.exists() and not target.is_file():
            raise KVFlashError(f"cannot save {path}: it exists and is not a regular file")
        SNAPSHOT.refuse_others(path)
        write_tensor_file(target, metadata, snapshot.tensors | {"details": details})
    except OSError as error:
        raise KVFlashError(f"cannot save {path}: {error.strerror}; any earlier file there is unchanged") from error


@contextmanager
def open_snapshot(path: FilePath, fingerprint: str) -> Iterator[Snapshot]:
    """A snapshot that is whole, of a known version, and of the model with this fingerprint.

    Its chunks can be read inside the `with`. An error there is reported as damage to this file.
    """
    try:
        with user_path(path).open("rb") as file:
            yield _read(file, fingerprint)
    except OSError as error:
        raise KVFlashError(f"cannot read the snapshot {path}: {error.strerror}") from error
    except KVFlashError as error:
        raise KVFlashError(f"cannot load the snapshot {path}: {error}") from error
    except (ValueError, TypeError, KeyError, IndexError, AttributeError, RecursionError) as error:
        raise KVFlashError(f"cannot load the snapshot {path}: its contents are damaged ({error!r})") from error


def _read(file: Any, fingerprint: str) -> Snapshot:
    try:
        container = TensorFile(file)
        metadata = container.metadata
        if metadata.get("format") != FORMAT:
            raise ValueError("is not a kvflash snapshot")
        if metadata.get("version") not in ("1", "2"):
            raise ValueError(
                f"has format version {metadata.get('version')} and this kvflash reads up to {VERSION}; "
                "if a newer kvflash wrote it, upgrade"
            )
        tensors = container.read()
    except ValueError as error:
        raise KVFlashError(f"the file {error}") from error
    if metadata["fingerprint"] != fingerprint:
        raise KVFlashError(f"it belongs to another model ({metadata['model']}), whose weights or settings differ")
    details = json.loads(tensors.pop("details").tobytes())
    return Snapshot(metadata["model"], fingerprint, Settings(**json.loads(metadata["settings"])), tensors, details)
