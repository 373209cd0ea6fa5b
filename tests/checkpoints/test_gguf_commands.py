"""The commands, given a GGUF file."""

import json
import shutil

import pytest
from gguf_tools import contents, golden

MODEL = golden("qwen35moe_quant")
PROMPT = ["--prompt", "The ship came in. " * 40, "--max-tokens", 12, "--pool", 512]


@pytest.fixture
def run(kvflash, device):
    def succeeding(*arguments, **options):
        status, out, err = kvflash(*arguments, "--device", device, **options)
        assert status == 0, err
        return out

    return succeeding


def test_plan_counts_the_bytes_in_the_file(kvflash):
    plan = json.loads(kvflash("plan", MODEL, "--gpu-memory", "24GiB", "--json")[1])
    sizes = {name: len(data) for name, (_, _, data) in contents(MODEL)[1].items()}
    assert plan["weight_bytes"] == sum(sizes.values())
    assert plan["experts"]["bytes_each"] == sum(size for name, size in sizes.items() if "_exps" in name) // 6


def test_generate_with_a_drafter_and_a_proposer(run):
    model = golden("qwen2_split")
    plain = run("generate", model, *PROMPT, "--kv", "f32")
    assert plain.strip()
    assert run("generate", model, *PROMPT, "--kv", "f32", "--speculate", model, "--gate", "none") == plain
    assert run("generate", model, *PROMPT, "--drafter", golden("llama_quant")).strip()


def test_chat(run):
    assert run("chat", MODEL, "--max-tokens", 4, "--pool", 512, stdin=b"Hello\nAgain\n").strip()


def test_trace_tells_a_model_from_a_trace(run, kvflash, tmp_path):
    run("trace", golden("gemma3"), *PROMPT, "--out", tmp_path / "trace")
    assert kvflash("trace", tmp_path / "trace", "--html")[0] == 0 and (tmp_path / "trace.html").exists()


def test_trace_overwrites_no_part_of_a_model(kvflash, tmp_path):
    first, second, _ = sorted(shutil.copytree(golden("qwen2_split").parent, tmp_path / "split").glob("*.gguf"))
    for models in ([first], [MODEL, "--drafter", first]):
        status, _, err = kvflash("trace", *models, *PROMPT, "--out", second)
        assert status == 2 and "is not a trace" in err
