"""Snapshots across processes, devices and versions, and what happens to bad ones. Resume is in test_guarantees.py."""

import json
import resource
import shutil
import signal
import subprocess
import sys
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from scripted_model import talking_checkpoint
from scripts import (
    EVERY_FORMAT,
    Arbitrary,
    Feed,
    Generate,
    Pin,
    assert_close,
    assert_same_bits,
    ledger,
    play,
    random_ids,
)
from tiny_checkpoints import FIXTURES, on_cpu, suited_to, tiny, tiny_model

from refimpl import Context, KVFlashError, Policy, PrefixCache, load_model
from refimpl.app.serving.conversation import Conversation
from refimpl.paging.pager_state import chunk_bytes
from refimpl.support.tensor_file import TensorFile, write_tensor_file

SMALL = {"pool": 28, "chunk": 4, "sinks": 1, "tail": 2, "tau": 3, "max_ctx": 256, "exact": False}
BEFORE, AFTER = [Pin(9, 10), Feed(50, 0, lookahead=True), Generate(5)], [Generate(7), Feed(9, 1, lookahead=True)]


def used_context(model, **settings):
    context = Context(model, **SMALL | settings)
    play(context, BEFORE)
    return context


@pytest.fixture
def saved(tmp_path):
    used_context(tiny_model("qwen3_5")).save(tmp_path / "snapshot")
    return tmp_path / "snapshot"


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


def test_a_new_process_goes_on_with_the_same_bits(hybrid, tmp_path):
    context = used_context(hybrid, kv="q8_0", policy="qk")
    context.save(tmp_path / "snapshot")
    code = """if True:
        import sys, refimpl
        context = refimpl.Context.load(sys.argv[1], refimpl.load_model(sys.argv[2], sys.argv[3], widen=True))
        print(list(context.generate(9, stop=[])), context.resident_chunks(), context.logits.tobytes().hex())"""
    there = python(code, tmp_path / "snapshot", hybrid.name, hybrid.device.name)
    here = f"{list(context.generate(9, stop=[]))} {context.resident_chunks()} {context.logits.tobytes().hex()}"
    assert there.stdout.strip() == here, there.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("kv", EVERY_FORMAT)
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "gemma4_shared", "laguna"])
def test_a_snapshot_crosses_between_devices(family, kv, tmp_path):
    gpu = suited_to(kv, tiny_model(family, "cuda"))
    for source, target in [(gpu, on_cpu(gpu)), (on_cpu(gpu), gpu)]:
        context = used_context(source, kv=kv, policy=Arbitrary())
        context.save(tmp_path / "there")
        loaded = Context.load(tmp_path / "there", target, policy=Arbitrary())
        loaded.save(tmp_path / "back")
        assert (tmp_path / "back").read_bytes() == (tmp_path / "there").read_bytes()
        if kv == "f32":
            assert_close(play(loaded, AFTER), play(context, AFTER), tolerance=1e-3)
            assert ledger(loaded) == ledger(context)


def test_the_sample_of_version_1_still_opens(tmp_path):
    """The sample is `used_context(tiny_model("qwen3_5"), kv="f32", policy="qk")`, saved. Never write it again."""
    loaded = Context.load(FIXTURES / "snapshots" / "version-1.safetensors", tiny_model("qwen3_5"))
    fresh = used_context(tiny_model("qwen3_5"), policy="qk")
    assert (loaded.tokens, loaded.policy_name, loaded.settings) == (fresh.tokens, "qk", fresh.settings)
    assert_close(play(loaded, AFTER), play(fresh, AFTER))
    assert loaded.resident_chunks() == fresh.resident_chunks()


def test_the_safetensors_library_reads_it_and_only_its_owner_may(saved):
    tensors = load_file(saved)
    assert tensors["tokens"][:50].tolist() == random_ids(50) and len(tensors["chunks"]) == 14
    assert saved.stat().st_mode & 0o777 == 0o600


def test_only_resident_chunks_go_to_the_device_and_the_rest_can_be_recalled(saved):
    context = Context.load(saved, tiny_model("qwen3_5"))
    absent = set(range(14)) - set(context.resident_chunks())
    assert context.sequence.pager.host.held == absent and len(absent) == 7
    context.pin(4 * min(absent), 4 * min(absent) + 1)
    assert (
        chunk_bytes(context.sequence.pager, min(absent)).tobytes() == load_file(saved)["chunks"][min(absent)].tobytes()
    )
    assert min(absent) in context.resident_chunks()


def test_saving_and_loading_make_no_second_copy(tmp_path):
    model = tiny_model("llama")
    context = Context(model, 448, "lru")
    context.feed(random_ids(8000))
    cache_bytes = context.stats.host_bytes
    tracemalloc.start()
    context.save(tmp_path / "snapshot")
    _, saving = tracemalloc.get_traced_memory()
    loaded = Context.load(tmp_path / "snapshot", model)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert loaded.stats.host_bytes == cache_bytes and max(saving, peak - kept) < cache_bytes / 8


class Counting(Policy):
    def reset(self):
        self.calls = 0

    def scores(self, evidence):
        self.calls += 1
        return np.cos(self.calls * np.arange(evidence.chunks))

    def state(self):
        return {"calls": np.array(self.calls)}

    def restore(self, state):
        self.calls = int(state["calls"])


def test_a_custom_policy_is_asked_for_and_gets_its_state_back(llama, tmp_path):
    context = used_context(llama, policy=Counting())
    context.notes["title"] = "é"
    context.save(tmp_path / "snapshot")
    with pytest.raises(KVFlashError, match="custom policy Counting"):
        Context.load(tmp_path / "snapshot", llama)
    loaded = Context.load(tmp_path / "snapshot", llama, policy=Counting())
    assert_same_bits(play(loaded, AFTER), play(context, AFTER))
    assert loaded.notes == {"title": "é"}


@settings(max_examples=150)
@given(st.data())
def test_any_cut_or_flipped_bit_is_refused_by_name(saved, data):
    content = bytearray(saved.read_bytes())
    place = data.draw(st.integers(0, 1400) | st.integers(0, len(content) - 1))  # the header is the delicate part
    if data.draw(st.booleans()):
        content[place] ^= 1 << data.draw(st.integers(0, 7))
    else:
        del content[place:]
    saved.with_name("bad").write_bytes(content)
    with pytest.raises(KVFlashError, match=r"snapshot .*bad: the file"):
        Context.load(saved.with_name("bad"), tiny_model("qwen3_5"))


def rewritten(path, metadata=(), **tensors):
    """With a right checksum, so that only the claim itself can be what is refused."""
    with path.open("rb") as file:
        old = TensorFile(file)
        write_tensor_file(path, old.metadata | dict(metadata), old.read() | tensors)
    return path


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"metadata": {"version": "3"}}, "format version 3"),
        ({"metadata": {"format": "pt"}}, "not a kvflash snapshot"),
        ({"metadata": {"settings": json.dumps(SMALL | {"kv": "f32", "pool": 2**60})}}, "does not fit"),
        ({"metadata": {"settings": json.dumps(SMALL | {"kv": "f16"})}}, "do not match its settings"),
        ({"metadata": {"settings": "[]"}}, "damaged"),
        ({"resident": np.arange(7, dtype=np.int32)}, "breaks the paging rules"),
        ({"pinned": np.array([-257], np.int32)}, "cannot exist"),
        ({"tokens": np.full(55, 999, np.int32)}, "out of range"),
        ({"recurrent": np.zeros(3, np.float32)}, "recurrent"),
    ],
)
def test_false_claims_are_refused(saved, change, words):
    with pytest.raises(KVFlashError, match=words):
        Context.load(rewritten(saved, **change), tiny_model("qwen3_5"))


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 70) | st.integers() | st.floats() | st.sampled_from(["", "qk", "f16"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


def spoiled_array(data, array):
    """Another value in it, another length, another shape or another type."""
    flat = array.flatten()
    if flat.size:
        flat[data.draw(st.integers(0, flat.size - 1))] = np.array(
            data.draw(st.integers(-(2**31), 2**31) | st.integers(-2, 20))
        ).astype(flat.dtype)
    return data.draw(st.sampled_from([flat.reshape(array.shape), flat[1:], array[None], array.astype(np.float16)]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=15 * settings.default.max_examples)
@given(st.data())
def test_a_forged_snapshot_is_refused_or_works(tmp_path, data):
    """The checksum is right, so every check behind it is reached. Nothing but KVFlashError may come out."""
    model, path = tiny_model("qwen3_5"), tmp_path / "forged"
    if not (tmp_path / "true").exists():
        used_context(model, policy="qk").save(tmp_path / "true")
    with (tmp_path / "true").open("rb") as file:
        old = TensorFile(file)
        metadata, tensors = old.metadata, old.read()
        parts = {"settings": json.loads(metadata["settings"]), "details": json.loads(tensors["details"].tobytes())}
        part = data.draw(st.sampled_from([*parts.values(), tensors, tensors, metadata]))
        key = data.draw(st.sampled_from(sorted(part)))
        if data.draw(st.integers(0, 5)) == 5 or key == "chunks":
            del part[key]
        else:
            part[key] = spoiled_array(data, part[key]) if part is tensors else data.draw(json_values)
        if part is parts["settings"]:
            metadata["settings"] = json.dumps(part)
        if part is parts["details"]:
            tensors["details"] = np.frombuffer(json.dumps(part).encode(), np.uint8)
        write_tensor_file(path, metadata, tensors)
    with suppress(KVFlashError):
        play(Context.load(path, model), AFTER)


def test_absurd_sizes_are_refused_before_anything_is_allocated(tmp_path):
    header = json.dumps({"chunks": {"dtype": "U8", "shape": [2**50], "data_offsets": [0, 2**50]}}).encode()
    for content, words in [(len(header).to_bytes(8, "little") + header, "cut off"), (b"\xff" * 99, "believable")]:
        (tmp_path / "huge").write_bytes(content)
        with pytest.raises(KVFlashError, match=words):
            Context.load(tmp_path / "huge", tiny_model("llama"))


def test_a_model_that_differs_in_one_bit_is_another_model(tmp_path):
    used_context(tiny_model("llama")).save(tmp_path / "snapshot")
    twin = shutil.copytree(tiny("llama"), tmp_path / "twin")
    assert len(Context.load(tmp_path / "snapshot", load_model(twin, widen=False))) == 55
    weights = bytearray((twin / "model.safetensors").read_bytes())
    weights[-1000] ^= 1
    (twin / "model.safetensors").write_bytes(weights)
    with pytest.raises(KVFlashError, match="another model"):
        Context.load(tmp_path / "snapshot", load_model(twin))


def test_a_full_disk_leaves_the_earlier_snapshot_whole(saved):
    before, context = saved.read_bytes(), used_context(tiny_model("qwen3_5"), policy="lru")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))  # writes fail from there on
    try:
        with pytest.raises(KVFlashError, match="cannot save"):
            context.save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


@pytest.mark.slow
def test_a_kill_in_mid_save_leaves_the_earlier_snapshot_whole(saved):
    before = saved.read_bytes()
    code = """if True:
        import os, sys, refimpl
        context = refimpl.Context.load(sys.argv[1], refimpl.load_model(sys.argv[2]))
        context.feed([1, 2, 3])
        state, fetch = refimpl.paging.pager_state, refimpl.paging.pager_state.chunk_bytes
        state.chunk_bytes = lambda pager, chunk: fetch(pager, chunk) if chunk < 9 else os.kill(os.getpid(), 9)
        context.save(sys.argv[1])"""
    assert python(code, saved, tiny("qwen3_5")).returncode == -signal.SIGKILL
    assert saved.read_bytes() == before


@pytest.mark.parametrize("name", ["no/such/folder", "."])
def test_a_place_that_cannot_be_written_or_read_is_named(tmp_path, name):
    with pytest.raises(KVFlashError, match="cannot save"):
        Context(tiny_model("llama")).save(tmp_path / name)
    with pytest.raises(KVFlashError, match="cannot read"):
        Context.load(tmp_path / name, tiny_model("llama"))


@pytest.mark.parametrize(("pool", "policy", "cached"), [(16, "scan", 24), (16, None, 0), (None, None, 24)])
def test_the_sample_cache_entries_are_found_in_their_own_mode(tmp_path, pool, policy, cached):
    """Both released commits wrote them so, under `scan`. A full cache is the same in either mode."""
    folder = shutil.copytree(FIXTURES / "snapshots" / "prefix-cache", tmp_path / "cache")
    context = Context(tiny_model("llama"), pool, policy, kv="q8_0", chunk=4, tail=1, max_ctx=64)
    assert PrefixCache(folder).prefill(context, range(40, 70)) == cached


def test_the_sample_chat_goes_on_as_it_was_saved(tmp_path):
    """Its one answer is "<think>Hm.</think>Yes.", in the real markers. The template drops that reasoning."""
    folder = talking_checkpoint(tmp_path / "model", "llama", markers=["<think>", "</think>"])
    context = Context.load(FIXTURES / "snapshots" / "chat-version-1.safetensors", model := load_model(folder))
    assert Conversation(context).ask("And?").undone == 0 and not context.settings.exact
    assert "assistant\nYes.<|im_end|>" in model.tokenizer.decode(context.tokens, special=True)
