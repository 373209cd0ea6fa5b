"""Where a pager and its context say what they do. `refimpl.conformance.tracing` turns that into a trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from refimpl.paging.page_table import Event


class Listener:
    """A listener that ignores every event; the default. No method may raise, as each is called in mid-change."""

    @contextmanager
    def change(self, cause: str, events: list[Event], **details: Any) -> Iterator[None]:
        """Around the copies of an "append", "reselect", "pin" or "rewind".

        Before the block, chunks that leave are still in the pool. After it, those that come are there.
        """
        yield

    def restored(self) -> None:
        """The table was set anew: by a reset, from a snapshot, or by `unpin`."""

    def countdown(self, tokens: int) -> None:
        """The next reselect is due after this many generated tokens."""

    def generated(self) -> None:
        """`generate` added a token."""
