"""Adding a chosen token to the text: the one place where plain and speculative decoding differ."""

from typing import Any

from refimpl.decoding.sampling import Penalties, Sampler
from refimpl.sequence import Sequence
from refimpl.support.tensor_file import Tensors


class Stepper:
    """Plain decoding: one forward pass for each token. `speculation/speculator.py` fills in the empty hooks."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.counts: dict[str, int] = {}  # for `Stats`

    def run(self, context: Any, token: int, room: int) -> None:
        """Add the token. `room` is how many may be added before the request ends or a reselect is due."""
        self.sequence.run([token])

    def has_guessed(self, token: int) -> bool:
        """Whether `run` would add this token without a forward pass."""
        return False

    def begin(self, max_tokens: int, sampler: Sampler, penalties: Penalties) -> None:
        """A call of `generate` starts."""

    def settle(self) -> None:
        """Bring the cache up to the last token, before it is marked or saved."""

    def drop_guesses(self) -> None:
        """The text or the resident chunks are about to change, so work done ahead no longer holds."""

    def reset(self, context: Any) -> None: ...

    def rewind(self, context: Any) -> None: ...

    def state(self, context: Any) -> tuple[dict[str, Any], Tensors]:
        return {}, {}

    def restore(self, context: Any, saved: dict[str, Any], tensors: Tensors) -> None: ...
