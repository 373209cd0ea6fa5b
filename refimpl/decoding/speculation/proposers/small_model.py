"""A smaller model with the same tokenizer guesses, from a pool of its own."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from refimpl.decoding.speculation.proposers.bookmark import Bookmark
from refimpl.decoding.speculation.proposers.proposer import ContextView, Proposer, softmax
from refimpl.models.model import Model
from refimpl.sequence import Sequence
from refimpl.support.errors import KVFlashError
from refimpl.support.tensor_file import Tensors


class SmallModel(Proposer):
    """A small draft model as a proposer, in an `lru` pool like the target's. It rewinds after each round."""

    max_guesses = 5  # each costs it a pass, and the later ones are seldom reached

    def __init__(self, model: Model, target: Model) -> None:
        self.model = model
        self._check_fits(target)
        self._sequences: WeakKeyDictionary[ContextView, Sequence] = WeakKeyDictionary()
        self._bookmarks: WeakKeyDictionary[ContextView, Bookmark] = WeakKeyDictionary()

    def propose(self, context: ContextView, root: int, n: int) -> list[int]:
        return [int(logits.argmax()) for logits in self._greedy_logits(context, root, n)]

    def probabilities(self, context: ContextView, root: int, n: int) -> np.ndarray:
        """The draft model's distribution at each step of its own greedy chain: [n, V]."""
        return softmax(np.array(self._greedy_logits(context, root, n)))

    def reset(self, context: ContextView) -> None:
        self._sequence_of(context).reset()

    def state(self, context: ContextView) -> Tensors:
        return self._sequence_of(context).state() | {"fingerprint": self._fingerprint()}

    def restore(self, context: ContextView, state: Tensors) -> None:
        if not np.array_equal(state["fingerprint"], self._fingerprint()):
            raise KVFlashError(f"it was saved with another proposer model than {self.model.name}")
        self._sequence_of(context).restore(state)
        self._bookmarks.pop(context, None)

    def _greedy_logits(self, context: ContextView, root: int, n: int) -> list[np.ndarray]:
        sequence, text, size = self._sequence_of(context), context.sequence.tokens, context.model.vocab_size
        kept = self._bookmarks.setdefault(context, Bookmark()).unchanged(context.sequence, sequence.tokens)
        # The two models may pad their vocabularies differently. Padding ids spell nothing, so 0 can stand in.
        news = [id_ if id_ < self.model.vocab_size else 0 for id_ in [*text[kept:], root]]
        if news[: len(sequence.tokens) - kept] != sequence.tokens[kept:]:  # the target has been rewound
            sequence.reset()
            return self._greedy_logits(context, root, n)
        sequence.check_room(len(text) + 1)
        for _ in sequence.feed(news[len(sequence.tokens) - kept :]):
            pass
        rows = [sequence.device.download(sequence.logits)]
        with sequence.tentatively(sequence.settings.recent):
            for _ in range(min(n - 1, sequence.settings.recent, sequence.settings.max_ctx - len(sequence.tokens))):
                sequence.run([int(rows[-1][:size].argmax())], rows)
        return [np.pad(row[:size], (0, max(size - len(row), 0)), constant_values=-np.inf) for row in rows[:n]]

    def _sequence_of(self, context: ContextView) -> Sequence:
        if context not in self._sequences:
            self._check_fits(context.model)
            if context.settings.max_ctx > self.model.max_ctx:
                raise KVFlashError(
                    f"the proposer {self.model.name} reads at most {self.model.max_ctx:,} tokens; lower max_ctx to that"
                )
            self._sequences[context] = Sequence(self.model, replace(context.settings, exact=False))
        return self._sequences[context]

    def _check_fits(self, target: Model) -> None:
        own = self.model
        if own.vocab_size != target.vocab_size and not (own.tokenizer and target.tokenizer):
            raise KVFlashError(
                f"the proposer {own.name} has a vocabulary of {own.vocab_size:,} tokens and the target has "
                f"{target.vocab_size:,}; use a model with the same tokenizer"
            )
        if own.tokenizer and target.tokenizer and own.tokenizer.fingerprint != target.tokenizer.fingerprint:
            raise KVFlashError(f"the proposer {own.name} has another vocabulary than the target; they must share one")

    def _fingerprint(self) -> np.ndarray:
        return np.frombuffer(self.model.fingerprint.encode(), np.uint8)
