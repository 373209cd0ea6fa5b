"""Self-speculation for exact mode: guess from the pool alone, so that one streamed pass can verify several tokens."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from refimpl.checkpoints.tokenizer import shared_length
from refimpl.decoding.sampling import Sampler
from refimpl.decoding.speculation.proposers.proposer import ContextView, Proposer
from refimpl.sequence import Sequence

LINK_SLOWDOWN = 30  # about how many times slower PCIe is than a GPU's own memory
FADING = 0.9  # the counts of right and wrong guesses decay by this at each round


@dataclass
class Request:
    """How the drafts of one call of `generate` have fared. It starts afresh, as it would after a snapshot."""

    sampler: Sampler = field(default_factory=Sampler)  # the target's own, so that sampled guesses can match
    right: float = 0.0
    wrong: float = 0.0
    start: int = 0  # the position of the last round's first guess
    guesses: list[int] = field(default_factory=list)

    def acceptance(self, outcome: list[int]) -> float:
        """Estimate the acceptance rate, given the real tokens from `start` on. With no guesses it drifts to 0.8."""
        right = shared_length(self.guesses, outcome)
        self.right = FADING * self.right + right
        self.wrong = FADING * self.wrong + (right < len(self.guesses))
        return (self.right + 4) / (self.right + self.wrong + 5)


def best_length(acceptance: float, step_cost: float, most: int) -> int:
    """The number of guesses that yields the most tokens per second. One guess costs `step_cost` passes."""
    return max(range(most + 1), key=lambda n: (1 - acceptance ** (n + 1)) / (1 + n * step_cost))


class PoolDraft(Proposer):
    """The model as its own proposer, reading the resident chunks alone. Verifying then writes the true rows.

    The number of guesses depends on byte counts and recent acceptance, never on a clock, so runs are reproducible.
    """

    max_guesses = 5  # each costs a step, and the later ones are seldom reached
    self_limiting = True  # so it needs no gate

    def __init__(self) -> None:
        self._requests: WeakKeyDictionary[Sequence, Request] = WeakKeyDictionary()

    def begin(self, sequence: Sequence, sampler: Sampler) -> None:
        self._requests[sequence] = Request(sampler)

    def propose(self, context: ContextView, root: int, n: int) -> list[int]:
        sequence, chain = context.sequence, [root]
        if not sequence.cache.streams:  # a draft would cost as much as the real step
            return []
        request = self._requests.setdefault(sequence, Request())
        acceptance = request.acceptance([*sequence.tokens[request.start :], root])
        n = min(n, context.settings.recent)
        if n := best_length(acceptance, step_cost(sequence), n):
            with sequence.tentatively(n), sequence.cache.resident_only():
                for _ in range(n):
                    sequence.run(chain[-1:])
                    chain.append(request.sampler.choose(sequence.logits, position=len(sequence.tokens)))
        request.start, request.guesses = len(sequence.tokens) + 1, chain[1:]
        return chain[1:]


def step_cost(sequence: Sequence) -> float:
    """A draft step's time over a streamed pass's. Both read the weights and the pool; a pass also awaits the link."""
    table, block_bytes = sequence.table, sequence.pager.pool.block_bytes
    step = sequence.model.step_bytes + len(table.block_of) * block_bytes
    return step / max(step, LINK_SLOWDOWN * (table.chunks - len(table.block_of)) * block_bytes)
