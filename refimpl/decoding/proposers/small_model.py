"""A smaller model with the same tokenizer guesses, from a pool of its own."""

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from refimpl.decoding.proposers.proposer import Proposer, softmax
from refimpl.errors import KVFlashError
from refimpl.models.model import Model
from refimpl.paging.tensor_file import Tensors
from refimpl.sequence import Sequence

if TYPE_CHECKING:
    from refimpl.context import Context


class SmallModel(Proposer):
    """Its pool has the target's settings, under `lru`. It reads each token once, and takes its own guesses back."""

    max_guesses = 5  # each costs it a pass, and the later ones are seldom reached

    def __init__(self, model: Model, target: Model) -> None:
        self.model = model
        self._check_fits(target)
        self._sequences: WeakKeyDictionary[Context, Sequence] = WeakKeyDictionary()

    def propose(self, context: "Context", seed: int, n: int) -> list[int]:
        return [int(logits.argmax()) for logits in self._greedy_logits(context, seed, n)]

    def probabilities(self, context: "Context", seed: int, n: int) -> np.ndarray:
        """[n, V], each depth's along its own likeliest chain."""
        return softmax(np.array(self._greedy_logits(context, seed, n)))

    def reset(self, context: "Context") -> None:
        self._sequence_of(context).reset()

    def state(self, context: "Context") -> Tensors:
        return self._sequence_of(context).state() | {"fingerprint": self._fingerprint()}

    def restore(self, context: "Context", state: Tensors) -> None:
        if not np.array_equal(state["fingerprint"], self._fingerprint()):
            raise KVFlashError(f"it was saved with another proposer model than {self.model.name}")
        self._sequence_of(context).restore(state)

    def _greedy_logits(self, context: "Context", seed: int, n: int) -> list[np.ndarray]:
        sequence, text = self._sequence_of(context), [*context.tokens, seed]
        if text[: len(sequence.tokens)] != sequence.tokens:  # the target has been rewound
            sequence.reset()
        sequence.check_room(len(text))
        for _ in sequence.feed(text[len(sequence.tokens) :]):
            pass
        rows = [sequence.device.download(sequence.logits)]
        with sequence.tentatively():
            for _ in range(min(n - 1, sequence.settings.lookahead, sequence.settings.max_ctx - len(text))):
                sequence.run([int(rows[-1].argmax())], rows)
        return rows[:n]

    def _sequence_of(self, context: "Context") -> Sequence:
        if context not in self._sequences:
            self._check_fits(context.model)
            if context.settings.max_ctx > self.model.max_ctx:
                raise KVFlashError(
                    f"the proposer {self.model.name} reads at most {self.model.max_ctx:,} tokens; lower max_ctx to that"
                )
            self._sequences[context] = Sequence(self.model, context.settings)
        return self._sequences[context]

    def _check_fits(self, target: Model) -> None:
        own = self.model
        if own.vocab_size != target.vocab_size:
            raise KVFlashError(
                f"the proposer {own.name} has a vocabulary of {own.vocab_size:,} tokens and the target has "
                f"{target.vocab_size:,}; use a model with the same tokenizer"
            )
        if own.tokenizer and target.tokenizer and own.tokenizer.fingerprint != target.tokenizer.fingerprint:
            raise KVFlashError(f"the proposer {own.name} has another vocabulary than the target; they must share one")

    def _fingerprint(self) -> np.ndarray:
        return np.frombuffer(self.model.fingerprint.encode(), np.uint8)
