"""Our own traces are valid, say what happened, and change nothing."""

import json
import shutil
from collections import Counter

import pytest
from hypothesis import given
from scripts import Feed, Generate, assert_same_bits, play, policies, pools_and_scripts
from tiny_checkpoints import tiny, tiny_model
from trace_tools import SAMPLE, read

from refimpl import Context, KVFlashError
from refimpl.conformance import BrokenRule, check_trace, tracing

SMALL = {"pool": 24, "chunk": 4, "tail": 2, "tau": 5, "max_ctx": 256, "exact": False}
PROMPT = ["--prompt", "Zoë counted 12 swans — “twelve!” " * 30, "--device", "cpu", "--max-tokens", 20, "--tau", 8]


@given(pools_and_scripts(), policies)
def test_a_trace_is_valid_and_changes_no_bit(hybrid, tmp_path, case, policy):
    (pool, script), path = case, tmp_path / "trace"
    expected, context = play(Context(hybrid, policy=policy, **pool), script), Context(hybrid, policy=policy, **pool)
    with tracing(context, path, digests=True):
        assert_same_bits(play(context, script), expected)
    counts, stats = Counter(line.get("event") for line in read(path)), context.stats
    assert check_trace(path) == counts.total() - 1
    again = counts["reselect"] - stats.reselects  # a long question applies its scores again
    assert again == 0 or (again > 0 and context.settings.max_lookahead > 32)
    assert counts["restore"] or (counts["page_out"], counts["page_in"]) == (stats.page_outs, stats.page_ins)


def test_it_can_begin_late_and_cover_a_far_rewind_a_reset_and_a_failure(llama, tmp_path):
    context = Context(llama, **SMALL)
    play(context, [Feed(40, 0, lookahead=True)])
    with pytest.raises(ZeroDivisionError), tracing(context, tmp_path / "trace", digests=True):
        mark = context.mark()
        play(context, [Generate(20)])
        context.rewind(mark)
        play(context, [Generate(20)])
        context.reset()
        play(context, [Feed(40, 1, lookahead=True)])
        raise ZeroDivisionError
    assert check_trace(tmp_path / "trace") > 100


def test_digests_show_a_chunk_that_the_host_spoiled(tmp_path):
    context = Context(tiny_model("llama"), **SMALL)
    with tracing(context, tmp_path / "trace", digests=True):
        play(context, [Feed(40, 0)])
        context.sequence.pager.host[1][0] ^= 1
        context.pin(4, 5)
    with pytest.raises(BrokenRule, match="round-trip"):
        check_trace(tmp_path / "trace")


def test_a_full_disk_is_named_at_the_end_and_the_context_is_whole():
    context, script = Context(tiny_model("llama"), **SMALL), [Feed(40, 0), Generate(150)]
    with pytest.raises(KVFlashError, match="cannot write /dev/full"), tracing(context, "/dev/full"):
        logits = play(context, script)
    assert_same_bits(logits, play(Context(tiny_model("llama"), **SMALL), script))


@pytest.mark.parametrize(
    "flags",
    [
        ["--pool", 512, "--pin", "70:80", "--speculate", "ngram", "--gate", "none", "--kv", "q8_0"],
        ["--pool", 512, "--batch", 12, "--policy", "qk"],
        ["--pool", "full", "--pin", "0:9"],
    ],
)
def test_the_command_answers_as_generate_does(kvflash, tmp_path, flags):
    arguments, path = [tiny("qwen3_5"), *PROMPT, *flags, "--json"], tmp_path / "run.jsonl"
    plain = json.loads(kvflash("generate", *arguments)[1])
    for _ in ("cold", "from the prefix cache"):
        status, out, _ = kvflash("trace", *arguments, "--out", path, "--digests", "--cache-dir", tmp_path / "cache")
        assert status == 0 and json.loads(out)["tokens"] == plain["tokens"]
        assert kvflash("check", path)[0] == 0
        assert PROMPT[1] in "".join(line.get("text", "") for line in read(path))
    assert path.stat().st_mode & 0o077 == 0


def test_where_the_page_goes(kvflash, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = ["trace", tiny("llama"), "--prompt", "A secret.", "--raw", "--max-tokens", 1]
    assert kvflash(*run, "--out", "a.jsonl", "--html", "--no-text")[0] == kvflash(*run, "--html", "b.html")[0] == 0
    assert kvflash(*run, "--html", "--out", "c.html")[0] == kvflash("trace", "a.jsonl", "--html", "d.html")[0] == 0
    pages = {path.name: path.read_text(encoding="utf-8") for path in tmp_path.glob("*.html")}
    assert sorted(pages) == ["a.html", "b.html", "c.html", "d.html"] and len([*tmp_path.iterdir()]) == 5
    assert [name for name in sorted(pages) if "A secret." in pages[name]] == ["b.html", "c.html"]


def test_bad_input_overwrites_nothing(kvflash, tmp_path):
    (kept := tmp_path / "kept.jsonl").write_bytes(SAMPLE.read_bytes())
    copied = shutil.copytree(tiny("llama"), tmp_path / "model")
    for arguments, words in [
        ([tiny("llama"), "--prompt", "Hi"], "say where"),
        ([tiny("llama"), "--raw", "--prompt", "", "--out", kept], "empty"),
        ([tiny("llama"), "--prompt-file", kept, "--out", kept], "is an input"),
        ([tiny("llama"), "--prompt", "Hi", "--out", tmp_path / "no" / "trace"], "cannot write"),
        ([kept, "--html", kept], "a trace's name"),
        ([kept], "--html"),
        ([SAMPLE, "--html", "--out", kept], "a trace's name"),
        ([copied, "--prompt", "Hi", "--out", copied / "config.json"], "is not a trace"),
        ([tmp_path / "none.jsonl", "--html"], "cannot read the trace"),
    ]:
        status, _, err = kvflash("trace", *arguments)
        assert status == 2 and words in err and kept.read_bytes() == SAMPLE.read_bytes()


def test_a_crashed_engines_trace_is_drawn_in_private_and_without_its_text(kvflash, tmp_path):
    header, *lines = SAMPLE.read_text(encoding="utf-8").splitlines()
    (tmp_path / "trace").write_text("\n".join([header, *lines[1:], '{"event": "op']))
    (page := tmp_path / "page.html").touch(0o644)
    for flags, shown in [([], True), (["--no-text"], False)]:
        assert kvflash("trace", tmp_path / "trace", "--html", page, *flags)[0] == 1
        assert ('"The "' in page.read_text(encoding="utf-8")) == shown and page.stat().st_mode & 0o077 == 0
