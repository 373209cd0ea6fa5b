"""`kvflash plan`."""

import json
import tracemalloc

import pytest
from checkpoint_tools import FIXTURES, VARIANTS
from tiny_checkpoints import tiny_model

from refimpl import Context, load_model
from refimpl.app.cli.main import main
from refimpl.device import CpuDevice
from refimpl.models.expert_placement import MARGIN, MIB
from refimpl.policies.registry import BUILT_IN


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


def test_tq3_0_is_planned_as_allocated_and_refused_for_narrow_heads(plan, kvflash):
    flags = ["--device", "cpu", "--pool", "768", "--kv", "tq3_0"]
    context = Context(tiny_model("llama-wide"), pool=768, kv="tq3_0")
    assert plan(context.model.name, *flags, "--json")["pool_bytes"] == context.stats.pool_bytes == 768 * 2 * 2 * 2 * 56
    status, _, err = kvflash("plan", FIXTURES / "llama", *flags)
    assert status == 2 and "tq3_0 needs a head size that is a multiple of 128" in err


def test_a_proposer_takes_room_from_the_experts(plan, large_mixture):
    flags = ["--gpu-memory", "4GiB", "--pool", "512", "--json"]
    alone, ngram, model = (
        plan(large_mixture, *flags, *more)["experts"]["with_pool"]["budget"]
        for more in ([], ["--speculate", "ngram"], ["--speculate", str(FIXTURES / "llama")])
    )
    assert alone == ngram > model


def test_the_verdict_counts_a_proposer(plan):
    def planned(size, *more):
        flags = ["--pool", "512", "--speculate", str(FIXTURES / "llama"), "--gpu-memory", f"{size}B"]
        return plan(FIXTURES / "llama", *flags, *more)

    figures = planned(8 << 30, "--json")
    both = figures["device_bytes"] + figures["small_model_bytes"]
    assert figures["small_model_bytes"] > figures["weight_bytes"]  # the same weights, and a cache
    assert "the small models may NOT fit" in planned(both - 1)
    assert "of margins" in planned(both + MARGIN - 1) and "but" not in planned(both + MARGIN)


@pytest.mark.parametrize("variant", ["llama", "qwen3_5_moe", "gemma4_shared"])
def test_planned_work_is_a_little_above_what_a_wide_batch_takes(variant, plan):
    flags = ["--device", "cpu", "--pool", "512", "--max-ctx", "1536", "--batch", "8", "--json"]
    planned, context = plan(FIXTURES / variant, *flags)["work_bytes"], Context(tiny_model(variant), 512, batch=8)
    context.feed([7] * 1024)  # the host store takes its first slab
    tracemalloc.start()
    context.feed([7] * 512)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak <= planned < 2 * peak


@pytest.mark.parametrize(("name", "rows"), [("scan", "_scratch"), ("qk", "summaries")])
def test_planned_host_rows_cover_the_policys(name, rows, plan):
    flags = ["--device", "cpu", "--pool", "512", "--max-ctx", "2048", "--policy", name, "--json"]
    planned, policy = plan(FIXTURES / "llama", *flags)["policy_host_bytes"], BUILT_IN[name]()
    Context(tiny_model("llama"), 512, policy, max_ctx=2048).feed([7] * 2048, lookahead=True)
    assert getattr(policy, rows).nbytes <= planned <= 2 * getattr(policy, rows).nbytes


def test_a_batch_that_cannot_fit_the_host_is_refused(kvflash, monkeypatch):
    monkeypatch.setattr("refimpl.app.planning.memory_plan.available_host_memory", lambda: 100 * MIB)
    command = ["generate", FIXTURES / "llama", "--device", "cpu", "--batch", "128", "--max-tokens", "1", "--prompt"]
    status, _, error = kvflash(*command, "x" * 8000)
    assert status == 2 and "lower --batch" in error and kvflash(*command, "x")[0] == 0


def test_the_report_marks_each_layer_and_shows_the_arithmetic(plan):
    text = plan(FIXTURES / "gemma4_shared", "--device", "cpu", "--policy", "scan")
    assert "wPwP==" in text and "2 of 6 are paged: 1, 3" in text and "8,192 / 4 = 2,048" in text


def test_drafts_are_expected_to_gain_only_where_the_copy_is_long(plan, large_mixture):
    long, short = (
        plan(large_mixture, "--gpu-memory", "24GiB", "--pool", "4096", "--max-ctx", length)
        for length in ("500000", "4160")
    )
    assert 5 < float(long.partition("make decoding ")[2].split()[0]) < 1 / (1 - 0.9) and "pool's drafts" not in short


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
    monkeypatch.setattr("refimpl.app.serving.engine.tokenizer_of", lambda source: tiny_model("llama").tokenizer)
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
