"""A pool bounds memory and changes no answer. Only a policy that the user names trades answers for speed."""

import json
import time

import psutil
import pytest
from checkpoint_tools import copy_of
from scripted_model import talking_checkpoint
from scripts import EVENTFUL, Feed, Generate, assert_same_bits, play, random_ids
from tiny_checkpoints import SMOLLM, tiny, tiny_model

from refimpl import Context, KVFlashError, load_model, load_proposer
from refimpl.app.serving.sampling_defaults import sampling_for
from refimpl.bench.facts import story
from refimpl.cache.footprint import WORK_RESERVE, cache_bytes
from refimpl.decoding.speculation.proposers import pool_draft

POOL, SCRIPT = EVENTFUL
MODEL = tiny("qwen3_5")
ASK = ["generate", MODEL, "--prompt", "A long story. " * 50, "--max-tokens", 4, "--json", "--device", "cpu"]


@pytest.mark.parametrize(
    ("arguments", "pool", "exact", "policy"),
    [
        ({}, None, True, "lru"),
        ({"pool": 512}, 512, True, "lru"),
        ({"policy": "qk"}, 768, False, "qk"),
        ({"drafter": tiny_model("llama")}, 768, False, "drafter"),
        ({"pool": 512, "policy": "qk", "exact": True}, 512, True, "qk"),
        ({"exact": False}, 768, False, "scan"),
    ],
)
def test_what_a_context_gets(arguments, pool, exact, policy):
    context = Context(tiny_model("llama"), **arguments)
    assert (context.settings.pool, context.settings.exact, context.policy_name) == (pool, exact, policy)


@pytest.mark.parametrize(
    ("flags", "variables", "pool", "exact"),
    [
        ("", {}, None, True),
        ("--pool 512", {}, 512, True),
        ("--max-pool 512", {}, 512, True),
        ("--policy scan", {}, 2048, False),
        ("--no-exact", {}, 2048, False),
        ("--kvflash 512", {}, 512, False),
        ("--kvflash auto", {}, 2048, False),
        (f"--drafter {tiny('llama')}", {}, 2048, False),
        (f"--compress 1 --drafter {tiny('llama')}", {}, 2048, False),
        ("--pool 512 --policy qk --exact", {}, 512, True),
        ("", {"DFLASH_KVFLASH": "512"}, 512, False),
        ("--pool 768", {"DFLASH_KVFLASH": "512"}, 768, True),
        ("--pool 512", {"DFLASH_KVFLASH_POLICY": "lru"}, 512, False),
    ],
)
def test_what_a_command_gets(kvflash, monkeypatch, flags, variables, pool, exact):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    _, out, err = kvflash(*ASK, *flags.split())
    assert [json.loads(out)[key] for key in ("pool", "exact", "rounds")] == [pool, exact, 0]
    assert ("trades answers for speed" in err) != exact


def test_on_a_gpu_auto_is_the_full_cache_or_the_largest_pool(monkeypatch):
    model = tiny_model("qwen3_5")
    whole = cache_bytes(model.layout, Context(model).settings)

    def settings_in(room):
        monkeypatch.setattr(model.device, "free_memory", lambda: WORK_RESERVE + room)
        return Context(model).settings

    assert settings_in(whole).pool is None
    settings = settings_in(whole - 1)
    larger = Context(model, settings.pool + 64).settings
    assert settings.exact and cache_bytes(model.layout, settings) < whole <= cache_bytes(model.layout, larger)


def test_a_plan_caps_auto_only_under_a_policy(kvflash, tmp_path):
    folder = copy_of("llama", tmp_path)
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 1 << 22}
    (folder / "config.json").write_text(json.dumps(config))

    def plan(size, *flags):
        return json.loads(kvflash("plan", folder, "--gpu-memory", size, "--json", *flags)[1])

    tight = plan("1GiB")
    assert plan("80GiB")["pool"] is None and plan("1GiB", "--policy", "scan")["pool"] <= 16_384 < tight["pool"]
    assert tight["fits"] and tight["exact"]


def test_a_text_that_fits_the_pool_is_not_streamed_and_has_the_full_caches_bits(model, monkeypatch):
    pooled, full = (Context(model, **POOL | {"pool": pool}) for pool in (96, None))
    monkeypatch.setattr(pooled.sequence.cache.streamer, "attend", None)
    assert_same_bits(play(pooled, SCRIPT), play(full, SCRIPT))
    assert not pooled.stats.rounds


def test_a_full_cache_on_the_cpu_takes_memory_only_as_its_text_grows(tmp_path, monkeypatch):
    folder = copy_of("llama", tmp_path)
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 1 << 29}
    (folder / "config.json").write_text(json.dumps(config))
    model, before = load_model(folder), psutil.Process().memory_info().rss
    context = Context(model, chunk=4096)
    context.feed(random_ids(20))
    assert context.stats.pool_bytes > 200 << 30 and psutil.Process().memory_info().rss - before < 200 << 20
    monkeypatch.setattr("refimpl.paging.host_store.available_host_memory", lambda: 1000)
    with pytest.raises(KVFlashError, match="memory is free"):
        context.feed(random_ids(5000))
    assert len(context) == 20


def test_rewinding_makes_a_full_cache_touch_no_more_blocks(llama):
    context = Context(llama, None, chunk=4, max_ctx=400, batch=1)
    mark = context.mark()
    for seed in range(3):
        context.rewind(mark)
        context.feed(random_ids(10, seed))
    assert context.sequence.table.block_of == {0: 0, 1: 1, 2: 2}


def test_drafting_repeats_bit_for_bit_whatever_the_clock_says(hybrid, monkeypatch):
    runs = []
    for tick in (1e-9, 1e3):
        context = Context(hybrid, proposer=load_proposer("pool", hybrid), **POOL | {"tau": 64})
        context._gate.clock = lambda tick=tick: tick * time.perf_counter() ** 2
        runs.append((play(context, [Feed(200, 0), Generate(40)]), context.stats.rounds))
    assert_same_bits(runs[0][0], runs[1][0])
    assert runs[0][1] == runs[1][1] > 0


def test_a_round_is_longer_the_likelier_and_cheaper_its_guesses():
    lengths = [pool_draft.best_length(*case, most=5) for case in [(0.9, 1), (0.2, 0.3), (0.6, 0.2), (0.9, 0.02)]]
    assert lengths == [0, 0, 2, 5]


@pytest.mark.parametrize(
    ("asked", "given", "expected"),
    [
        ({}, {}, (0, None, 1, 1)),
        ({"temperature": 0.6, "top_k": 20}, {}, (0, None, 1, 1)),
        ({"do_sample": True}, {}, (1, None, 1, 1)),
        ({"repetition_penalty": 1.1}, {}, (0, None, 1, 1.1)),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9}, {"top_p": None}, (0.6, 20, 0.9, 1)),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 2, "top_k": 0}, (2, None, 1, 1)),
        ({"do_sample": True, "top_k": 20, "repetition_penalty": 1.1}, {"temperature": 0}, (0, None, 1, 1)),
    ],
)
def test_sampling_follows_the_checkpoint_where_the_user_is_silent(asked, given, expected):
    chosen = sampling_for(given, asked)
    assert tuple(chosen[name] for name in ("temperature", "top_k", "top_p", "repetition_penalty")) == expected


def test_a_command_samples_as_the_checkpoint_asks_and_the_library_does_not(kvflash, tmp_path):
    folder = talking_checkpoint(tmp_path / "model", generation={"do_sample": True, "temperature": 3.0, "top_k": 0})

    def tokens(*flags):
        ask = ["--raw", "--prompt", "Hi", "--max-tokens", 9, "--json", "--device", "cpu", "--seed", 1]
        return json.loads(kvflash("generate", folder, *ask, *flags)[1])["tokens"]

    (context := Context(model := load_model(folder))).feed(model.tokenizer.encode_raw("Hi"))
    assert tokens() == tokens("--temperature", 3) != tokens("--temperature", 0) == list(context.generate(9))


def test_a_named_policy_keeps_a_commands_system_prompt(kvflash):
    flags = [
        "--system",
        "Never ring the bell. " * 7,
        "--pool",
        768,
        "--prompt",
        "A long story. " * 80,
        "--policy",
        "lru",
    ]
    kept, lost = (json.loads(kvflash(*ASK, *flags, *more)[1])["resident_chunks"] for more in ([], ["--no-pin-system"]))
    assert kept[:3] == [0, 1, 2] and 1 not in lost


def test_compression_leaves_the_system_prompt_whole(kvflash):
    flags = ["--system", "Never ring the bell. " * 40, "--compress", 0.1, "--drafter", tiny("llama")]
    figures = json.loads(kvflash(*ASK, *flags)[1])
    assert figures["dropped_tokens"] > 300 and figures["prompt_tokens"] > 21 * 40


@pytest.mark.real_model
def test_the_real_model_answers_a_question_that_comes_first_from_any_pool(kvflash, device):
    parts = story()[:24]
    parts.insert(9, "The code of the north gate is 7431.")
    prompt = "What is the code of the north gate? It is somewhere in this story.\n\n" + "\n\n".join(parts)
    ask = ["generate", SMOLLM, "--prompt", prompt, "--max-tokens", 16, "--json", "--device", device, "--kv", "f32"]
    full, default, pooled = (json.loads(kvflash(*ask, *more)[1]) for more in (["--pool", "full"], [], ["--pool", 768]))
    assert full["tokens"] == default["tokens"] == pooled["tokens"] and pooled["page_outs"] > default["page_outs"] == 0
