import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripts import Generate, assert_same_bits, ledger, play, policies, pools, random_ids
from tiny_checkpoints import tiny, tiny_model

from refimpl import Context, KVFlashError, PrefixCache

SMALL = {"pool": 28, "chunk": 4, "sinks": 1, "tail": 2, "tau": 3, "max_ctx": 256, "exact": False}
DOCUMENT = random_ids(60)


def ask(cache, ids, model=None, document_end=None, pin=None, **settings):
    context = Context(model or tiny_model("llama"), **SMALL | settings)
    if pin:
        context.pin(*pin)
    reused = cache.prefill(context, ids, document_end) if cache else 0
    context.feed(ids[len(context) :], lookahead=True)
    return context, reused


@pytest.mark.slow
@given(pools(), policies, st.integers(40, 70), st.integers(1, 30), st.integers(1, 30))
def test_a_hit_has_the_bits_of_a_cold_run(model, tmp_path_factory, pool, policy, length, first, second):
    cache, document, options = (
        PrefixCache(tmp_path_factory.mktemp("cache")),
        random_ids(length),
        pool | {"policy": policy},
    )
    assert ask(cache, document + random_ids(first, 1), model, length, **options)[1] == 0
    warm, reused = ask(cache, document + random_ids(second, 2), model, length, **options)
    cold, _ = ask(None, document + random_ids(second, 2), model, **options)
    assert reused > length - warm.settings.max_lookahead - warm.settings.batch_positions
    assert_same_bits(warm.logits, cold.logits)
    assert_same_bits(play(warm, [Generate(11)]), play(cold, [Generate(11)]))
    assert ledger(warm) == ledger(cold)


def test_the_longest_prefix_before_the_window_is_taken(tmp_path):
    cache, ids = PrefixCache(tmp_path), DOCUMENT + random_ids(30, 1)
    ask(cache, ids, document_end=60)
    assert [ask(cache, ids[:length])[1] for length in (90, 87, 59)] == [80, 52, 0]


@pytest.mark.parametrize("other", [{"kv": "f16"}, {"pool": 32}, {"pin": (9, 10)}, {"model": tiny_model("qwen3")}])
def test_another_setup_is_a_miss(tmp_path, other, caplog):
    cache = PrefixCache(tmp_path)
    ask(cache, DOCUMENT)
    assert ask(cache, DOCUMENT, **other)[1] == 0 and not caplog.text
    assert ask(cache, DOCUMENT, policy="qk")[1] == 52


def test_a_damaged_entry_is_a_miss_with_a_warning_and_is_replaced(tmp_path, caplog):
    cache = PrefixCache(tmp_path)
    cold, _ = ask(cache, DOCUMENT, pin=(9, 10))
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-99] + bytes(99))
    context, reused = ask(cache, DOCUMENT, pin=(9, 10))
    assert reused == 0 and "checksum" in caplog.text
    assert_same_bits(context.logits, cold.logits)
    assert ask(cache, DOCUMENT, pin=(9, 10))[1] == 52


def test_the_cap_removes_the_least_recently_used_and_nothing_else(tmp_path):
    first, second, third = (random_ids(60, seed) for seed in range(3))
    ask(PrefixCache(tmp_path), first)
    (entry,) = tmp_path.iterdir()
    cache = PrefixCache(tmp_path, max_bytes=int(2.5 * entry.stat().st_size))
    abandoned, foreign = tmp_path / f".{entry.name}.x.partial", tmp_path / "model.safetensors"
    ask(cache, second)
    abandoned.touch(), foreign.touch()
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    assert ask(cache, first)[1] == 52
    ask(cache, third)
    assert foreign.exists() and not abandoned.exists()
    assert [ask(cache, ids)[1] for ids in (first, third, second)] == [52, 52, 0]


def test_an_entry_beyond_the_cap_is_not_kept_and_removes_nothing(tmp_path, caplog):
    ask(PrefixCache(tmp_path), DOCUMENT)
    (entry,) = tmp_path.iterdir()
    ask(PrefixCache(tmp_path, max_bytes=entry.stat().st_size + 100), random_ids(70, 1))
    assert list(tmp_path.iterdir()) == [entry] and "cap" in caplog.text


def test_only_an_empty_context_is_filled(tmp_path):
    context, _ = ask(None, DOCUMENT)
    with pytest.raises(KVFlashError, match="empty context"):
        PrefixCache(tmp_path).prefill(context, DOCUMENT)


@pytest.mark.slow
def test_two_processes_share_a_folder(tmp_path):
    """The cap holds two of the three prompts, so each process keeps removing what the other is about to read."""
    code = f"""if True:
        import sys, refimpl
        model, cache = refimpl.load_model(sys.argv[1]), refimpl.PrefixCache(sys.argv[2], 220_000)
        answers, hits = {{}}, 0
        for turn in range(36):
            ids, context = [turn // 2 % 3] * 60, refimpl.Context(model, **{SMALL})
            hits += cache.prefill(context, ids) > 0
            logits = context.feed(ids[len(context):], lookahead=True).tobytes()
            assert answers.setdefault(ids[0], logits) == logits
        assert hits"""
    command = [sys.executable, "-c", code, tiny("llama"), tmp_path]
    for process in [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]:
        assert (process.communicate()[1], process.returncode) == ("", 0)
    assert 0 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 220_000


def test_a_folder_that_is_removed_while_in_use_is_a_miss(tmp_path):
    cache = PrefixCache(tmp_path / "cache")
    ask(cache, DOCUMENT)
    shutil.rmtree(cache.folder)
    assert ask(cache, DOCUMENT)[1] == 0 < ask(cache, DOCUMENT)[1]


def test_a_miss_hashes_the_prompt_once_however_many_entries_there_are(tmp_path, monkeypatch):
    for length in range(1, 1001):
        (tmp_path / f"{length}-{'0' * 32}.safetensors").touch()
    sequence, hashed, array = Context(tiny_model("llama"), **SMALL).sequence, [], np.array
    monkeypatch.setattr(np, "array", lambda ids, *rest: hashed.append(len(ids)) or array(ids, *rest))
    assert PrefixCache(tmp_path)._restore_longest(sequence, [7] * 1000) == 0
    assert sum(hashed) == 1000
