"""In exact mode a pass waits for the absent chunks, whatever its tokens. So the pool guesses, and one pass verifies."""

from refimpl.decoding.proposers.proposer import ContextView, Proposer
from refimpl.decoding.sampling import Sampler


class PoolDraft(Proposer):
    """The model as its own drafter, reading the resident chunks alone. Verifying then writes the true rows."""

    max_guesses = 5  # each costs a step, and the later ones are seldom reached
    sampler = Sampler()  # the request's: with the same draw at each position, a sampled guess can be right too

    def propose(self, context: ContextView, seed: int, n: int) -> list[int]:
        sequence, chain, n = context.sequence, [seed], min(n, context.settings.recent)
        if sequence.table.all_resident:  # a draft would cost as much as the real step
            return []
        with sequence.tentatively(n), sequence.cache.resident_only():
            for _ in range(n):
                sequence.run(chain[-1:])
                chain.append(self.sampler.choose(sequence.logits, position=len(sequence.tokens)))
        return chain[1:]
