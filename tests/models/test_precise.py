"""`precise=False`, which the commands use: what it keeps, and what it costs on trained weights."""

import numpy as np
import pytest
from scripts import Feed, Generate, assert_same_bits, play, random_ids
from tiny_checkpoints import SMOLLM, tiny

from refimpl import Context, PrefixCache, load_model, ops
from refimpl.bench.facts import story
from refimpl.device import CpuDevice
from refimpl.ops import Ops

POOL = {"pool": 160, "chunk": 16, "tail": 2, "tau": 3, "batch": 20, "max_ctx": 1024, "exact": False}
BEFORE, AFTER = [Feed(330, 0), Generate(5)], [Feed(400, 1, lookahead=True), Generate(8)]


def rounded(x, weight):
    return x.astype(weight.dtype).astype(np.float32) if len(x) > 257 else x


class RoundingOps(Ops):
    """NumPy, rounding where a GPU does."""

    @staticmethod
    def linear(x, weight):
        return ops.linear(rounded(x, weight), weight)

    def linears(self, x, *weights):
        return tuple(self.linear(x, weight) for weight in weights)

    def gated_mlp(self, x, gate_proj, up_proj, down_proj, activation):
        return self.linear(ops.gate(*self.linears(x, up_proj, gate_proj), activation), down_proj)


class StandIn(CpuDevice):
    name = "cuda"

    def __init__(self, name, precise=True):
        self.ops = Ops() if precise else RoundingOps()


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def on_a_gpu(request, monkeypatch):
    if request.param == "stand-in":
        monkeypatch.setattr("refimpl.models.load.open_device", StandIn)
    else:
        request.getfixturevalue("bfloat16_tensor_cores")


def both(source, **options):
    return [load_model(source, "cuda", precise=precise, **options) for precise in (True, False)]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "gemma4_shared"])
def test_relocation_and_resume_keep_the_same_bits(on_a_gpu, family, tmp_path):
    precise, model = both(tiny(family), random_weights=True)
    expected = play(Context(model, **POOL), BEFORE + AFTER)
    assert not np.array_equal(play(Context(precise, **POOL), BEFORE[:1]), expected[:330])

    moved = Context(model, **POOL, placement_seed=1)
    before = play(moved, BEFORE)
    moved.save(tmp_path / "snapshot")
    after = play(Context.load(tmp_path / "snapshot", model), AFTER)
    assert moved.stats.page_outs
    assert_same_bits(np.concatenate([before, after]), expected)


def test_the_prefix_cache_keeps_the_two_apart(on_a_gpu, tmp_path):
    (precise, model), cache = both(tiny("llama"), random_weights=True), PrefixCache(tmp_path)
    hits = [cache.prefill(Context(each, **POOL), random_ids(400)) > 0 for each in (precise, model, model)]
    assert hits == [False, False, True]


def test_it_changes_nothing_on_the_cpu(tmp_path):
    models, cache = [load_model(tiny("llama"), precise=precise) for precise in (True, False)], PrefixCache(tmp_path)
    assert_same_bits(*(play(Context(model, **POOL), BEFORE) for model in models))
    assert [cache.prefill(Context(model, **POOL), random_ids(400)) > 0 for model in models] == [False, True]


@pytest.mark.parametrize("flags", [[], ["--precise"]])
def test_the_commands_are_precise_only_when_asked(kvflash, monkeypatch, flags):
    asked = []
    monkeypatch.setattr("refimpl.models.load.open_device", lambda name, precise: asked.append(precise) or CpuDevice())
    status, *_ = kvflash("generate", tiny("llama"), "--prompt", "Hello", "--max-tokens", 1, "--device", "cpu", *flags)
    assert status == 0 and asked == [bool(flags)]


@pytest.mark.real_model
def test_the_error_on_trained_weights(on_a_gpu):
    """Run with -s for the figures that docs/kernels.md gives."""
    models = both(SMOLLM)
    ids = models[0].tokenizer.encode("\n\n".join(story()))[:1024]
    logits = [Context(model, None, kv="f32", max_ctx=1024, batch=16).feed(ids, all_logits=True) for model in models]
    p, q = (each - np.logaddexp.reduce(each, axis=-1, keepdims=True, dtype=np.float64) for each in logits)
    kl, same = (np.exp(p) * (p - q)).sum(axis=-1).mean(), np.mean(p.argmax(axis=-1) == q.argmax(axis=-1))
    worst = np.abs(logits[0] - logits[1]).max(axis=-1)
    print(f"KL {kl:.1e}; the same top token {same:.1%}; a position's worst logit, median {np.median(worst):.3f}")
    assert 0 < kl < 1e-3 and same > 0.98
