"""Saving a pager to a snapshot's tensors, and restoring it. Block numbers are not saved, as they change no result."""

from functools import partial

import numpy as np

from refimpl.paging.page_table import PageTable
from refimpl.paging.pager import Pager
from refimpl.support.errors import KVFlashError
from refimpl.support.interrupts import uninterrupted
from refimpl.support.tensor_file import ByteRows, Tensors, expect


def chunk_bytes(pager: Pager, chunk: int) -> np.ndarray:
    """A copy of a chunk as it is stored, wherever it is: uint8 [block bytes].

    Rows past the text's end are zero, as in the pool they may hold a text that was rewound or reset.
    """
    table = pager.table
    if chunk not in table.block_of:
        pager.device.synchronize()
        return pager.host[chunk].copy()
    stored = pager.device.download(pager.pool.memory[table.block_of[chunk]])
    if chunk == table.newest:
        pager.pool.blank(stored[None], chunk * table.chunk + np.arange(table.chunk) >= table.length)
    return stored


def pager_state(pager: Pager) -> Tensors:
    table = pager.table
    return {
        "resident": np.array(table.resident(), np.int32),
        "pinned": np.array(sorted(table.pinned), np.int32),
        "scored": np.array(list(table.scores), np.int32),
        "scores": np.array(list(table.scores.values()), np.float64),
        "chunks": ByteRows(table.chunks, pager.pool.block_bytes, partial(chunk_bytes, pager)),
    }


def restore_pager(pager: Pager, state: Tensors, length: int) -> None:
    """Fill an empty pager, one chunk at a time. Only resident chunks go to the device."""
    table, chunks = _filled(pager.empty_table(), state, length), state["chunks"]
    if (chunks.count, chunks.row_bytes) != (table.chunks, pager.pool.block_bytes):
        raise KVFlashError("its chunks do not match its settings")
    absent = [chunk for chunk in range(table.chunks) if chunk not in table.block_of]
    pager.host.reserve(1 + max(absent, default=-1))
    pager.device.synchronize()
    for chunk in absent:
        pager.host[chunk][:] = chunks.row(chunk)
    for chunk, block in table.block_of.items():
        pager.device.write(pager.pool.memory[block], chunks.row(chunk))
    with uninterrupted():
        pager.adopt(table)
        pager.host.held = set(absent)
        pager.listener.restored()


def _filled(table: PageTable, state: Tensors, length: int) -> PageTable:
    resident, pinned, scored = (expect(state, name, np.int32).tolist() for name in ("resident", "pinned", "scored"))
    table.check_room(len(pinned))
    table.length, table.pinned = length, frozenset(pinned)
    table.scores = dict(zip(scored, expect(state, "scores", np.float64, (len(scored),)).tolist(), strict=True))
    written = set(range(table.chunks))
    possible = written - set(table.unprotected()) <= set(resident) <= written
    if min(pinned, default=0) < 0 or not set(scored) <= written:
        raise KVFlashError("it pins or scores a chunk that cannot exist")
    if not possible or len(set(resident)) != min(table.chunks, table.blocks):
        raise KVFlashError("its list of resident chunks breaks the paging rules")
    table.make_resident(resident)
    return table
