"""Proposers read only what is new in a text, notice a rewind all the same, and may pad their vocabulary otherwise."""

import numpy as np
import pytest
from checkpoint_tools import copy_of, edit_tensors
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_checkpoints import tiny_model

from refimpl import Context, load_model, load_proposer


def looked_up(text, n):
    """What `ngram` should guess, by trying every earlier place."""
    for length in range(12, 2, -1):
        for end in range(len(text) - 1, length - 1, -1):
            if text[end - length : end] == text[-length:]:
                return (text[end:] * n)[: min(n, 2 ** (length - 3))]
    return []


@settings(max_examples=25)
@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 1), min_size=2, max_size=20)), max_size=5))
def test_ngram_guesses_from_the_text_as_it_is_now(steps):
    context, ngram = Context(tiny_model("llama"), None, max_ctx=256), load_proposer("ngram", tiny_model("llama"))
    context.feed([0, 1, 1, 0])
    mark = context.mark()
    for rewind, (*ids, seed) in steps:
        if rewind:
            context.rewind(mark)
        context.feed(ids)
        assert ngram.propose(context, seed, 6) == looked_up([*context.tokens, seed], 6)


class Watched(list):
    """Counts the items that are read."""

    read = 0

    def __getitem__(self, part):
        self.read += np.size(items := super().__getitem__(part))
        return items

    def __iter__(self):
        self.read += len(self)
        return super().__iter__()


@pytest.mark.parametrize("source", ["ngram", tiny_model("llama")], ids=["ngram", "model"])
def test_a_guess_reads_only_the_new_tokens(source):
    context, proposer = Context(tiny_model("llama")), load_proposer(source, tiny_model("llama"))
    context.feed([1, 2, 3] * 100)
    proposer.propose(context, 1, 2)
    context.feed([1, 2])
    context.sequence.tokens = text = Watched(context.sequence.tokens)
    assert proposer.propose(context, 3, 2) and text.read < 10


def test_a_small_model_notices_a_rewind_that_leaves_the_same_length_and_ending():
    context, proposer = Context(model := tiny_model("llama")), load_proposer(model, model)
    context.feed([1, 2])
    mark = context.mark()
    for middle in (3, 4):
        context.rewind(mark)
        context.feed([middle, 5, 6])
        fresh = load_proposer(model, model).probabilities(context, 7, 2)
        assert np.array_equal(proposer.probabilities(context, 7, 2), fresh)


@pytest.mark.parametrize("tree", [None, 6])
@pytest.mark.parametrize("order", [1, -1], ids=["padded target", "padded draft"])
def test_a_draft_may_have_other_padding(order, tree, tmp_path):
    folder = copy_of("qwen3", tmp_path, vocab_size=320)
    edit_tensors(
        folder, lambda old: old | {name: np.vstack([x, x[:48] / 2]) for name, x in old.items() if len(x) == 272}
    )
    target, draft = [load_model(folder), tiny_model("qwen3")][::order]
    plain, guessing = Context(target), Context(target, proposer=load_proposer(draft, target), gate=None, tree=tree)
    for context in (plain, guessing):
        context.feed([5, target.vocab_size - 1, *range(20)])
        list(context.generate(12, stop=[]))
    assert guessing.tokens == plain.tokens and guessing.stats.accepted
