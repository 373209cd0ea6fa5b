"""No output replaces a file of another kind, and a failure leaves the earlier output whole."""

import json
import resource
import signal
from contextlib import contextmanager

import pytest
from tiny_checkpoints import FIXTURES, tiny, tiny_model

from refimpl import Context, KVFlashError
from refimpl.bench.tools import reports
from refimpl.bench.workbench.results import Results
from refimpl.conformance import tracing
from refimpl.conformance.pagers.trace_page import write_page

DOCUMENT = b'A report on {"format":"kvflash-snapshot"} and "kvflash-trace".\n'


def short_context():
    (context := Context(tiny_model("llama"), pool=None, max_ctx=64)).feed([1, 2, 3])
    return context


def test_a_snapshot_replaces_only_a_snapshot_or_an_empty_file(tmp_path):
    context, path = short_context(), tmp_path / "file"
    for other in (DOCUMENT, (FIXTURES / "models/llama/model.safetensors").read_bytes()):
        path.write_bytes(other)
        with pytest.raises(KVFlashError, match="exists and is not a snapshot"):
            context.save(path)
        assert path.read_bytes() == other
    for ours in (b"", (FIXTURES / "snapshots/version-1.safetensors").read_bytes()[:500]):
        path.write_bytes(ours)
        context.save(path)
        assert Context.load(path, context.model).tokens == [1, 2, 3]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("trace MODEL --prompt Hi --max-tokens 1 --out FILE", "policy.py"),
        ("trace MODEL --prompt Hi --max-tokens 1 --out FILE", "data.jsonl"),
        ("trace MODEL --prompt Hi --max-tokens 1 --html FILE", "index.html"),
        ("trace MODEL --prompt Hi --max-tokens 1 --out FOLDER/run.jsonl --html", "run.html"),
        ("bench record MODEL --filler FILE --out FILE", "book.txt"),
        ("bench context MODEL --lengths 3000 --pool 512 --out FOLDER", "context.json"),
        ("bench context MODEL --lengths 3000 --pool 512 --out FOLDER", "context.png"),
        ("check --write-vectors FOLDER", "q4_0-ties.safetensors"),
    ],
)
def test_no_command_replaces_a_file_of_another_kind(command, name, kvflash, tmp_path):
    if "context" in command:
        pytest.importorskip("matplotlib")
    (path := tmp_path / name).write_bytes(DOCUMENT)
    names = {"MODEL": tiny("llama"), "FILE": path}
    status, _, error = kvflash(*(names.get(word, word.replace("FOLDER", str(tmp_path))) for word in command.split()))
    assert status == 2 and f"{name} exists and is not" in error
    assert path.read_bytes() == DOCUMENT and list(tmp_path.iterdir()) == [path]


def trace(path):
    with tracing(context := short_context(), path):
        context.feed([4])


WRITERS = {
    "snapshot": lambda path: short_context().save(path),
    "trace": trace,
    "page": lambda path: write_page(FIXTURES.parent / "conformance/samples/trace-v1.jsonl", path),
    "results": Results({"seed": "0" * 100}, {}).save,
    "figures": lambda path: reports.FIGURES.write(path, json.dumps({"memory_rate": [1] * 100}).encode()),
}


@contextmanager
def full_disk():
    """No file can grow beyond 64 bytes."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("kind", WRITERS)
def test_an_output_replaces_its_own_kind_only_and_never_by_a_part(kind, tmp_path):
    write, path = WRITERS[kind], tmp_path / "output"
    path.write_bytes(DOCUMENT)
    with pytest.raises(KVFlashError, match="exists and is not"):
        write(path)
    path.unlink()
    write(path)
    write(path)
    earlier = path.read_bytes()
    with pytest.raises(KVFlashError, match="too large"), full_disk():
        write(path)
    assert path.read_bytes() == earlier and list(tmp_path.iterdir()) == [path]
