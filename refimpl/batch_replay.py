"""On a GPU, a long prompt's batches are recorded as a CUDA graph, and replayed. A first reading can skip this file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from refimpl.cache.model_cache import ModelCache
from refimpl.ops.types import Array

LONG_PROMPT = 4  # batches; the first runs plainly and the second is recorded, so only the later ones gain

Pass = Callable[[], tuple[Array, Array]]


class BatchReplay:
    """A graph launches the same kernels as the `plain` pass, so it changes no bit. It spares Python the launches."""

    def __init__(self, plain: Pass, cache: ModelCache) -> None:
        self._plain, self._cache = plain, cache
        self._long_prompt = False
        self._kind: tuple[int, bool, bool] | None = None  # of the last batch: all that its launches depend on
        self._graph: Pass | None = None  # for that kind

    def run(self) -> tuple[Array, Array]:
        """What the plain pass gives."""
        cache = self._cache
        kind = len(cache.ids), cache.streams, cache.pager.resident.table.until is None
        if kind != self._kind or not self._long_prompt:
            self._kind, self._graph = kind, None
            return self._plain()
        if self._graph is None:
            cache.device.release_idle_memory()  # or the graph's own memory would come on top of the last batch's
            self._graph = cache.device.replayable(self._plain, warm=True)
        return self._graph()

    @contextmanager
    def reading(self, tokens: int) -> Iterator[None]:
        """Around a prompt. The graph holds much memory, so it is dropped at the end. A watcher must see every pass."""
        is_long = tokens >= LONG_PROMPT * self._cache.pager.settings.batch_positions
        self._long_prompt = is_long and self._cache.watcher is None
        try:
            yield
        finally:
            self._long_prompt, self._kind, self._graph = False, None, None
