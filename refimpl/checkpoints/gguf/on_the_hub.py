"""`owner/repo:QUANT`: finding that file on the Hugging Face Hub, and reading its header without downloading it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from refimpl.checkpoints.gguf.part_names import part_names
from refimpl.checkpoints.hub import HUB_ID
from refimpl.support.errors import KVFlashError

HUB_NAME = re.compile(HUB_ID + r":([\w.-]*)")
HELPERS = re.compile("mmproj|imatrix|mtp-|eagle3-|dspark-")  # what else lies in such repositories
USUAL_QUANTS = ("Q4_K_M", "Q8_0")  # tried in turn if none is named, before any file at all
TIMEOUT, TIMEOUT_IF_CACHED = 10, 1  # seconds


@dataclass(frozen=True)
class Remote:
    """A file on the Hub, at one commit. Slicing it fetches those bytes."""

    repo: str
    commit: str
    name: str
    size: int
    revision: str  # what the commit was asked for by, so that the cache can find it by that again

    def __str__(self) -> str:
        return f"{self.repo}/{self.name}"

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> bytes:
        return _fetch(self, part.start, part.stop)

    def download(self) -> Path:
        from huggingface_hub import hf_hub_download

        with _failures_in_one_line(self.repo):
            path = Path(hf_hub_download(self.repo, self.name, revision=self.revision))
        if self.commit not in path.parts:
            raise KVFlashError(f"{self} changed on the Hub while it was being downloaded; try again")
        return path


def find(source: str) -> list[Path] | list[Remote]:
    """The model's parts: in the Hub's cache on this machine if they are all there, and otherwise on the Hub."""
    from huggingface_hub import HfApi

    name, _, quant = source.partition(":")
    repo, _, revision = name.partition("@")
    cached = _in_the_cache(repo, revision, quant)
    if cached and _is_exactly(cached[0].name, quant or USUAL_QUANTS[0]):  # otherwise the Hub may have a better match
        return cached
    try:
        with _failures_in_one_line(repo):
            timeout = TIMEOUT_IF_CACHED if cached else TIMEOUT
            info = HfApi().model_info(repo, revision=revision or None, files_metadata=True, timeout=timeout)
    except KVFlashError:
        if cached:
            return cached
        raise
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    names = choose(sizes, quant)
    if cached and (not names or cached[0].name == Path(names[0]).name):
        return cached
    if not names:
        offered = ", ".join(_models(sizes)) or "no GGUF model at all"
        raise KVFlashError(f"{repo} has no GGUF file named for {quant or USUAL_QUANTS[0]}; it has {offered}")
    if missing := [name for name in names if name not in sizes]:
        raise KVFlashError(f"{repo} lacks {missing[0]}, one of the {len(names)} parts of that model")
    return [Remote(repo, str(info.sha), name, sizes[name], revision or "main") for name in names]


def has_a_model(source: str) -> bool:
    try:
        return bool(find(source))
    except KVFlashError:
        return False


def choose(names: Iterable[str], quant: str) -> list[str]:
    """The parts of the model whose path has `quant`, in any case, and then "." or "-".

    llama.cpp takes the first such path. Here a whole word is better, so that F16 is not BF16, and then a shorter name.
    """
    models = _models(names)
    for tag in [quant] if quant else [*USUAL_QUANTS, ""]:
        if matching := [name for name in models if re.search(_ending(tag), name, re.IGNORECASE)]:
            return part_names(min((_rank(name, tag), name) for name in matching)[1])
    return []


def _ending(quant: str) -> str:
    return re.escape(quant.removesuffix(".gguf")) + "[.-]"


def _has_word(name: str, quant: str) -> bool:
    return bool(quant and re.search(f"(?<![a-z0-9]){_ending(quant)}", name, re.IGNORECASE))


def _rank(name: str, quant: str) -> tuple[bool, bool, bool, int]:
    """Lower is better. A draft comes last, and before it a name such as X-MTP-Q6_K, which may not be a model's."""
    word = _has_word(name, quant)
    return "dflash" in name.lower(), bool(HELPERS.search(name.lower())), not word, len(name) * word


def _is_exactly(name: str, quant: str) -> bool:
    """No other name would be a better match. "Q4_K_M" is also a word of the other recipe "UD-Q4_K_M"."""
    return _has_word(name, quant) and not _has_word(name, f"UD-{quant}") and not HELPERS.search(name.lower())


def _models(names: Iterable[str]) -> list[str]:
    """Each by its first part. As in llama.cpp, a helper file is known by a word in lower case in its own name."""
    files = (name for name in names if name.endswith(".gguf") and not HELPERS.search(name.rpartition("/")[2]))
    return sorted({part_names(name)[0] for name in files})


def _in_the_cache(repo: str, revision: str, quant: str) -> list[Path]:
    """Of that revision. With none, of `main` as last downloaded, or else of whichever came last."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    ref = folder / "refs" / (revision or "main")
    commit = ref.read_text().strip() if ref.is_file() else revision
    snapshots = folder.glob(f"snapshots/{commit}" if revision else "snapshots/*")
    for snapshot in sorted(snapshots, key=lambda snapshot: (snapshot.name != commit, -snapshot.stat().st_mtime)):
        names = choose((path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")), quant)
        if names and all((snapshot / name).is_file() for name in names):
            return [snapshot / name for name in names]
    return []


@lru_cache(maxsize=32)  # a command reads the header several times: for the tokenizer, for the plan and to load
def _fetch(file: Remote, start: int, stop: int) -> bytes:
    from huggingface_hub import HfFileSystem

    with _failures_in_one_line(file.repo):
        data = HfFileSystem().cat_file(f"{file.repo}@{file.commit}/{file.name}", start, stop, cache_type="none")
    if len(data) != stop - start:
        raise KVFlashError(f"asked for {stop - start:,} bytes of {file}, the server sent {len(data):,}; download it")
    return data


@contextmanager
def _failures_in_one_line(repo: str) -> Iterator[None]:
    from huggingface_hub.errors import HfHubHTTPError

    try:
        yield
    except HfHubHTTPError as error:
        raise KVFlashError(
            f"huggingface.co answered {error.response.status_code} for {repo}; "
            "check the spelling, or log in with `hf auth login` if the model is gated"
        ) from error
    except Exception as error:  # the HTTP client's own errors differ between versions of huggingface_hub
        cause = " ".join(str(error).split()) or type(error).__name__
        raise KVFlashError(f"fetching from {repo} failed ({cause}); check the id, the network and the disk") from error
