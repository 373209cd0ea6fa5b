"""From a target's tokens to a drafter's, by way of the text, when their tokenizers differ."""

from itertools import pairwise

import numpy as np

from refimpl.checkpoints.markers import tagged_at
from refimpl.checkpoints.tokenizer import UNFINISHED, Tokenizer
from refimpl.models.model import Model
from refimpl.support.errors import KVFlashError, token_ids


def translate(
    ids: list[int], tokenizer: Tokenizer | None, vocab_size: int, drafter: Model, chunk: int
) -> tuple[list[int], np.ndarray]:
    """The target's ids in the drafter's vocabulary, and for each new id the target's chunk that it falls in: [S]."""
    unchanged = ids, np.arange(len(ids)) // chunk
    if tokenizer is None or drafter.tokenizer is None:
        if vocab_size != drafter.vocab_size:
            raise KVFlashError(
                f"the model has {vocab_size:,} token ids and the drafter {drafter.name} has {drafter.vocab_size:,}; "
                "to translate between them, both need a tokenizer.json"
            )
        return unchanged
    if tokenizer.fingerprint == drafter.tokenizer.fingerprint and max(ids) < drafter.vocab_size:
        return unchanged

    texts = chunk_texts(ids, tokenizer, chunk)
    text = "".join(texts)
    own_ids, spans = drafter.tokenizer.encode_with_spans(_tagged(text, ids, tokenizer))
    midpoints = [(start + stop) / 2 for start, stop in spans]
    ends = np.cumsum([len(text) for text in texts])
    return token_ids(own_ids, drafter.vocab_size), np.searchsorted(ends[:-1], midpoints, side="right")


def _tagged(text: str, ids: list[int], tokenizer: Tokenizer) -> str:
    """The text with the target's real special tokens tagged, so that one a user typed stays text for the drafter."""
    cuts = [index for index, id_ in enumerate(ids) if id_ in tokenizer.markers]
    offsets, done = [], 0
    for start, stop in pairwise([0, *cuts]):
        done += len(tokenizer.decode(ids[start:stop], special=True))
        offsets.append(done := max(text.find(tokenizer.markers[ids[stop]], done), done))
    return tagged_at(text, offsets)


def chunk_texts(ids: list[int], tokenizer: Tokenizer, chunk: int) -> list[str]:
    """The text of each chunk. A character whose bytes lie in two chunks goes whole to the later one.

    Encoding the text again would not do for finding these: a model may write tokens that its tokenizer would not.
    """

    def decode(start: int, stop: int) -> str:
        return tokenizer.decode(ids[start:stop], special=True)

    texts = []
    before = done = 0  # ids[before:done] is decoded along, as a leading space can depend on what precedes it
    for start in range(0, len(ids), chunk):
        stop = min(start + chunk, len(ids))
        if stop < len(ids):
            whole = (cut for cut in range(stop, start, -1) if not decode(done, cut).endswith(UNFINISHED))
            stop = next(whole, done)
        texts.append(decode(before, stop)[len(decode(before, done)) :])
        if stop > done:
            before, done = done, stop
    return texts
