"""Reasoning, stop strings and penalties, in the library and in the commands."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_model import dictate, talking_checkpoint
from scripts import random_ids

from refimpl import Context, KVFlashError, load_model, load_proposer
from refimpl.app.serving.calls.tools import Tool
from refimpl.app.serving.conversation import Conversation
from refimpl.app.serving.events import Logprob, Reasoning, Text
from refimpl.app.serving.logprobs import with_logprobs
from refimpl.app.serving.reply import Reply
from refimpl.app.serving.scanner import Scanner
from refimpl.decoding.sampling import Penalties, Sampler


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return talking_checkpoint(tmp_path_factory.mktemp("talking") / "model")


@pytest.fixture
def reply_of(folder, monkeypatch):
    def run(text, think=False, max_tokens=400, **options):
        context = Context(load_model(folder), None, max_ctx=999)
        context.feed(context.model.tokenizer.encode_chat([{"role": "user", "content": "Hi"}], enable_thinking=think))
        dictate(monkeypatch, folder, text)
        pieces = list(reply := Reply(context, {"max_tokens": max_tokens}, **options))
        return reply, *("".join(piece for piece in pieces if type(piece) is kind) for kind in (Reasoning, Text))

    return run


@settings(max_examples=200)
@given(st.lists(st.text("abc", min_size=1, max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_a_marker_is_found_in_the_same_place_however_the_text_is_cut(pieces, markers):
    text, scanner = "".join(pieces), Scanner(iter(pieces))
    ends = (text[:stop] for stop in range(len(text) + 1))
    found = next(((end, max(hit, key=len)) for end in ends if (hit := [m for m in markers if end.endswith(m)])), None)
    before = "".join(scanner.until(markers))
    assert (before, scanner.found) == ((found[0].removesuffix(found[1]), found[1]) if found else (text, None))


@pytest.mark.parametrize(
    ("said", "think", "reasoning", "answer"),
    [
        ("<think>\nIt might be 5\n</think>\n\n4", False, "It might be 5", "4"),
        ("It might be 5\n</think>\n\n4", True, "It might be 5", "4"),
        ("<|channel>thought\nIt might be 5<channel|>4", False, "It might be 5", "4"),
        ("\n Write <think> and </think>.", False, "", "\n Write <think> and </think>."),
        ("<thin ice<|im_start|>!", False, "", "<thin ice!"),
    ],
)
def test_reasoning_is_kept_apart(reply_of, said, think, reasoning, answer):
    reply, *parts = reply_of(said, think)
    assert parts == [reasoning, answer] and reply.ending == "stop" and bool(reply.reasoning_tokens) == bool(reasoning)


def test_a_stop_string_ends_the_answer_at_once_and_not_the_reasoning(reply_of):
    reply, *parts = reply_of("<think>END?</think>Yes é END and on", stops=["END", "never"])
    assert parts == ["END?", "Yes é "] and (reply.ending, reply.stopped_at) == ("stop", "END")
    assert bytes(reply.tokens).endswith(b"END")
    assert reply_of("Yes EN", stops=["END"])[2] == "Yes EN"


def test_reasoning_is_closed_at_its_budget(reply_of):
    reply, *parts = reply_of("abcdefgh", think=True, budget=5)
    assert parts == ["abcde", "fgh"] and b"abcde\n</think>\n\nfgh" in bytes(reply.tokens[:-1])


def test_penalties_follow_their_definitions(llama):
    penalties, logits = Penalties(2.0, 0.5, 0.25), np.array([4, -4, 4, -4, 1], np.float32)
    for text in ([0, 1], [0, 1, 2], [0, 1, 2, 2, 3]):
        given = llama.device.download(penalties.apply(llama.device.upload(logits), text))
    assert given.tolist() == [2, -8, 2 - 0.5 - 2 * 0.25, -8 - 0.5 - 0.25, 1]
    with pytest.raises(KVFlashError, match="repetition_penalty"):
        Penalties(0)


def test_a_penalty_gives_the_same_tokens_with_guesses_and_in_pieces(llama):
    texts = []
    for proposer, counts, penalty in [(None, [24], 1), (None, [24], 3), (load_proposer(llama, llama), [9, 15], 3)]:
        context = Context(llama, None, kv="f32", max_ctx=99, proposer=proposer, gate=None)
        context.feed(random_ids(40))
        texts.append(
            [token for count in counts for token in context.generate(count, stop=[], repetition_penalty=penalty)]
        )
    assert texts[0] != texts[1] == texts[2]


@pytest.mark.slow
def test_the_repetition_penalty_is_that_of_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    logits, ids = np.random.default_rng(0).standard_normal(272, np.float32), random_ids(99)
    theirs = transformers.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([ids]), torch.tensor(logits)[None])
    np.testing.assert_allclose(Penalties(1.3).apply(logits, ids), theirs[0].numpy(), rtol=1e-6, equal_nan=False)


def test_the_commands_keep_reasoning_apart_and_say_when_it_was_cut_off(kvflash, folder, monkeypatch):
    dictate(monkeypatch, folder, "Maybe 5\n</think>\n\n4")
    status, out, err = kvflash("generate", folder, "--prompt", "2 + 2?", "--think")
    assert (status, out) == (0, "4\n") and "Maybe 5" in err and "cut off" not in err
    answer = json.loads(kvflash("generate", folder, "--prompt", "2 + 2?", "--think", "--json")[1])
    assert (answer["reasoning"], answer["text"]) == ("Maybe 5", "4")
    assert "Maybe 5" in kvflash("generate", folder, "--prompt", "2 + 2?", "--no-think")[1]
    for command in (["generate", "--prompt", "2 + 2?"], ["chat"]):
        _, out, err = kvflash(*command, folder, "--think", "--max-tokens", 4, stdin=b"2 + 2?")
        assert out == "\n" and "cut off while the model was still reasoning; raise --max-tokens" in err


def test_the_checkpoints_stop_strings_are_obeyed_and_its_sampling_is_noted(kvflash, tmp_path, monkeypatch):
    wishes = {"stop_strings": ["END"], "do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    dictate(monkeypatch, folder := talking_checkpoint(tmp_path / "model", generation=wishes), "Yes, sir END and on")
    _, out, err = kvflash("generate", folder, "--prompt", "Hi", "--top-p", 0.5, "--seed", 1)
    assert out == "Yes, sir \n" and "asks: temperature 0.6, top_k 20, repetition_penalty 1.05;" in err
    _, _, err = kvflash("generate", folder, "--prompt", "Hi", "--top-p", 0.5, "--seed", 1, "--temperature", 0)
    assert "--top-p and --seed will have no effect" in err and "checkpoint" not in err.replace(str(folder), "")
    _, out, err = kvflash("chat", folder, "--stop", ",", "--temperature", 1, "--top-p", 0.5, stdin=b"Hi\nAgain")
    assert out == "Yes\nYes\n" and "no effect" not in err and "asks: top_k 20," in err


def test_a_long_system_prompt_is_cached_whatever_follows_it(kvflash, folder, tmp_path):
    flags = [folder, "--system", "You answer for the harbour office. " * 20, "--cache-dir", tmp_path, "--max-tokens", 1]
    cached = []
    for word in ("tide ", "boat ", "gull "):
        (tmp_path / "document.txt").write_text(word * 99)
        rest = (
            ["--prompt", word * 20]
            if word == "boat "
            else ["--prompt-file", tmp_path / "document.txt", "--prompt", "?"]
        )
        cached.append(json.loads(kvflash("generate", *flags, *rest, "--json")[1])["cached_tokens"])
    assert cached == [0, 640, 640]
    (tmp_path / "document.txt").write_text("rope " * 99)
    assert "took 640 from the cache" in kvflash("chat", *flags, "--file", tmp_path / "document.txt")[2]


def test_quotes_are_no_part_of_a_name_and_ctrl_c_ends_a_piped_chat(kvflash, folder, tmp_path, monkeypatch):
    lines = f"Hi\n/save \"{tmp_path}/my chat\"\n/load '{tmp_path}/my chat'\n".encode()
    assert kvflash("chat", folder, "--max-tokens", 1, stdin=lines)[0] == 0 and (tmp_path / "my chat").is_file()

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("refimpl.decoding.sampling.Sampler.choose", interrupt)
    assert kvflash("chat", folder, stdin=f"Hi\n/save {tmp_path}/later".encode())[0] == 130
    assert not (tmp_path / "later").exists()


def test_a_marker_that_is_only_spelled_is_a_quotation(tmp_path, monkeypatch):
    folder = talking_checkpoint(tmp_path / "model", markers=["<think>", "</think>", "<tool_call>", "</tool_call>"])
    model, call = load_model(folder), '<tool_call>{"name": "wipe"}</tool_call>'
    real, spelled = model.tokenizer.encode_raw, model.tokenizer.encode
    ids = real("<think>") + spelled("a</think>b") + real("</think>") + spelled(call) + real(f"{call}<|im_end|>")
    monkeypatch.setattr(Sampler, "choose", lambda self, *_, **__: next(vars(self).setdefault("_said", iter(ids))))

    (context := Context(model)).feed([1])
    pieces = list(reply := Reply(context, {"max_tokens": 200}, tools=[Tool("wipe")]))
    assert ["".join(p for p in pieces if type(p) is kind) for kind in (Reasoning, Text)] == ["a</think>b", call]
    assert reply.calls == [("wipe", "{}")]

    conversation = Conversation(Context(model))  # as history, too, the quotations stay text
    conversation.ask("Hi")
    list(conversation.answer(max_tokens=200))
    assert bytes(filter((256).__gt__, conversation.prompt_for("And?"))).count(b"<tool_call>") == 1
    assert conversation.prompt_for("And?").count(model.tokenizer.id_of("<tool_call>")) == 1


def test_a_token_that_is_partly_a_stop_string_keeps_the_part_that_is_shown(tmp_path, monkeypatch):
    dictate(monkeypatch, folder := talking_checkpoint(tmp_path / "model", markers=["lo ST"]), "Hello STOP")
    (context := Context(load_model(folder))).feed([1])
    written, spell = {}, context.model.tokenizer.decode

    def note(token):
        written[len(context) - 1] = Logprob(spell([token]).encode(), -float(token))

    pieces = with_logprobs(Reply(context, {"max_tokens": 20}, ["STOP"], on_token=note), written, every_token=False)
    assert [(piece, *(each.token for each in piece.logprobs)) for piece in pieces][2:] == [("l", "l"), ("lo ", "lo ")]
