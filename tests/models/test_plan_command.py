"""`kvflash plan`, and the expert placement behind it."""

import json

import pytest
from checkpoint_tools import FIXTURES, VARIANTS
from checkpoints import tiny_model

from refimpl import Context, KVFlashError, load_model
from refimpl.cli.expert_placement import MIB, MixtureOnGpu, Placement
from refimpl.cli.main import main
from refimpl.device import CpuDevice


def worked_example(max_ctx, drafter=False, gpu=16384):
    return MixtureOnGpu(gpu * MIB, 2000 * MIB, 1024, 12 * MIB, 64, 16 << 10, max_ctx, drafter)


@pytest.mark.parametrize(
    ("max_ctx", "pool", "drafter", "pool_saves_nothing", "reserved", "budget", "cold"),
    [
        (32768, 4096, False, True, 512, 12288, 0),
        (88576, 4096, False, True, 1384, 12288, 0),
        (88577, 4096, False, False, 64, 12288, 0),
        (131072, 4096, False, False, 64, 12288, 0),
        (131072, None, False, False, 2048, 11624, 56),
        (131072, 131072, False, False, 2048, 11624, 56),
        (131072, 65536, True, False, 1024, 11704, 49),
    ],
)
def test_expert_placement(max_ctx, pool, drafter, pool_saves_nothing, reserved, budget, cold):
    mixture = worked_example(max_ctx, drafter)
    assert mixture.fixed == (3656 if drafter else 2712) * MIB
    assert mixture.all_hot_with_full_cache == pool_saves_nothing
    assert mixture.place(pool) == Placement(reserved * MIB, budget * MIB, 1024 - cold, cold)


def test_a_gpu_must_hold_the_experts_of_one_token():
    just_enough = 2712 + 64 + 64 * 12
    assert worked_example(131072, gpu=just_enough).place(4096).hot == 64
    with pytest.raises(KVFlashError, match="those of one token"):
        worked_example(131072, gpu=just_enough - 1).place(4096)


@pytest.fixture
def plan(capsys):
    def run(folder, *flags):
        assert main(["plan", str(folder), *flags]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in flags else text

    return run


@pytest.fixture
def large_mixture(tmp_path):
    """A config alone: 3 layers of 256 experts of 6 MiB, and 1 GiB of full cache."""
    config = json.loads((FIXTURES / "qwen3_5_moe/config.json").read_text())
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 512, "num_experts": 256, "head_dim": 256}
    config["text_config"] |= sizes | {"max_position_embeddings": 2**19}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize("kv", ["f32", "q4_0"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_planned_bytes_are_those_allocated(variant, kv, plan):
    figures = plan(FIXTURES / variant, "--device", "cpu", "--pool", "700", "--kv", kv, "--json")
    context = Context(load_model(FIXTURES / variant), pool=figures["pool"], kv=kv)
    assert figures["pool"] == 768 and figures["pool_bytes"] == context.stats.pool_bytes


def test_the_report_marks_each_layer_and_shows_the_arithmetic(plan):
    text = plan(FIXTURES / "gemma4_shared", "--device", "cpu")
    assert "wPwP==" in text and "2 of 6 are paged: 1, 3" in text and "8,192 / 4 = 2,048" in text


def test_a_pool_keeps_experts_hot(plan, large_mixture):
    figures = plan(large_mixture, "--gpu-memory", "6GiB", "--pool", "4096", "--json")
    experts = figures["experts"]
    assert (experts["count"], experts["bytes_each"], figures["full_cache_bytes"]) == (768, 6 * MIB, 1024 * MIB)
    assert experts["with_pool"]["cold"] == 0 < experts["with_full_cache"]["cold"]
    assert not experts["pool_saves_nothing"]


def test_plan_advises_and_never_turns_a_pool_off(plan, large_mixture):
    text = plan(large_mixture, "--gpu-memory", "24GiB", "--pool", "4096")
    assert "a pool saves nothing" in text and "4,096 slots" in text


def test_plan_reports_a_gpu_that_is_too_small(plan, large_mixture):
    text = plan(large_mixture, "--gpu-memory", "1.5GiB")
    assert "does NOT fit in 1.5 GiB" in text and "leaves 0 B for experts" in text


def test_generate_refuses_what_cannot_fit_before_loading(large_mixture, monkeypatch, capsys):
    monkeypatch.setattr(CpuDevice, "free_memory", lambda self: 5 << 30)
    monkeypatch.setattr("refimpl.cli.engine.tokenizer_of", lambda source: tiny_model("llama").tokenizer)
    flags = ["--prompt", "Hi", "--device", "cpu", "--pool", "full", "--kv", "f32"]
    assert main(["generate", str(large_mixture), *flags]) == 2
    assert "does not fit the GPU: 4.5 GiB of weights + 2.0 GiB of KV" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        "--gpu-memory 24",
        "--gpu-memory 0GiB",
        "--gpu-memory lots",
        "--gpu-memory 24GiB --device cpu",
        "--gpu-memory 24GiB --max-ctx 9000",
        "--gpu-memory 24GiB --policy none",
    ],
)
def test_bad_flags_give_one_line(flags, capsys):
    assert main(["plan", str(FIXTURES / "llama"), *flags.split()]) == 2
    assert capsys.readouterr().err.count("\n") == 1
