"""Drafters whose tokenizers differ from the target's, on text whose characters span tokens and chunks."""

import copy
import random

import numpy as np
import pytest
import tokenizers
from scripts import Generate, assert_same_bits, ledger, play
from tiny_checkpoints import tiny_model
from tokenizers import decoders, models, pre_tokenizers

from refimpl import Context, KVFlashError
from refimpl.checkpoints.tokenizer_files import read_tokenizer
from refimpl.policies.compression import compress_prompt
from refimpl.policies.drafter.bridge import chunk_texts, translate

WORDS = ["the", "then", "cat", "🦜", "👩‍👩‍👧", "東京", "京都の猫", "naïve", "한국어"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=60))


@pytest.fixture(scope="module")
def by_bytes():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def by_pieces(tmp_path_factory):
    """As SentencePiece does it: whole words, a space mark that the first token drops, and bytes for the unknown."""
    pieces = ["▁", "▁the", "▁then", "▁cat", "▁東京", "京都", "の", "🦜", "▁na", "ve", "한"]
    vocabulary = [("<unk>", 0.0), *((piece, -1.0) for piece in pieces), *((f"<0x{b:02X}>", -9.0) for b in range(256))]
    tokenizer = tokenizers.Tokenizer(models.Unigram(vocabulary, unk_id=0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    folder = tmp_path_factory.mktemp("pieces")
    tokenizer.save(str(folder / "tokenizer.json"))
    model = copy.copy(tiny_model("qwen3_5"))
    model.tokenizer = read_tokenizer(folder, bos=tokenizer.token_to_id("<s>"))
    return model


@pytest.mark.parametrize("chunk", [1, 2, 5, 16])
def test_chunk_texts_join_to_the_text_with_no_broken_character(by_bytes, by_pieces, chunk):
    for tokenizer in (by_bytes.tokenizer, by_pieces.tokenizer):
        ids = tokenizer.encode(TEXT)
        texts = chunk_texts(ids, tokenizer, chunk)
        assert "".join(texts) == TEXT and len(texts) == -(-len(ids) // chunk)


@pytest.mark.parametrize("chunk", [3, 16])
def test_a_drafter_token_goes_to_the_chunk_that_holds_its_midpoint(by_bytes, by_pieces, chunk):
    ids = by_bytes.tokenizer.encode(TEXT)
    own, owners = translate(ids, by_bytes.tokenizer, by_bytes.vocab_size, by_pieces, chunk)
    _, spans = by_pieces.tokenizer.encode_with_spans(TEXT)
    last_bytes = [len(TEXT[: (start + stop) // 2 + 1].encode()) - 1 for start, stop in spans]
    assert own == by_pieces.tokenizer.encode_raw(TEXT) and len(own) < len(ids) * 0.7
    assert owners.tolist() == [byte // chunk for byte in last_bytes]


def test_the_other_way_each_chunk_gets_the_bytes_of_its_own_text(by_bytes, by_pieces):
    ids = by_pieces.tokenizer.encode("the 🦜 東京 京都の猫 cat")
    own, owners = translate(ids, by_pieces.tokenizer, by_pieces.vocab_size, by_bytes, chunk=4)
    texts = [by_bytes.tokenizer.decode(np.array(own)[owners == chunk].tolist()) for chunk in range(3)]
    assert texts == ["the 🦜 東京", " 京都の", "猫 cat"]


def test_a_change_of_mind_in_the_drafters_tokens_is_taken_back(by_bytes, by_pieces, tmp_path):
    """Fed a few bytes at a time, words and characters are cut, and their tokens change as the rest arrives."""
    ids, arguments = by_bytes.tokenizer.encode(TEXT), {"chunk": 4, "tail": 2, "tau": 3, "drafter": by_pieces}
    direct, stepwise = (Context(by_bytes, 28, "drafter", **arguments) for _ in range(2))
    direct.feed(ids[:158], lookahead=True)
    for start in range(0, 150, 10):
        stepwise.feed(ids[start : start + 10], lookahead=True)
    stepwise.feed(ids[150:158], lookahead=True)
    assert ledger(stepwise)["scores"] == ledger(direct)["scores"]
    assert 5 < np.isfinite(list(direct.scores.values())).sum() < len(direct.scores)  # some chunks hold no midpoint

    stepwise.save(tmp_path / "snapshot")
    loaded = Context.load(tmp_path / "snapshot", by_bytes, drafter=by_pieces)
    assert_same_bits(play(loaded, [Generate(20, 1.0)]), play(stepwise, [Generate(20, 1.0)]))  # bytes at random
    assert ledger(loaded) == ledger(stepwise)


def test_compression_crosses_the_bridge_too(by_bytes, by_pieces):
    ids = by_bytes.tokenizer.encode(TEXT + "An ending that repeats none of this." * 3)
    assert 0 < len(compress_prompt(ids, by_bytes, by_pieces, 0.3)) < len(ids)


def test_without_tokenizers_the_vocabularies_must_be_of_one_size(by_bytes):
    assert translate([5, 6, 7], None, by_bytes.vocab_size, by_bytes, 2)[0] == [5, 6, 7]
    with pytest.raises(KVFlashError, match=r"both need a tokenizer\.json"):
        translate([5, 6, 7], None, 1000, by_bytes, 2)
