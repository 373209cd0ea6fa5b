"""`drafter`: a small model reads the same text, and the chunks that its last queries attend to are kept.

`reader.py` keeps it up with the text, `bridge.py` translates tokens for it, and `importance.py` is the arithmetic.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np

from refimpl.models.model import Model
from refimpl.paging.settings import Settings
from refimpl.policies.drafter.importance import checked_drafter, chunk_importance
from refimpl.policies.drafter.reader import Reader
from refimpl.policies.policy import Evidence, Policy
from refimpl.support.errors import KVFlashError
from refimpl.support.tensor_file import Tensors, nest, unnest


class Drafter(Policy):
    def __init__(self, drafter: Model | Callable[[], Model]) -> None:
        """`drafter` is a model, or a function that loads one at the first reselect that needs it."""
        self._drafter = drafter if callable(drafter) else checked_drafter(drafter)
        self._reader: Reader | None = None
        self._rewound = False  # since the reader last read

    def interval(self, length: int) -> int:
        return length // 45

    def scores(self, evidence: Evidence) -> np.ndarray:
        reader, ids = self._reader_for(evidence.settings), evidence.tokens + evidence.upcoming
        scores = chunk_importance(reader, ids, evidence.tokenizer, evidence.vocab_size, evidence.settings.chunk)
        self._rewound = False
        return scores[: evidence.chunks]  # the upcoming tokens may reach into chunks that are not open yet

    def reset(self) -> None:
        if self._reader is not None:
            self._reader.reset()

    def rewind(self, length: int) -> None:
        """Only note the rewind. The reader rewinds itself when it next compares its text with the target's."""
        self._rewound = True

    def state(self) -> Tensors:
        """The reader's state, or nothing if it holds rewound text. Rereading from scratch gives the same bits."""
        if self._reader is None or self._rewound or not self._reader.sequence.tokens:
            return {}
        model, settings = self._reader.sequence.model, self._reader.sequence.settings
        about = {"name": model.name, "fingerprint": model.fingerprint, "settings": asdict(settings)}
        return {"about": np.frombuffer(json.dumps(about).encode(), np.uint8)} | nest("reader", self._reader.state())

    def restore(self, state: Tensors) -> None:
        if not state:
            return
        about = json.loads(state["about"].tobytes())
        if self._model().fingerprint != about["fingerprint"]:
            raise KVFlashError(f"it was saved with another drafter, {about['name']}; give that one")
        self._reader_for(Settings(**about["settings"])).restore(unnest("reader", state))

    def _model(self) -> Model:
        if callable(self._drafter):
            self._drafter = checked_drafter(self._drafter())
        return self._drafter

    def _reader_for(self, target: Settings) -> Reader:
        """The reader, with a pool like the target's, so that its device memory does not grow with the text either."""
        settings = replace(target, max_ctx=self._model().max_ctx, exact=False)
        if self._reader is None or self._reader.sequence.settings != settings:
            self._reader = Reader(self._model(), settings)
        return self._reader
