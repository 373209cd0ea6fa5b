"""SentencePiece's merges, found with a trie, against trying each cut."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from refimpl.checkpoints.gguf.merges import all_cuts


@settings(max_examples=100)
@given(st.dictionaries(st.text("a▁🦙", max_size=4), st.booleans(), max_size=40))
def test_every_cut_into_two_tokens_is_a_merge(joinable):
    cuts = [(token[:cut], token[cut:]) for token in joinable if joinable[token] for cut in range(1, len(token))]
    found = all_cuts(np.array(list(joinable), object), np.array(list(joinable.values()), bool))
    assert found == [(head, tail) for head, tail in cuts if head in joinable and tail in joinable]
