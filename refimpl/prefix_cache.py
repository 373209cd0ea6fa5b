"""A folder of snapshots of prompts' beginnings, so that a long document is read once."""

import contextlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path

import numpy as np
import xxhash

from refimpl.context import Context
from refimpl.errors import KVFlashError, token_ids, user_path, whole_number
from refimpl.memory import format_bytes
from refimpl.paging.snapshot import FilePath, Snapshot, open_snapshot, write_snapshot
from refimpl.paging.tensor_file import TEMPORARY_SUFFIX
from refimpl.sequence import Sequence

DEFAULT_CAP = 8 << 30
FILE_OVERHEAD = 4096  # bytes, more than an entry's header takes
ENTRY = re.compile(r"(\d+)-[0-9a-f]{32}\.safetensors")  # the prefix's length, and its key
ABANDONED_AFTER = 3600  # seconds without a write, after which a half-written entry is taken for a dead process's

log = logging.getLogger("kvflash")


class PrefixCache:
    """Entries hold only what plain `feed` leaves at a batch boundary, so a hit has the same bits as a cold run.

    There is no index and no lock. An entry appears by a rename, is found by its name, and is checked when
    it is read, so processes can share the folder. Other files in it are left alone.
    """

    def __init__(self, folder: FilePath, max_bytes: int = DEFAULT_CAP) -> None:
        self.folder, self.max_bytes = user_path(folder), whole_number("max_bytes", max_bytes, least=1)
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise KVFlashError(f"cannot use {folder} as the prefix cache's folder: {error.strerror}") from error

    def prefill(
        self,
        context: Context,
        ids: Iterable[int],
        document_end: int | None = None,
        *,
        progress: Callable[[int], object] | None = None,
    ) -> int:
        """Bring an empty context most of the way through a prompt, and return how many tokens the cache supplied.

        Finish with `context.feed(ids[len(context):], lookahead=True)`: at least the lookahead window is left.
        `document_end` is where the part that other prompts will share ends.
        """
        sequence, settings = context.sequence, context.settings
        ids = token_ids(ids, context.model.vocab_size)
        if len(context):
            raise KVFlashError("a prefix cache fills only an empty context; reset this one first")
        sequence.check_room(len(ids))
        ends = [len(ids)]
        if document_end is not None:
            ends.insert(0, min(whole_number("document_end", document_end, least=0), len(ids)))
        # A window short of the document's end, so that even the shortest question's window lies after the entry.
        boundaries = [max(end - settings.lookahead, 0) // settings.width * settings.width for end in ends]

        reused = self._restore_longest(sequence, ids[: boundaries[-1]])
        for boundary in boundaries:
            if boundary > len(context):
                context.feed(ids[len(context) : boundary], progress=progress)
                if not reused or boundary - reused > settings.width:  # one more batch is quicker to read than to store
                    self._store(sequence)
        return reused

    def _restore_longest(self, sequence: Sequence, ids: list[int]) -> int:
        lengths = {int(match[1]) for path in self.folder.iterdir() if (match := ENTRY.fullmatch(path.name))}
        for length in sorted((length for length in lengths if length <= len(ids)), reverse=True):
            path = self._path(sequence, ids[:length])
            if not path.exists():
                continue
            try:
                with open_snapshot(path, sequence.model.fingerprint) as snapshot:
                    if snapshot.settings != sequence.settings or snapshot.tensors["tokens"].tolist() != ids[:length]:
                        raise KVFlashError("it holds another prompt than its name says")
                    sequence.restore(snapshot.tensors)
            except KVFlashError as error:
                if path.exists():  # otherwise another process has just removed it, which is an ordinary miss
                    log.warning("ignoring a prefix-cache entry: %s", error)
                    with contextlib.suppress(OSError):
                        path.unlink()
                continue
            with contextlib.suppress(OSError):
                os.utime(path)  # the modification time is the time of last use
            return length
        return 0

    def _store(self, sequence: Sequence) -> None:
        """The answer matters more than the cache, so a failure here is only a warning."""
        model, state = sequence.model, sequence.state()
        size = FILE_OVERHEAD + sum(tensor.nbytes for tensor in state.values())
        if size > self.max_bytes:
            log.warning("not caching a prefix of %s: the cap is %s", format_bytes(size), format_bytes(self.max_bytes))
            return
        snapshot = Snapshot(model.name, model.fingerprint, sequence.settings, state, {})
        try:
            self._shrink_to(self.max_bytes - size)
            write_snapshot(self._path(sequence, sequence.tokens), snapshot)
            self._shrink_to(self.max_bytes)  # another process may have written meanwhile
        except (KVFlashError, OSError) as error:
            log.warning("not caching this prefix: %s", error)

    def _shrink_to(self, limit: int) -> None:
        """Remove the least recently used entries, and whatever a killed process left half-written."""
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if ENTRY.fullmatch(path.name):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif _is_abandoned(path):
                    path.unlink()
        total = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if total > limit:
                path.unlink(missing_ok=True)
                total -= size

    def _path(self, sequence: Sequence, ids: list[int]) -> Path:
        """The key is everything that the bits depend on. The policy is not among it: plain `feed` asks none."""
        model = sequence.model
        arithmetic = [model.device.description, str(model.lm_head.dtype)]
        kept = [asdict(sequence.settings), sorted(sequence.table.pinned), sequence.cache.taps]
        setup = json.dumps([model.fingerprint, arithmetic, kept])
        key = xxhash.xxh3_128_hexdigest(setup.encode() + np.array(ids, np.int32).tobytes())
        return self.folder / f"{len(ids)}-{key}.safetensors"


def _is_abandoned(path: Path) -> bool:
    ours = path.suffix == TEMPORARY_SUFFIX and ENTRY.match(path.name.removeprefix("."))
    return bool(ours) and time.time() - path.stat().st_mtime > ABANDONED_AFTER
