"""The header reader: against the gguf package, and on files that are cut off, absurd or fuzzed."""

import contextlib
import struct
import tracemalloc

import numpy as np
import pytest
from gguf_tools import GOLDEN, contents, floats, golden, write

from refimpl import KVFlashError
from refimpl.checkpoints.gguf.header import read_header
from refimpl.models.load import load_tokenizer, survey_model


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "llama_quant")) for n in GOLDEN])
def test_it_reads_what_the_gguf_package_does(name):
    theirs = pytest.importorskip("gguf").GGUFReader(golden(name))
    keys, tensors = contents(golden(name))
    assert {
        key: np.array(value).tolist() if isinstance(value, np.ndarray) else value for key, value in keys.items()
    } == {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert theirs.tensors and (len(tensors) == len(theirs.tensors) or "split" in name)
    for tensor in theirs.tensors:
        shape = tuple(tensor.shape.tolist()[::-1])
        assert tensors[tensor.name] == (tensor.tensor_type.name.lower(), shape, tensor.data.tobytes())


@pytest.fixture
def small(tmp_path):
    keys = {"number": 7, "text": "hello", "numbers": [1.5, 2.5], "texts": ["a", "bc"], "flag": True}
    return write(tmp_path / "small", keys, {"one": floats(np.ones((2, 8))), "two": floats(np.ones(8))}).read_bytes()


def test_a_file_cut_off_anywhere_is_refused(small):
    assert read_header(small, "small").tensors["two"].stop == len(small)
    for length in range(len(small)):
        with pytest.raises(KVFlashError, match="small is cut off"):
            read_header(small[:length], "small")


class Huge:
    """A terabyte that begins with these bytes, so that no count is absurd for the file's size alone."""

    def __init__(self, start):
        self.start = start

    def __len__(self):
        return 1 << 40

    def __getitem__(self, part):
        return self.start[part].ljust(part.stop - part.start, b"\0")


@pytest.mark.parametrize("huge", [False, True])
@pytest.mark.parametrize(
    ("after", "skip", "value", "words"),
    [
        (b"GGUF", 4, 2**33, "8,589,934,592 tensors"),
        (b"GGUF", 12, 2**33, "8,589,934,592 keys"),
        (b"GGUF", 20, 2**33, "bytes in a name"),
        (b"text", 4, 2**33, "bytes in text"),
        (b"numbers", 8, 2**33, "items in numbers"),
        (b"texts", 8, 2**33, "strings in texts"),
        (b"texts", 16, 2**33, "its header runs to"),
        (b"texts", 16, 2**64 - 1, "its header runs to"),
        (b"one", 4, 2**63, "claims the shape"),
        (b"one", 4, 0, "claims the shape"),
        (b"one", 24, 2**63, "tensor one ends at byte"),
        (b"one", 24, 8, "multiple of 32"),
        (b"two", 16, 32, "one and two overlap"),
    ],
)
def test_an_absurd_number_is_refused_before_anything_is_allocated(small, huge, after, skip, value, words):
    at = small.index(after) + len(after) + skip
    content = small[:at] + struct.pack("<Q", value) + small[at + 8 :]
    tracemalloc.start()
    try:
        with pytest.raises(KVFlashError, match=words):
            read_header(Huge(content) if huge else content, "small")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b"GGUF", b"ggml", "not a GGUF file"),
        (b"GGUF\3\0\0\0", b"GGUF\0\0\0\3", "little-endian"),
        (b"flag", b"text", "text comes twice"),
        (b"two", b"one", "one comes twice"),
        (b"flag", b"fl\nb", "is no name"),
        (b"hello", b"hell\xff", "not UTF-8"),
        (b"flag\7", b"flag\77", "unknown value type 63"),
        (b"texts\x09\0\0\0\x08", b"texts\x09\0\0\0\x09", "array of value type 9"),
        (b"one\2", b"one\7", "7 axes"),
    ],
)
def test_other_damage_is_named(small, old, new, words):
    with pytest.raises(KVFlashError, match=words):
        read_header(small.replace(old, new), "small")


@pytest.mark.parametrize("alignment", [0, 48, -32, "wide", 0.5])
def test_a_bad_alignment(alignment, tmp_path):
    with pytest.raises(KVFlashError, match=r"general\.alignment"):
        read_header(write(tmp_path / "file", {"general.alignment": alignment}, {}).read_bytes(), "file")


EDGES = [0, 1, 2, 7, 8, 9, 31, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]


def mutated(content, spans, rng):
    """With a few bits, bytes or numbers inside `spans` changed, or a few bytes dropped."""
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        at, size = rng.integers(*spans[rng.integers(len(spans))]), rng.choice([1, 4, 8])
        edge = EDGES[rng.integers(len(EDGES))].to_bytes(8, "little")[:size]
        flipped = bytes([byte ^ 1 << rng.integers(8) for byte in content[at : at + 1]]) + content[at + 1 : at + size]
        content[at : at + size] = [edge, edge, flipped, flipped, flipped, rng.bytes(size), b""][rng.integers(7)]
    return bytes(content)


@pytest.mark.parametrize("rounds", [2000, pytest.param(30_000, marks=pytest.mark.slow)])
def test_a_fuzzed_header_is_refused_or_points_inside_the_file(small, rounds):
    rng, accepted = np.random.default_rng(rounds), 0
    for _ in range(rounds):
        content = mutated(small, [(0, len(small) - 96)], rng)
        try:
            entries = read_header(content, "small").tensors.values()
        except KVFlashError as error:
            assert "\n" not in str(error)
        else:
            accepted += 1
            assert all(0 < entry.start < entry.stop <= len(content) for entry in entries)
    assert 0 < accepted < rounds


@pytest.mark.parametrize(
    ("name", "rounds"), [("qwen35moe_quant", 60), *(pytest.param(name, 150, marks=pytest.mark.slow) for name in GOLDEN)]
)
def test_a_fuzzed_model_gives_no_traceback(name, rounds, tmp_path):
    """Most of the changes go to the settings and the table of tensors, and fewer to the long vocabulary."""
    content, rng = golden(name).read_bytes(), np.random.default_rng(0)
    data = min(entry.start for entry in read_header(content, name).tensors.values())
    spans = [(0, content.index(b"tokenizer.ggml.tokens")), (content.index(b"tokenizer.ggml.eos"), data), (0, data)]
    for _ in range(rounds):
        (path := tmp_path / "model.gguf").write_bytes(mutated(content, spans, rng))
        with contextlib.suppress(KVFlashError):
            survey_model(path)
            load_tokenizer(path)
        path.unlink()  # it may still be mapped, and must not shrink
