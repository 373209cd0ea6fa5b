"""What a proposer is, and the guard that keeps a wrong one from doing harm."""

from collections.abc import Iterable
from itertools import islice, takewhile
from numbers import Integral
from typing import Any, Protocol

import numpy as np

from refimpl.cache.recent import NO_TAPS, Taps
from refimpl.models.model import Model
from refimpl.paging.settings import Settings
from refimpl.sequence import Sequence
from refimpl.support.errors import KVFlashError, whole_number
from refimpl.support.tensor_file import Tensors


class ContextView(Protocol):
    """What a proposer reads of the `Context` that it guesses for."""

    model: Model
    settings: Settings
    sequence: Sequence

    @property
    def tokens(self) -> list[int]: ...

    def __len__(self) -> int: ...


class Proposer:
    """A source of guesses. Write `propose`, and for trees `probabilities(context, root, n)` -> [up to n, V].

    `root` is the token that has just been chosen. Every method gets the context, so one proposer can serve several.
    """

    max_guesses = 15
    taps: Taps = NO_TAPS  # the target's layer outputs that the context must keep for this proposer

    def propose(self, context: ContextView, root: int, n: int) -> Iterable[int]:
        """Up to n guesses at the tokens after `context.tokens + [root]`."""
        raise NotImplementedError

    def reset(self, context: ContextView) -> None:
        """The context is new or has been emptied. Raise KVFlashError if this proposer cannot serve it."""

    def rewind(self, context: ContextView) -> None:
        """The context was rewound. Drop the removed text, or it could leak into a snapshot. A reset will do."""
        self.reset(context)

    def state(self, context: ContextView) -> Tensors:
        """What a snapshot must keep."""
        return {}

    def restore(self, context: ContextView, state: Tensors) -> None:
        """Load what `state` returned."""


class CheckedProposer(Proposer):
    """A guard around any object with `propose`. What it lacks comes from `Proposer`."""

    def __init__(self, inner: Any) -> None:
        if isinstance(inner, type) or not callable(getattr(inner, "propose", None)):
            raise KVFlashError(f"a proposer comes from load_proposer, or is an object with propose(), not {inner!r}")
        self.inner, self.name = inner, type(inner).__name__
        self.max_guesses = whole_number("max_guesses", getattr(inner, "max_guesses", self.max_guesses), least=1)
        self.taps = getattr(inner, "taps", None) or NO_TAPS
        self.gives_probabilities = callable(getattr(inner, "probabilities", None))

    def propose(self, context: ContextView, root: int, n: int) -> list[int]:
        """The guesses up to the first that is no valid token id. That one counts as wrong, not as an error."""

        def is_token(guess: Any) -> bool:
            return isinstance(guess, Integral) and 0 <= int(guess) < context.model.vocab_size

        def valid(guesses: Any) -> list[int]:
            return [] if guesses is None else [int(guess) for guess in takewhile(is_token, islice(guesses, n))]

        return self._call("propose", context, root, n, then=valid)

    def probabilities(self, context: ContextView, root: int, n: int) -> np.ndarray:
        """[up to n, V], ending before the first row that is not all numbers."""
        rows = self._call("probabilities", context, root, n, then=lambda rows: np.asarray(rows, np.float32)[:n])
        vocab_size = context.model.vocab_size
        if rows.size and rows.shape[1:] != (vocab_size,):
            raise KVFlashError(f"proposer {self.name} gave probabilities of shape {rows.shape}, not (n, {vocab_size})")
        return np.array(list(takewhile(lambda row: np.isfinite(row).all(), rows))).reshape(-1, vocab_size)

    def reset(self, context: ContextView) -> None:
        self._call("reset", context)

    def rewind(self, context: ContextView) -> None:
        self._call("rewind", context)

    def state(self, context: ContextView) -> Tensors:
        return self._call("state", context, then=dict)

    def restore(self, context: ContextView, state: Tensors) -> None:
        self._call("restore", context, state)

    def _call(self, name: str, *arguments: object, then: Any = lambda result: result) -> Any:
        """A plain object's own `state` or `reset` may mean anything, so only a `Proposer`'s is called."""
        optional = name not in ("propose", "probabilities") and not isinstance(self.inner, Proposer)
        try:
            return then(getattr(super() if optional else self.inner, name)(*arguments))
        except KVFlashError:
            raise
        except Exception as error:
            raise KVFlashError(f"{name}() of proposer {self.name} failed: {type(error).__name__}: {error}") from error


def softmax(logits: np.ndarray) -> np.ndarray:
    """[..., V] -> [..., V]."""
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
