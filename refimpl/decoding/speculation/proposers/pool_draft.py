"""In exact mode a pass waits for the absent chunks, whatever its tokens. So the pool guesses, and one pass verifies."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from refimpl.cache.shares import MOST_QUERIES
from refimpl.checkpoints.tokenizer import shared_length
from refimpl.decoding.sampling import Penalties, Sampler
from refimpl.decoding.speculation.proposers.proposer import ContextView, Proposer
from refimpl.decoding.speculation.token_tree import TokenTree
from refimpl.ops.types import Array
from refimpl.sequence import Sequence

LINK_SLOWDOWN = 40  # a byte takes about this many times as long to cross to a GPU as a step takes to read it there
DEAREST_STEP = 0.6  # of a pass; even good guesses gain little beyond that
FADING = 0.9  # of the counts of right and wrong guesses, at each round
SMALL_TREE = 8  # nodes. Trees have only two sizes, as on a GPU each size is recorded as a graph of its own


def cost_in_passes(step_bytes: int, absent_bytes: int) -> float:
    """A draft step's time over a streamed pass's. Both read the weights and the pool; a pass also awaits the link."""
    return step_bytes / max(step_bytes, LINK_SLOWDOWN * absent_bytes)


def step_cost(sequence: Sequence) -> float:
    resident, block_bytes = len(sequence.table.block_of), sequence.pager.pool.block_bytes
    absent = sequence.table.chunks - resident
    return cost_in_passes(sequence.model.step_bytes + resident * block_bytes, absent * block_bytes)


def drafts_can_pay(sequence: Sequence) -> bool:
    return sequence.cache.streams and step_cost(sequence) <= DEAREST_STEP


def speed_up(acceptance: float, step_cost: float, guesses: int) -> float:
    """A round's expected tokens, 1 + p + ... + p^guesses, over its time in passes."""
    return (1 - acceptance ** (guesses + 1)) / (1 - acceptance) / (1 + guesses * step_cost)


def best_length(acceptance: float, step_cost: float, most: int) -> int:
    return max(range(most + 1), key=lambda guesses: speed_up(acceptance, step_cost, guesses))


@dataclass
class Request:
    """One call of `generate`, and how its drafts have fared. It starts afresh, as it would after a snapshot."""

    sampler: Sampler = field(default_factory=Sampler)
    penalties: Penalties = field(default_factory=Penalties)
    right: float = 0.0
    wrong: float = 0.0
    start: int = 0  # the position of the last round's first guess
    guesses: list[int] = field(default_factory=list)

    def acceptance(self, outcome: list[int]) -> float:
        """The chance that a guess is right, given the tokens from `start` on. With no news it drifts back to 0.9."""
        right = shared_length(self.guesses, outcome)
        self.right = FADING * self.right + right
        self.wrong = FADING * self.wrong + (right < len(self.guesses))
        return (self.right + 4.5) / (self.right + self.wrong + 5)


class PoolDraft(Proposer):
    """The model as its own proposer, reading the resident chunks alone. Verifying then writes the true rows.

    A round's length follows from bytes and from the recent acceptance, never from a clock, so runs repeat.
    """

    max_guesses = 24  # in a row
    self_limiting = True  # so it needs no gate

    def __init__(self) -> None:
        self._requests: WeakKeyDictionary[Sequence, Request] = WeakKeyDictionary()

    def begin(self, sequence: Sequence, sampler: Sampler, penalties: Penalties) -> None:
        self._requests[sequence] = Request(sampler, penalties)

    def propose(self, context: ContextView, root: int, n: int) -> list[int]:
        return self._draft(context.sequence, root, n)[0]

    def propose_tree(self, context: ContextView, root: int, n: int) -> TokenTree:
        """A chain of up to n guesses, with the runners-up as leaves where the draft was least sure."""
        guesses, scores = self._draft(context.sequence, root, n)
        tree = TokenTree.chain([root, *guesses])
        if guesses:
            nodes = SMALL_TREE if 2 * len(guesses) <= SMALL_TREE else MOST_QUERIES
            for depth, token in _closest_seconds(context.sequence, np.stack(scores), nodes - len(tree.tokens)):
                tree.tokens.append(token)
                tree.parents.append(depth)
        return tree

    def _draft(self, sequence: Sequence, root: int, most: int) -> tuple[list[int], list[Array]]:
        """The guesses, and the sampler's scores [V] that chose each. Those have the noise that the target will get."""
        request, chain, scores = self._requests.setdefault(sequence, Request()), [root], []
        acceptance = request.acceptance([*sequence.tokens[request.start :], root] if request.guesses else [])
        most = min(most, sequence.settings.recent) if drafts_can_pay(sequence) else 0
        if length := best_length(acceptance, step_cost(sequence), most):
            penalties = request.penalties.fork()
            with sequence.tentatively(length), sequence.cache.resident_only():
                for _ in range(length):
                    sequence.run(chain[-1:])
                    logits = penalties.apply(sequence.logits, sequence.tokens)
                    scores.append(request.sampler.scores(logits, position=len(sequence.tokens)))
                    chain.append(int(scores[-1].argmax()))
        request.start, request.guesses = len(sequence.tokens) + 1, chain[1:]
        return chain[1:], scores


def _closest_seconds(sequence: Sequence, scores: Array, count: int) -> list[tuple[int, int]]:
    """The depths and tokens of the `count` scores [depths, V] that lost by least. `scores` is overwritten."""
    depths, tokens, tops = sequence.device.upload(np.arange(len(scores))), [], []
    for _ in range(2 + count // len(scores)):
        tokens.append(scores.argmax(axis=1))
        tops.append(scores[depths, tokens[-1]])
        scores[depths, tokens[-1]] = -np.inf
    ranked, top = (sequence.device.download(np.stack(each)) for each in (tokens, tops))  # [ranks, depths]
    closest = np.argsort((top[0] - top[1:]).ravel(), kind="stable")[:count].tolist()
    return [(place % len(scores), int(ranked[1:].flat[place])) for place in closest]
