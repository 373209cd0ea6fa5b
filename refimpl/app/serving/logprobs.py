"""Log-probabilities, lined up with the text that a client is sent."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from refimpl.app.serving.events import Logprob, Piece, Text
from refimpl.app.serving.reply import Reply, Run
from refimpl.checkpoints.markers import untagged


def logprob_of(logits: np.ndarray, token: int, count: int, spell: Callable[[int], bytes]) -> Logprob:
    """With the `count` likeliest tokens, the best first. logits [V]."""
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    likeliest = sorted(np.argpartition(-logprobs, count)[:count].tolist(), key=lambda other: -logprobs[other])
    return Logprob(spell(token), float(logprobs[token]), [Logprob(spell(t), float(logprobs[t])) for t in likeliest])


def scored(text: str, logprobs: Sequence[Logprob]) -> Text:
    piece = Text(text)
    piece.logprobs = logprobs
    return piece


def with_logprobs(reply: Reply, written: dict[int, Logprob], every_token: bool) -> Iterator[Piece]:
    """The reply's pieces, with its text cut at the tokens' edges. `written` grows meanwhile, and is by position.

    A token that is partly in the text, as at a stop string, is trimmed to that part. With `every_token`, those with
    no text get an entry too, with an empty spelling.
    """
    run, shown = Run(0, "", []), ""

    def unspelled(before: float) -> list[Logprob]:
        skipped = [position for position in written if position < before] if every_token else []
        return [written.pop(position)._replace(spelling=b"") for position in skipped]

    def flush() -> Iterator[Text]:
        nonlocal shown
        if shown:
            entries = _trimmed([written.pop(at) for at in run.positions if at in written], shown.encode())
            yield scored(shown, unspelled(run.positions[0]) + entries)
        shown = ""

    for piece in reply:
        if not isinstance(piece, Text):
            yield from flush()
            yield piece
            continue
        at, stop = piece.span
        while at < stop:
            if at >= run.start + len(run.text):
                yield from flush()
                run = reply.runs[bisect_right(reply.runs, at, key=lambda each: each.start) - 1]
            shown += untagged(run.text[at - run.start : stop - run.start])
            if (at := min(stop, run.start + len(run.text))) == run.start + len(run.text):
                yield from flush()
    yield from flush()
    if not reply.stopped_at and (rest := unspelled(float("inf"))):
        yield scored("", rest)


def _trimmed(entries: list[Logprob], shown: bytes) -> list[Logprob]:
    """Tokens that are not valid UTF-8 cannot spell the text, and keep their own bytes."""
    if (start := b"".join(entry.spelling for entry in entries).find(shown)) < 0:
        return entries
    kept = []
    for entry in entries:
        if part := entry.spelling[max(start, 0) : max(start + len(shown), 0)]:
            kept.append(entry._replace(spelling=part))
        start -= len(entry.spelling)
    return kept
