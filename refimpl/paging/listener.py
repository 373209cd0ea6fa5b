"""Callbacks that report each move of a pager. `refimpl.conformance.tracing` turns them into a trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from refimpl.paging.page_table import Event


class Listener:
    """A listener that ignores every event; the default. No method may raise, as each is called in mid-change."""

    @contextmanager
    def change(self, cause: str, events: list[Event], **details: Any) -> Iterator[None]:
        """Wraps the copies of an "append", "reselect", "pin" or "rewind".

        On entry, the chunks that leave are still in the pool. On exit, those that come in have arrived.
        """
        yield

    def restored(self) -> None:
        """The table was set anew: by a reset, from a snapshot, or by `unpin`."""

    def countdown(self, tokens: int) -> None:
        """The next reselect is due after this many generated tokens."""

    def generated(self) -> None:
        """`generate` added a token."""
