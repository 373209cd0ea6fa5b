"""--gpu-memory and the profile's flags. The CPU stands in for a GPU, by having a figure for its free memory."""

import json
import shutil

import pytest
from tiny_checkpoints import tiny

from refimpl import ExpertProfile, load_model
from refimpl.app.planning.memory_plan import MemoryPlan
from refimpl.device import CpuDevice
from refimpl.models.expert_placement import MIB

MODEL, POOL = tiny("qwen3_5_moe"), ["--pool", "512", "--max-ctx", "2048", "--policy", "scan"]
GENERATE = ["generate", MODEL, *POOL, "--prompt", "Hello", "--max-tokens", "5", "--device", "cpu", "--json"]


@pytest.fixture
def card(monkeypatch):
    def with_free(size):
        monkeypatch.setattr(CpuDevice, "free_memory", lambda self: size)

    monkeypatch.setattr("refimpl.models.load.total_host_memory", lambda: 0)  # so that, as on a GPU, nothing is widened
    with_free(8 << 30)
    return with_free


@pytest.fixture
def tight(kvflash):
    """A size one byte short of what all the experts need, and what `plan` says of it."""

    def experts(size):
        return json.loads(kvflash("plan", MODEL, *POOL, "--gpu-memory", f"{size}B", "--json")[1])["experts"]

    roomy = experts(8 << 30)
    size = roomy["fixed_bytes"] + MemoryPlan(MODEL, 8 << 30, pool=512).pool_bytes + roomy["count"] * roomy["bytes_each"]
    assert experts(size)["with_pool"]["cold"] == 0
    return size - 1, experts(size - 1)["with_pool"]


def test_a_run_places_as_planned_and_gives_the_same_answer(kvflash, card, tight):
    size, planned = tight
    expected = json.loads(kvflash(*GENERATE)[1])["tokens"]
    for free, flags in [(8 << 30, ["--gpu-memory", f"{size}B"]), (size, ["--spark"]), (size, ["--spark-vram", "7.5"])]:
        card(free)
        status, out, err = kvflash(*GENERATE, *flags)
        assert status == 0 and json.loads(out)["tokens"] == expected
        assert planned["cold"] and f"{planned['hot']} experts are hot and {planned['cold']} cold" in err


@pytest.mark.parametrize("flags", [[], ["--spark"]])
def test_a_drafter_that_compresses_is_counted_once(flags, kvflash, card, monkeypatch):
    free, options = 4 << 30, ["--pool", "auto", "--drafter", tiny("llama"), "--compress", 0.5, *flags]
    seen = []

    def loading(source, *arguments, **keywords):
        model = load_model(source, *arguments, **keywords)
        seen.append((source, CpuDevice().free_memory()))
        card(CpuDevice().free_memory() - (1 << 30))
        return model

    card(free)
    expected = kvflash(*GENERATE, *options)[2].split("\nread ")[0]
    monkeypatch.setattr("refimpl.app.serving.engine.load_model", loading)
    assert kvflash(*GENERATE, *options)[2].split("\nread ")[0] == expected and "free after the weights" in expected
    assert len(seen) == 2 and (not flags or seen[0] == (MODEL, free))  # the experts are placed in all that was free


def test_the_pool_leaves_room_that_the_full_cache_does_not(kvflash, card, tight):
    status, _, err = kvflash(*GENERATE, "--gpu-memory", f"{tight[0]}B", "--pool", "full")
    assert status == 2 and "those of one token" in err


def test_a_mixture_that_does_not_fit_is_told_the_flag(kvflash, card):
    card(MIB)
    status, _, err = kvflash(*GENERATE)
    assert status == 2 and "give --gpu-memory" in err


def test_a_profile_is_written_only_where_asked_and_adds_up(kvflash, tmp_path):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    figures = json.loads(kvflash(*GENERATE, "--save-expert-profile", first)[1])
    written = first.read_bytes()
    assert set(ExpertProfile.load(first).uses.sum(axis=1)) == {2 * (figures["prompt_tokens"] + len(figures["tokens"]))}
    assert kvflash(*GENERATE, "--expert-profile", first)[0] == 0
    assert kvflash(*GENERATE, "--expert-profile", first, "--save-expert-profile", second)[0] == 0
    assert (ExpertProfile.load(second).uses == 2 * ExpertProfile.load(first).uses).all()
    assert first.read_bytes() == written and sorted(tmp_path.iterdir()) == [first, second]


def test_chat_saves_a_profile_when_it_ends(kvflash, tmp_path):
    flags = ["--device", "cpu", "--max-tokens", "2", "--save-expert-profile", tmp_path / "uses.json"]
    assert kvflash("chat", MODEL, *POOL, *flags, stdin=b"Hello\n")[0] == 0
    assert ExpertProfile.load(tmp_path / "uses.json").uses.sum() > 0


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--gpu-memory 16GiB", "would run on the CPU"),
        ("--spark-vram lots", "a number of GiB"),
        ("--expert-profile absent.json", "cannot read the expert profile"),
        ("--expert-profile config.json", "not an expert profile"),
        ("--save-expert-profile config.json", "is left as it is"),
        ("--save-expert-profile absent/uses.json", "cannot write"),
    ],
)
def test_bad_flags_are_refused_before_the_model_loads(flags, complaint, kvflash, tmp_path, monkeypatch):
    shutil.copy(f"{MODEL}/config.json", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("refimpl.app.serving.engine.load_model", None)
    status, _, err = kvflash(*GENERATE, *flags.split())
    assert status == 2 and complaint in err and err.count("\n") == 1


def test_auto_does_not_starve_the_pool_for_experts_that_are_cold_anyway(kvflash, tight):
    size = tight[0] - MemoryPlan(MODEL, 8 << 30, pool=512).pool_bytes
    plan = json.loads(
        kvflash("plan", MODEL, "--max-ctx", "2048", "--gpu-memory", f"{size}B", "--json", "--no-exact")[1]
    )
    assert "the experts cannot all fit" in plan["pool_arithmetic"][0]


def test_a_snapshot_that_needs_more_than_was_left_gets_a_warning(kvflash, card, tmp_path, caplog):
    for batch, warned in [(1, False), (100, True)]:
        path, chat = tmp_path / f"{batch}.kv", ["chat", MODEL, "--device", "cpu"]
        assert kvflash(*chat, "--pool", 512, "--batch", batch, stdin=f"/save {path}\n".encode())[0] == 0
        assert kvflash(*chat, "--load", path, "--gpu-memory", "4GiB")[0] == 0
        assert ("more than --gpu-memory left" in caplog.text) == warned
