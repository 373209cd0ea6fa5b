"""Teacher forcing through the decoding loop, so that a given reply meets the reselects that a real one would."""

from collections.abc import Iterator

from refimpl.context import Context
from refimpl.decoding.sampling import Penalties, Sampler
from refimpl.ops.types import Array


class Forcing(Sampler):
    """A sampler that follows a script, and notes what the model would have chosen instead."""

    def __init__(self, ids: list[int], start: int) -> None:
        super().__init__()
        self.script, self.predicted = dict(enumerate(ids, start)), dict[int, int]()

    def choose(self, logits: Array, position: int) -> int:
        self.predicted[position] = super().choose(logits, position)
        return self.script[position]


def forced(context: Context, ids: list[int]) -> Iterator[int]:
    """Generate exactly these ids. Yields the model's own greedy choice in the place of each."""
    sampler = Forcing(ids, len(context))
    for _ in context._decode(len(ids), sampler, Penalties(), frozenset(), None):
        yield sampler.predicted[len(context) - 1]
