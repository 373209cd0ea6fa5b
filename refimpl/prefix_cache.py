"""A folder of snapshots of prompts' beginnings, so that a long document is read once."""

import contextlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash

from refimpl.cache.snapshot import Snapshot, open_snapshot, write_snapshot
from refimpl.context import Context
from refimpl.paging.settings import Settings
from refimpl.sequence import Sequence
from refimpl.support.errors import FilePath, KVFlashError, token_ids, user_path, whole_number
from refimpl.support.memory import format_bytes
from refimpl.support.output_files import TEMPORARY_SUFFIX

DEFAULT_CAP = 8 << 30
FILE_OVERHEAD = 4096  # bytes, more than an entry's header takes
ENTRY = re.compile(r"(\d+)-[0-9a-f]{32}\.safetensors")  # the prefix's length, and its key
ABANDONED_AFTER = 3600  # seconds without a write, after which a half-written entry is taken for a dead process's

log = logging.getLogger("kvflash")


class PrefixCache:
    """A folder of what plain `feed` leaves at batch boundaries, so that a hit has the same bits as a cold run.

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
        document_end: int | list[int] | None = None,
        *,
        lookahead: bool | int = True,
        progress: Callable[[int], object] | None = None,
    ) -> int:
        """Bring an empty context most of the way through a prompt, and return how many tokens the cache supplied.

        Finish with `context.feed(ids[len(context):], lookahead)`: at least the tokens that it probes are left.
        `document_end` is where the part that other prompts will share ends; or a list of such places.
        """
        sequence, settings, batch = context.sequence, context.settings, context.settings.batch_positions
        ids = token_ids(ids, context.model.vocab_size)
        if len(context):
            raise KVFlashError("a prefix cache fills only an empty context; reset this one first")
        sequence.check_room(len(ids))
        last = len(ids) - max(settings.probed(lookahead), settings.recent)
        shared = [] if document_end is None else document_end if isinstance(document_end, list) else [document_end]
        # How far back another question may probe:
        margin = settings.max_lookahead if lookahead is True else settings.recent
        ends = [*sorted(min(whole_number("document_end", end, least=0) - margin, last) for end in shared), last]
        boundaries = [max(end, 0) // batch * batch for end in ends]

        reused = self._restore_longest(sequence, ids[: boundaries[-1]])
        for boundary in boundaries:
            if boundary > len(context):
                context.feed(ids[len(context) : boundary], progress=progress)
                if not reused or boundary - reused > batch:  # one more batch is quicker to read than to store
                    self._store(sequence)
        return reused

    def _restore_longest(self, sequence: Sequence, ids: list[int]) -> int:
        try:
            names = set(os.listdir(self.folder))
        except OSError:  # the folder has been removed
            return 0
        lengths = sorted({int(match[1]) for match in map(ENTRY.fullmatch, names) if match})
        lengths, own = [length for length in lengths if length <= len(ids)], sequence.settings
        alike = [own] if own.pool else [replace(own, exact=exact) for exact in (False, True)]  # nothing ever leaves
        candidates = [pair for settings in alike for pair in self._paths(sequence, settings, ids, lengths).items()]
        for length, path in sorted(candidates, reverse=True):
            if path.name not in names:
                continue
            try:
                with open_snapshot(path, sequence.model.fingerprint) as snapshot:
                    if snapshot.settings not in alike or snapshot.tensors["tokens"].tolist() != ids[:length]:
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
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._shrink_to(self.max_bytes - size)
            (path,) = self._paths(sequence, sequence.settings, sequence.tokens, [len(sequence.tokens)]).values()
            write_snapshot(path, snapshot)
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

    def _paths(self, sequence: Sequence, settings: Settings, ids: list[int], lengths: list[int]) -> dict[int, Path]:
        """Of the entries for the first so many ids, for rising `lengths`, in one pass over the ids.

        The key is everything that the bits depend on. The policy is not among it: plain `feed` asks none.
        """
        model = sequence.model
        shown = {name: value for name, value in asdict(settings).items() if name != "exact" or value}  # as in version 1
        kept = [shown, sorted(sequence.table.pinned), sequence.cache.taps]
        arithmetic = [model.device.description, model.arithmetic]
        key, paths = xxhash.xxh3_128(json.dumps([model.fingerprint, arithmetic, kept]).encode()), {}
        for done, length in pairwise([0, *lengths]):
            key.update(np.array(ids[done:length], np.int32).tobytes())
            paths[length] = self.folder / f"{length}-{key.hexdigest()}.safetensors"
        return paths


def _is_abandoned(path: Path) -> bool:
    ours = path.suffix == TEMPORARY_SUFFIX and ENTRY.match(path.name.removeprefix("."))
    return bool(ours) and time.time() - path.stat().st_mtime > ABANDONED_AFTER
