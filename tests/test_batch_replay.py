"""A long prompt's batches are replayed as a graph. That changes no bit, and keeps no memory."""

import weakref

import numpy as np
import pytest
from scripts import assert_same_bits, random_ids
from tiny_checkpoints import tiny

from refimpl import Context, batch_replay, load_model
from refimpl.device import CpuDevice
from refimpl.sequence import Sequence, settings_for

SIZES = {"chunk": 4, "tail": 1, "batch": 2, "max_ctx": 256}
WIDTH = SIZES["chunk"] * SIZES["batch"]


@pytest.fixture
def graphs(monkeypatch):
    """For each graph of a batch: its replays, and a weak reference to it."""
    made = []

    def replayable(device, work, warm=False):
        def replay():
            replays.append(None)
            return work()

        replays = []
        if warm:
            made.append((replays, weakref.ref(replay)))
        return replay

    monkeypatch.setattr(CpuDevice, "replayable", replayable)
    return made


@pytest.mark.parametrize(
    ("batches", "pool", "replays"),
    [(batch_replay.LONG_PROMPT - 1, None, []), (6, None, [5]), (9, 4 * WIDTH, [3, 4])],  # evicting takes other launches
)
def test_whole_batches_are_replayed_from_the_second_of_a_kind_on(graphs, batches, pool, replays):
    context = Context(load_model(tiny("llama")), pool, "lru", **SIZES)
    context.feed(random_ids(batches * WIDTH + 3))
    assert [len(calls) for calls, _ in graphs] == replays


def test_the_graph_is_dropped_when_the_prompt_ends_or_is_interrupted(graphs):
    def interrupt(length):
        if length == 9 * WIDTH:
            raise KeyboardInterrupt

    context = Context(load_model(tiny("llama")), None, **SIZES)
    context.feed(random_ids(6 * WIDTH))
    with pytest.raises(KeyboardInterrupt):
        context.feed(random_ids(6 * WIDTH), progress=interrupt)
    assert [graph() for _, graph in graphs] == [None, None]


def test_a_watcher_is_given_no_graph(graphs):
    model = load_model(tiny("llama"))
    sequence = Sequence(model, settings_for(model, None, None, **SIZES), watcher=lambda layer, hidden: None)
    assert len(list(sequence.feed(random_ids(6 * WIDTH)))) == 6 and not graphs


@pytest.mark.gpu
@pytest.mark.parametrize(("pool", "policy"), [(None, None), (32, "lru"), (32, None)], ids=["full", "lru", "exact"])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "gemma4_shared", "laguna"])
def test_a_graph_changes_no_bit(family, pool, policy, monkeypatch):
    model, ids = load_model(tiny(family), "cuda"), random_ids(14 * WIDTH + 5)

    def logits():
        context = Context(model, pool, policy, **SIZES)
        return np.concatenate([context.feed(part, all_logits=True) for part in (ids[:3], ids[3:], ids[:1])])

    monkeypatch.setattr("cuda_kernels.graph.PIECE_LAUNCHES", 20)
    replayed = logits()
    monkeypatch.setattr(batch_replay, "LONG_PROMPT", 99)
    assert_same_bits(replayed, logits())
