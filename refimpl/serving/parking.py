"""Setting a context's text aside on the host, so that its pool can serve another."""

from typing import NamedTuple

from refimpl.context import Context
from refimpl.paging.host_store import HostStore
from refimpl.sequence import Mark
from refimpl.support.interrupts import uninterrupted


class Parked(NamedTuple):
    """A text that is wholly on the host. Its rings and recurrent state are in its marks."""

    host: HostStore
    tokens: list[int]
    end: Mark


def park(context: Context) -> Parked:
    """Leave the context empty. Most chunks are on the host already, so this copies a pool's worth at most."""
    end, pager = context.mark(), context.sequence.pager
    pager.host.reserve(pager.table.chunks)
    with uninterrupted():
        for chunk, block in pager.table.block_of.items():
            pager.page_out(chunk, block)
        pager.device.synchronize()
        parked, pager.host = Parked(pager.host, context.tokens, end), HostStore(pager.device, pager.pool.block_bytes)
        context.reset()
    return parked


def copy_of(parked: Parked, context: Context, mark: Mark) -> Parked:
    """The text up to one of its marks, in a host store of its own."""
    pager, chunks = context.sequence.pager, context.settings.chunks_in(mark.length)
    host = HostStore(pager.device, pager.pool.block_bytes)
    host.reserve(chunks)
    for chunk in range(chunks):
        host[chunk][:] = parked.host[chunk]
    host.held = set(range(chunks))
    return Parked(host, parked.tokens[: mark.length], mark)


def resume(context: Context, parked: Parked, marks: list[Mark]) -> None:
    """Fill an empty context, and make these marks of the text valid in it again. To the pager this is a rewind, from a
    state in which nothing is resident.
    """
    sequence = context.sequence
    with uninterrupted():
        sequence.pager.host, sequence.table.length, sequence.tokens = parked.host, len(parked.tokens), parked.tokens
        sequence.marks |= {parked.end, *marks}
        context.rewind(parked.end)
