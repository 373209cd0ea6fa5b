"""SentencePiece stores no merges. It joins whichever neighbours make the best token, so every cut of a token is one.

Trying Gemma's 1.5 million cuts one by one takes over a second, so here all tokens walk down a trie together.
"""

import numpy as np


def all_cuts(tokens: np.ndarray, joinable: np.ndarray) -> list[tuple[str, str]]:
    """Strings [V], bool [V] -> every way to cut a joinable token into two tokens, in the order of `tokens`."""
    letters = np.frombuffer("".join(tokens).encode("utf-32-le"), np.uint32)
    lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
    heads = _tokens_so_far(letters, lengths)
    tails = _tokens_so_far(letters[::-1], lengths[::-1])[::-1]
    owners = np.repeat(np.arange(len(tokens), dtype=np.int32), lengths)
    cuts = (owners[:-1] == owners[1:]) & joinable[owners[1:]] & (heads[:-1] >= 0) & (tails[1:] >= 0)
    return list(zip(tokens[heads[:-1][cuts]], tokens[::-1][tails[1:][cuts]], strict=True))


def _tokens_so_far(letters: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The tokens' letters end to end [N] -> for each, the token spelled by its own token up to there, or -1."""
    found, starts = np.full(len(letters), -1, np.int32), np.cumsum(lengths) - lengths
    walking, depth = np.flatnonzero(lengths), 0
    nodes = np.zeros(len(walking), np.int64)  # equal for tokens that have begun alike
    while len(walking) > 1:
        places, ending = starts[walking] + depth, lengths[walking] == depth + 1
        nodes = np.unique(nodes << 21 | letters[places], return_inverse=True)[1]  # a code point has 21 bits
        token_at = np.full(len(walking), -1, np.int32)
        token_at[nodes[ending]] = walking[ending]
        found[places] = token_at[nodes]
        walking, nodes, depth = walking[~ending], nodes[~ending], depth + 1
    return found
