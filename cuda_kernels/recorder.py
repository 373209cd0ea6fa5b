"""What a launch knows of the pass that it belongs to, so that it can take the place of the launch before it."""

from contextvars import ContextVar
from typing import Any


class Recorder:
    """For the plain run that compiles a pass's kernels. `graph.py` fills in the empty methods to record it.

    Here a launch cannot be taken back, so the one that replaces it just does its work again.
    """

    def __init__(self) -> None:
        self._offer: Any = None
        self._offered_by: tuple[int, ...] = ()
        self.replaced: int | None = None  # the graph's node that the current launch is to overwrite

    def offer(self, work: Any) -> None:
        """After a launch: it did this `work`, which the next may do in its place."""
        self._offer, self._offered_by = work, self.last_nodes()

    def offered(self) -> Any:
        """That work, or None if anything has been queued since, be it by us, by CuPy or by cuBLAS."""
        return self._offer if self._offer and self.last_nodes() == self._offered_by else None

    def before_launch(self, replaces: bool) -> None:
        self._offer, self.replaced = None, next(iter(self._offered_by), None) if replaces else None
        if not replaces:
            self.count_launch()

    def last_nodes(self) -> tuple[int, ...]:
        """Those that the next launch would wait for."""
        return ()

    def count_launch(self) -> None: ...


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
