"""Token importance: how much attention the drafter's last queries pay to each earlier token."""

import numpy as np

from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.models.model import Model
from refimpl.policies.drafter.attention_map import attention_map
from refimpl.policies.drafter.bridge import translate
from refimpl.policies.drafter.reader import QUERIES, Reader
from refimpl.sequence import Sequence
from refimpl.support.errors import KVFlashError

SMOOTHING = 13  # tokens: attention lands on a word, and the phrase around it is what is needed


def checked_drafter(drafter: object) -> Model:
    if not isinstance(drafter, Model):
        raise KVFlashError(f"a drafter is a model from load_model, not {drafter!r}")
    return drafter


def chunk_importance(
    reader: Reader, ids: list[int], tokenizer: Tokenizer | None, vocab_size: int, chunk: int
) -> np.ndarray:
    """For a target's ids, the mean importance of the drafter's tokens in each chunk: [N]. NaN if it has none."""
    chunks = -(-len(ids) // chunk)
    own_ids, owners = translate(ids, tokenizer, vocab_size, reader.sequence.model, chunk)
    if not own_ids:
        return np.full(chunks, np.nan)
    reader.read(own_ids)
    totals = np.bincount(owners, token_importance(reader.sequence), minlength=chunks)
    counts = np.bincount(owners, minlength=chunks)
    return np.divide(totals, counts, out=np.full(chunks, np.nan), where=counts > 0)


def token_importance(sequence: Sequence) -> np.ndarray:
    """The most attention that any head pays to each token, averaged over the last queries and smoothed: [S]."""
    recent = min(QUERIES, sequence.settings.recent, len(sequence.tokens))
    strongest = np.max([layer.max(axis=0) for layer in attention_map(sequence, recent, rope=False)], axis=0)  # [W, S]
    if not np.isfinite(strongest).all():  # scores of NaN would quietly amount to `lru`
        raise KVFlashError(f"the attention of the drafter {sequence.model.name} is not finite; try the KV format f32")
    smooth = _moving_mean(strongest.mean(axis=0, dtype=np.float64))
    return (smooth - smooth.mean()) / max(smooth.std(), 1e-12)


def _moving_mean(x: np.ndarray) -> np.ndarray:
    """Centred, and over fewer values at the two ends. [S] -> [S]."""
    window, centred = np.ones(SMOOTHING), slice(SMOOTHING // 2, SMOOTHING // 2 + len(x))
    return np.convolve(x, window)[centred] / np.convolve(np.ones(len(x)), window)[centred]
