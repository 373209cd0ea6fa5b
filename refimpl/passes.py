"""Running a model's forward pass. On a GPU, a pass that repeats is recorded as a CUDA graph, and then replayed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from refimpl.cache.model_cache import ModelCache
from refimpl.models.model import Model
from refimpl.ops.types import Array

LONG_PROMPT = 6  # batches; with fewer, recording one costs about as much as replaying the rest saves

Pass = Callable[[], tuple[Array, Array]]


def _forward(model: Model, cache: ModelCache) -> tuple[Array, Array]:
    hidden = model.forward(cache.ids, cache)
    return hidden, model.logits(hidden[-1:])[0]


class Passes:
    """A graph launches the same kernels as a plain pass, so it changes no bit. It only spares Python the launches."""

    def __init__(self, model: Model, cache: ModelCache) -> None:
        self._cache, self._width, self._plain = cache, cache.pager.settings.batch_positions, partial(_forward, model, cache)
        # Streaming adds work to a step, so it has a graph of its own.
        self._steps = {streams: model.device.replayable(self._plain) for streams in (False, True)}
        self._batches: dict[tuple[bool, bool], Pass] | None = None  # while a long prompt is read

    def run(self) -> tuple[Array, Array]:
        """Run the batch given to `cache.begin_batch` -> its hidden states [T, E], and its last token's logits [V]."""
        cache = self._cache
        if len(cache.ids) == 1:
            return self._steps[cache.streams]()
        if self._batches is None:
            return self._plain()
        kind = cache.streams, cache.pager.resident.table.until is None  # each has launches of its own
        if kind not in self._batches or len(cache.ids) < self._width:
            self._batches.clear()  # a batch's graph holds all the memory that the pass works in
        if len(cache.ids) < self._width:
            return self._plain()
        return self._batches.setdefault(kind, cache.device.replayable(self._plain))()

    @contextmanager
    def reading(self, tokens: int) -> Iterator[None]:
        """Inside the `with`, whole batches are replayed if there are enough of them. A watcher must see every pass."""
        self._batches = {} if tokens >= LONG_PROMPT * self._width and self._cache.watcher is None else None
        try:
            yield
        finally:
            self._batches = None
