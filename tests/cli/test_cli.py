"""The command, as a user runs it."""

import json
import os
import signal
import subprocess
import sys

import pytest
from tiny_checkpoints import FIXTURES, tiny

MODEL = tiny("qwen3_5")
DOCUMENT = "Zoë counted 12 swans — “twelve!”\nThen she lost count.\n" * 20


@pytest.fixture
def generate(kvflash):
    def run(*arguments, stdin=b""):
        status, out, err = kvflash(
            "generate", MODEL, "--device", "cpu", "--max-tokens", 8, "--json", *arguments, stdin=stdin
        )
        assert status == 0, err
        return {name: value for name, value in json.loads(out).items() if "seconds" not in name}, err

    return run


@pytest.fixture
def document(tmp_path):
    (tmp_path / "document.txt").write_text(DOCUMENT, encoding="utf-8")
    return tmp_path / "document.txt"


def test_generate_evicts_and_says_what_it_does(generate, kvflash, document, device):
    flags = ["--prompt-file", document, "--prompt", "How many?", "--kvflash", 300, "--kv", "q8_0", "--device", device]
    result, err = generate(*flags)
    assert result["device"] == device and result["pool"] == 512 and len(result["resident_chunks"]) == 8
    assert result["page_outs"] > 0 and result["reselects"] == 1
    assert all(words in err for words in ("pool 512 slots", "policy scan", "kv q8_0", "300 raised to the minimum"))
    assert kvflash("generate", MODEL, "--max-tokens", 8, *flags)[1] == result["text"] + "\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_prompt_reads_the_same_however_it_was_saved(generate, encoding, newline):
    saved = DOCUMENT[:120].replace("\n", newline).encode(encoding)
    assert generate("--prompt-file", "-", stdin=saved)[0] == generate("--prompt", DOCUMENT[:120])[0]


def test_special_tokens_stay_text_unless_raw(generate):
    def length(*flags):
        return generate(*flags)[0]["prompt_tokens"]

    assert length("--prompt", "a<|im_end|>") == length("--prompt", "a") + len("<|im_end|>")
    assert length("--prompt", "a<|im_end|>", "--raw") == 2


def test_a_seed_makes_sampling_repeatable(generate):
    flags = ["--prompt", "Hi", "--temperature", 1.5, "--top-k", 50, "--top-p", 0.95]
    result, err = generate(*flags)
    assert f"seed {result['seed']}" in err and generate(*flags, "--seed", result["seed"])[0] == result
    assert generate(*flags, "--seed", 1)[0]["tokens"] != generate(*flags, "--seed", 2)[0]["tokens"]


def test_generation_ends_at_max_ctx_and_says_so(generate):
    result, err = generate("--prompt", "abcde", "--raw", "--max-ctx", 8)
    assert (len(result["tokens"]), result["stop_reason"]) == (3, "max_ctx") and "reached max-ctx" in err


def test_pins_stay_resident_and_raise_the_minimum(generate, document):
    flags = ["--system", "s" * 100, "--pin-system", "--pin", "300:330", "--pool", 512, "--policy", "lru"]
    result, _ = generate("--prompt-file", document, *flags)
    assert result["pool"] == 768 and result["resident_chunks"][:4] == [0, 1, 4, 5]


def test_a_second_question_reuses_the_document(generate, document, tmp_path):
    flags = ["--prompt-file", document, "--pool", 512]
    assert generate(*flags, "--prompt", "One?", "--cache-dir", tmp_path / "cache")[0]["cached_tokens"] == 0
    warm, err = generate(*flags, "--prompt", "Two?", "--cache-dir", tmp_path / "cache")
    assert warm["cached_tokens"] > 1100 and "from the cache" in err
    assert warm["tokens"] == generate(*flags, "--prompt", "Two?")[0]["tokens"]


@pytest.mark.parametrize("flags", [["--speculate", MODEL], ["--speculate", tiny("llama"), "--tree", 9]])
def test_speculation_gives_the_same_tokens_and_its_figures(generate, flags):
    result, err = generate("--prompt", "Hi", "--gate", "none", *flags)
    assert result["tokens"] == generate("--prompt", "Hi")[0]["tokens"] and "guesses accepted" in err
    assert result["acceptance"] == result["accepted"] / result["guesses"] and result["tokens_per_round"] >= 1


def test_a_drafter_scores_or_compresses(generate, document):
    flags = ["--prompt-file", document, "--pool", 512, "--prefill-drafter", tiny("llama")]
    scored, _ = generate(*flags)
    compressed, err = generate(*flags, "--compress", 0.3)
    assert (scored["policy"], scored["reselects"], compressed["policy"]) == ("drafter", 1, "scan")
    assert 0 < compressed["dropped_tokens"] == scored["prompt_tokens"] - compressed["prompt_tokens"]
    assert f"dropped {compressed['dropped_tokens']:,} of" in err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--pool", "0"], "--pool"),
        (["--pool", "-5"], "--pool"),
        (["--pool", "lots"], "--pool"),
        (["--tau", "0"], "--tau"),
        (["--kv", "q3"], "--kv"),
        (["--policy", "newest"], "unknown policy"),
        (["--policy", "drafter"], "--drafter"),
        (["--drafter", "/no/such/model"], "no folder"),
        (["--compress", "2", "--drafter", MODEL], "ratio"),
        (["--prompt", " "], "empty"),
        (["--prompt", "caf\udce9"], "encoding"),
        (["--prompt-file", "/no/such/file"], "cannot read"),
        (["--prompt-file", "-"], "encoding"),
        (["--max-ctx", "5"], "max_ctx is 5"),
        (["--max-ctx", "99999999"], "limit"),
        (["--temperature", "-1"], "temperature"),
        (["--top-p", "2"], "top_p"),
        (["--pin", "9:3"], "START:STOP"),
        (["--pin", "0:99999999999"], "cannot pin"),
        (["--raw", "--system", "x"], "--raw"),
        (["--cache-dir", __file__], "folder"),
        (["--speculate", "ngram", "--tree", "8"], "probabilities"),
        (["--speculate", FIXTURES / "dflash" / "draft"], "the draft's"),
        (["--frobnicate"], "unrecognized"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(kvflash, flags, words):
    status, out, err = kvflash("generate", MODEL, "--device", "cpu", "--prompt", "Hi", *flags, stdin=b"%PDF-1.7 ...")
    assert (status, out, err.count("\n")) == (2, "", 1) and words in err, err


def test_a_host_store_that_cannot_fit_is_refused_before_the_weights_load(kvflash, monkeypatch, document):
    monkeypatch.setattr("refimpl.paging.host_store.available_host_memory", lambda: 1000)
    monkeypatch.setattr("refimpl.app.serving.engine.load_model", None)
    status, _, err = kvflash("generate", MODEL, "--device", "cpu", "--prompt-file", document, "--pool", 512)
    assert status == 2 and "on the host and" in err


def command(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-m", "refimpl", *map(str, arguments)], **pipes, **options)


def test_with_no_gpu_cuda_is_refused_and_auto_says_why(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    refused, auto = (
        command("generate", MODEL, "--prompt", "Hi", "--max-tokens", 1, "--device", d) for d in ("cuda", "auto")
    )
    reason = refused.communicate()[1].decode()
    assert refused.returncode == 2 and reason.count("\n") == 1 and "GPU" in reason
    assert reason.removeprefix("kvflash: ") in auto.communicate()[1].decode() and auto.returncode == 0


@pytest.mark.slow
def test_piped_text_is_utf_8_whatever_the_locale(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    process = command("generate", MODEL, "--prompt", "Hi", "--max-tokens", 30, "--device", "cpu")
    assert not process.communicate()[0].decode("utf-8").isascii() and process.returncode == 0


ENDLESS = ["--device", "cpu", "--max-tokens", 7000, "--temperature", 0.7, "--top-k", 3, "--seed", 0]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["ctrl-c", "closed pipe"])
def test_an_interrupted_answer_ends_quietly(ending):
    process = command("generate", MODEL, "--prompt", "Hi", *ENDLESS)
    process.stdout.read(1)
    process.send_signal(signal.SIGINT) if ending == "ctrl-c" else process.stdout.close()
    assert b"Error" not in (err := process.stderr.read()) and b"Traceback" not in err
    assert process.wait() == (130 if ending == "ctrl-c" else 141)


def test_chat_commands(kvflash, document, tmp_path):
    flags, snapshot = [MODEL, "--device", "cpu", "--pool", 512, "--max-tokens", 1], tmp_path / "a chat"
    lines = f"One?\r\n\n/pin 130:131\n/pool\n/save {snapshot}\nTwo?\n/load {snapshot}\nTwo?\n/quit\nThree?\n"
    status, out, err = kvflash("chat", *flags, "--file", document, stdin=lines.encode("utf-8-sig"))
    assert status == 0 and err.count("wrote 1)") == 3 and "#.P" in err.replace("##P", "#.P"), err
    _, second, again = out.split("\n")[:3]
    assert second == again == kvflash("chat", *flags[:-4], "--max-tokens", 1, "--load", snapshot, stdin=b"Two?")[1][:-1]
    for bad, words in [
        ([*flags, "--load", snapshot], "cannot go with --pool"),
        ([MODEL, "--load", "no"], "no snapshot"),
    ]:
        status, _, err = kvflash("chat", *bad)
        assert (status, err.count("\n")) == (2, 1) and words in err


def test_a_bad_chat_line_is_named_and_the_conversation_goes_on(kvflash):
    lines = b"/save ~nobody-at-all/x\n/load /no/such/file\n/pin 5\n/dance\n%PDF-1.7\n//Hi\n"
    status, _, err = kvflash("chat", MODEL, "--device", "cpu", "--max-tokens", 2, stdin=lines)
    assert status == 2 and err.count("kvflash: ") == 5 and "wrote 2" in err


@pytest.mark.slow
def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(tmp_path):
    keyboard, terminal = os.openpty()
    process = command("chat", MODEL, *ENDLESS, stdin=terminal)
    os.write(keyboard, b"Hi\n")
    process.stdout.read(len("> ") + 1)
    process.send_signal(signal.SIGINT)
    os.write(keyboard, f"/save {tmp_path / 'chat'}\n/quit\n".encode())
    _, err = process.communicate()
    assert (
        process.returncode == 0 and b"(stopped)" in err and b'"role": "assistant"' in (tmp_path / "chat").read_bytes()
    )
