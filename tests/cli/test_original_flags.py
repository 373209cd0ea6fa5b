"""The original engine's flags and environment variables."""

import json
import shutil

import pytest
from tiny_checkpoints import FIXTURES, tiny

from refimpl import KVFlashError
from refimpl.app.cli import original
from refimpl.app.cli.flags import engine_options
from refimpl.app.cli.main import make_parser
from refimpl.app.serving.engine import Engine


@pytest.fixture
def options(monkeypatch, tmp_path):
    monkeypatch.setattr(original, "INSTALLED_DRAFTERS", tmp_path / "installed")

    def parse(line, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return engine_options(make_parser().parse_args(line.split()))[0]

    return parse


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-ctx 32768 --kvflash auto", "--max-ctx 32768 --pool auto --no-exact"),
        ("--cache-type-k q8_0 --cache-type-v q8_0 --chunk 512", "--kv q8_0 --batch 8"),
        ("--draft d --ddtree --draft-swa 0", "--speculate d --tree 22"),
        ("--ddtree-budget 9 --ddtree", "--tree 9"),
        ("--prefill-compression always --prefill-keep-ratio 0.2", "--compress 0.2"),
        ("--prefill-keep-ratio 0.2", ""),
        ("--kv-cache-dir x --kv-cache-budget 4096", "--cache-dir x --cache-size 4GiB"),
    ],
)
@pytest.mark.parametrize("command", ["serve", "generate"])
def test_their_flags_mean_ours(options, command, theirs, ours):
    assert options(f"{command} m {theirs}") == options(f"{command} m {ours}")


@pytest.mark.parametrize("command", ["serve", "generate", "chat", "plan", "trace"])
def test_a_variable_counts_and_a_flag_beats_it(options, command):
    variables = {"DFLASH_KVFLASH": "1024", "DFLASH_KVFLASH_TAU": "9", "DFLASH_KVFLASH_MAX_POOL": "512"}
    variables |= {"DFLASH_KVFLASH_DRAFTER": "d", "DFLASH27B_KV_F16": "1", "DFLASH27B_KV_K": "q8_0"}
    same = "--kvflash 1024 --tau 9 --max-pool 512 --drafter d --kv q8_0"
    assert options(f"{command} m", **variables) == options(f"{command} m {same}")
    flags = f"{command} m --pool auto --tau 64 --max-pool 768 --policy lru --kv f32"
    assert options(flags, **variables, DFLASH_KVFLASH_POLICY="qk") == options(flags)


@pytest.mark.parametrize(
    ("setting", "old_prefix", "value", "other"),
    [
        ("KVFLASH", "DFLASH", "1024", "512"),
        ("KVFLASH_MAX_POOL", "DFLASH", "1024", "512"),
        ("KVFLASH_POLICY", "DFLASH", "qk", "lru"),
        ("KVFLASH_TAU", "DFLASH", "9", "8"),
        ("KVFLASH_DRAFTER", "DFLASH", "d", "e"),
        *((f"KV_{part}", "DFLASH27B", "q8_0", "f16") for part in "KV"),
        *((f"KV_{kind}", "DFLASH27B", "1", "0") for kind in ("F16", "Q4", "TQ3")),
    ],
)
def test_a_variable_has_two_names_and_the_new_one_wins(options, setting, old_prefix, value, other):
    new, old = f"LUCE_{setting}", f"{old_prefix}_{setting}"
    assert options("serve m", **{new: value, old: other}) == options("serve m", **{old: value}) != options("serve m")


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        ("", {"LUCE_DRAFT_SWA": "wide", "DFLASH27B_DRAFT_SWA": "9"}, "in the variable LUCE_DRAFT_SWA"),
        ("", {"DFLASH27B_DRAFT_SWA": "-1"}, "in the variable DFLASH27B_DRAFT_SWA"),
        ("", {"DFLASH_KVFLASH": "lots"}, "in the variable DFLASH_KVFLASH"),
        ("", {"DFLASH27B_KV_V": "q5_1"}, "DFLASH27B_KV_V asks for q5_1"),
        ("--cache-type-k q8_0 --cache-type-v q4_0", {}, "share one format"),
        ("--drafter auto --policy drafter", {}, "found no Qwen3-0.6B-BF16.gguf"),
    ],
)
def test_a_setting_that_cannot_be_met_is_named(options, flags, variables, words):
    with pytest.raises(KVFlashError, match=words):
        options(f"serve m {flags}", **variables)


def test_the_drafter_is_looked_for_beside_the_model_in_the_originals_order(options, kvflash, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    ask = ["generate", model, "--prompt", "Hi", "--max-tokens", 1, "--drafter", "auto", "--json"]
    _, out, err = kvflash(*ask)
    assert json.loads(out)["policy"] == "scan" and f"found no {original.DRAFTER_FILE} in {tmp_path}," in err
    for folder in ("installed", "draft", "drafter", ""):
        (tmp_path / folder).mkdir(exist_ok=True)
        found = shutil.copy(FIXTURES / "gguf" / "gemma3" / "model.gguf", tmp_path / folder / original.DRAFTER_FILE)
        assert options(f"serve {model} --drafter auto").drafter == str(found)
    _, out, err = kvflash(*ask)
    assert json.loads(out)["policy"] == "drafter" and f"--drafter auto found {found}" in err


def test_auto_compression_leaves_a_short_prompt_whole(kvflash):
    ask = ["generate", tiny("llama"), "--prompt", "A long story. " * 60, "--max-tokens", 0, "--drafter", tiny("llama")]
    runs = [kvflash(*ask, "--prefill-compression", "auto", "--prefill-threshold", n, "--json") for n in (9999, 99)]
    assert [json.loads(out)["dropped_tokens"] > 0 for _, out, _ in runs] == [False, True]


def test_draft_swa_is_the_drafts_window_and_not_its_context_cap(options, monkeypatch):
    line, asked = f"generate {tiny('llama')} --device cpu --draft ngram", []
    assert options(line, LUCE_DRAFT_SWA="11", DFLASH27B_DRAFT_SWA="9") == options(f"{line} --draft-swa 11")
    monkeypatch.setattr("refimpl.app.serving.engine.load_proposer", lambda *_, **given: asked.append(given) or "ngram")
    assert Engine(options(f"{line} --draft-swa 11"))._proposer and asked == [{"context_cap": 2048, "window": 11}]
