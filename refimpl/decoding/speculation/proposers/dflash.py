"""A DFlash draft model guesses a whole DFlash block of tokens in one pass, from the target's hidden states."""

import numpy as np

from refimpl.cache.recent import Taps
from refimpl.decoding.speculation.proposers.proposer import ContextView, Proposer, softmax
from refimpl.models.dflash import DFlashDraft
from refimpl.support.errors import KVFlashError, token_ids

CONTEXT_CAP = 2048


class DFlash(Proposer):
    """A DFlash draft model as a proposer. The context keeps, rewinds and saves the layer outputs that it reads."""

    taps: Taps

    def __init__(self, draft: DFlashDraft, context_cap: int = CONTEXT_CAP) -> None:
        self.draft, self.max_guesses = draft, draft.block_size - 1
        self.taps = Taps(draft.target_layers, draft.target.width, context_cap)

    def propose(self, context: ContextView, root: int, n: int) -> list[int]:
        return self._logits(context, root, n).argmax(axis=-1).tolist()

    def probabilities(self, context: ContextView, root: int, n: int) -> np.ndarray:
        return softmax(self._logits(context, root, n))

    def reset(self, context: ContextView) -> None:
        if context.model is not self.draft.target or context.sequence.cache.taps != self.taps:
            raise KVFlashError(
                "a DFlash proposer must be given as proposer= to a context of the model it was loaded for"
            )

    def _logits(self, context: ContextView, root: int, n: int) -> np.ndarray:
        """The draft model's logits for the tokens after the root: [up to n, V]."""
        self.reset(context)
        context.sequence.next_logits()  # refuses an empty context, which has no features
        (root,) = token_ids([root], context.model.vocab_size)
        hidden = self.draft.forward(context.sequence.latest_features(), root, len(context))
        return context.model.device.download(self.draft.logits(hidden[1:]))[:n]  # row 0 is the root's own
