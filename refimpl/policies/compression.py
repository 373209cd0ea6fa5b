"""Prompt compression: a drafter reads the prompt, and the target reads only the parts that matter to its ending.

This is lossy. A chunk that is paged out can come back, but text that is dropped here is gone.
"""

import math
from collections import defaultdict
from numbers import Real

import numpy as np

from refimpl.models.model import Model
from refimpl.policies.drafter.importance import checked_drafter, chunk_importance
from refimpl.policies.drafter.reader import QUERIES, Reader
from refimpl.sequence import settings_for
from refimpl.support.errors import KVFlashError, token_ids, whole_number

SPAN = 32  # tokens that are kept or dropped together
FIRST, LAST = 8, 24  # spans that are kept whatever their score: the instructions and the question
ENDING, PHRASE = 96, 4  # tokens: where a phrase of the ending occurs earlier, that place is kept too
DRAFTER_POOL = 4096  # slots


def compress_prompt(ids: list[int], model: Model, drafter: Model, ratio: float, *, keep: int = 0) -> list[int]:
    """About `ratio` of a prompt for `model`, in its order. It is more if the spans that must stay are more.

    The first `keep` tokens, such as a system prompt and tools, stay whole and do not count towards the ratio.
    """
    ids, ratio = token_ids(ids, model.vocab_size), checked_ratio(ratio)
    return compress_with(reader_for(drafter), ids, model, ratio, keep)


def reader_for(drafter: Model) -> Reader:
    return Reader(drafter, settings_for(checked_drafter(drafter), DRAFTER_POOL, kv=None, max_ctx=None))


def compress_with(reader: Reader, ids: list[int], model: Model, ratio: float, keep: int = 0) -> list[int]:
    """A reader that is used again skips the beginning that the prompts share."""
    whole = -(-whole_number("keep", keep, least=0) // SPAN)
    spans = -(-len(ids) // SPAN) - whole
    quota = max(1, math.floor(ratio * spans))
    if len(ids) <= QUERIES or quota >= spans:
        return ids
    scores = chunk_importance(reader, ids, model.tokenizer, model.vocab_size, SPAN)
    if np.isnan(scores).all():
        raise KVFlashError(
            f"the drafter {reader.sequence.model.name} could score no part of this prompt; do not compress it"
        )
    head, rest = ids[: whole * SPAN], ids[whole * SPAN :]
    kept = choose_spans(rest, scores[whole:], quota)
    return head + [id_ for position, id_ in enumerate(rest) if position // SPAN in kept]


def checked_ratio(ratio: object) -> float:
    if isinstance(ratio, bool) or not isinstance(ratio, Real) or not 0 < float(ratio) <= 1:
        raise KVFlashError(f"a compression ratio is the share to keep, above 0 and at most 1, not {ratio!r}")
    return float(ratio)


def choose_spans(ids: list[int], scores: np.ndarray, quota: int) -> set[int]:
    """The spans that must stay, and the best by `scores` [N] to fill the quota: one at least, the newer on a tie."""
    kept = _ends(len(ids), quota) | _echoes(ids)
    worst_first = np.argsort(np.where(np.isnan(scores), -np.inf, scores), kind="stable").tolist()
    others = [span for span in reversed(worst_first) if span not in kept]
    return kept | set(others[: max(1, quota - len(kept))])


def _ends(length: int, quota: int) -> set[int]:
    """The spans kept at both ends. A small quota keeps fewer, but always the first (BOS) and the last SPAN tokens."""
    spans, share = -(-length // SPAN), min(FIRST + LAST, quota - 1)
    first = share * FIRST // (FIRST + LAST)
    last_start = min(spans - (share - first), max(length - SPAN, 0) // SPAN)
    return {0, *range(first), *range(last_start, spans)}


def _echoes(ids: list[int]) -> set[int]:
    """The spans around each earlier use of a rare phrase that the ending repeats."""
    spans, ending = -(-len(ids) // SPAN), max(len(ids) - ENDING, 0)
    reach, rare = (8, 32) if spans >= 2048 else (4, 16) if spans >= 1024 else (2, 8)
    earlier = defaultdict(list)
    for start in range(ending - PHRASE + 1):
        earlier[tuple(ids[start : start + PHRASE])].append(start // SPAN)

    kept: set[int] = set()
    for start in range(ending, len(ids) - PHRASE + 1):
        if len(places := earlier[tuple(ids[start : start + PHRASE])]) <= rare:
            kept.update(*(range(max(span - reach, 0), min(span + reach + 1, spans)) for span in places))
    return kept
