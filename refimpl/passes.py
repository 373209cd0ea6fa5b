"""Running a model's forward pass. On a GPU, a pass that repeats is recorded as a CUDA graph, and then replayed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from refimpl.cache.model_cache import ModelCache
from refimpl.models.model import Model
from refimpl.ops.types import Array

LONG_PROMPT = 4  # batches; the first runs plainly and the second is recorded, so only the later ones gain

Pass = Callable[[], tuple[Array, Array]]


def _forward(model: Model, cache: ModelCache) -> tuple[Array, Array]:
    hidden = model.forward(cache.ids, cache)
    return hidden, model.logits(hidden[-1:])[0]


class Passes:
    """A graph launches the same kernels as a plain pass, so it changes no bit. It only spares Python the launches."""

    def __init__(self, model: Model, cache: ModelCache) -> None:
        self._cache, self._width, self._plain = (
            cache,
            cache.pager.settings.batch_positions,
            partial(_forward, model, cache),
        )
        # Streaming adds work to a step, so it has a graph of its own.
        self._steps = {streams: model.device.replayable(self._plain) for streams in (False, True)}
        self._long_prompt = False
        self._kind: tuple[int, bool, bool] | None = None  # of the last batch: all that its launches depend on
        self._batch: Pass | None = None  # the graph for that kind

    def run(self) -> tuple[Array, Array]:
        """Run the batch given to `cache.begin_batch` -> its hidden states [T, E], and its last token's logits [V]."""
        cache = self._cache
        if len(cache.ids) == 1:
            return self._steps[cache.streams]()
        kind = len(cache.ids), cache.streams, cache.pager.resident.table.until is None
        if kind != self._kind or not self._long_prompt:
            self._kind, self._batch = kind, None
            return self._plain()
        if self._batch is None:
            cache.device.release_idle_memory()  # or the graph's own memory would come on top of the last batch's
            self._batch = cache.device.replayable(self._plain, warm=True)
        return self._batch()

    @contextmanager
    def reading(self, tokens: int) -> Iterator[None]:
        """Inside the `with`, a long prompt's batches are replayed. Their graph holds much memory, and is not kept."""
        self._long_prompt = tokens >= LONG_PROMPT * self._width and self._cache.watcher is None
        try:
            yield
        finally:
            self._long_prompt, self._kind, self._batch = False, None, None
