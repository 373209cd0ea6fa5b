"""Bugs to plant in the running engine, by which a learner's property tests are graded. No file is changed.

Each replaces one function with a wrapper, which gets the original as its first argument. None of them raises an
error, so only a test that compares the right things, on the right inputs, can notice one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from refimpl import ops
from refimpl.cache.model_cache import ModelCache
from refimpl.device import CpuDevice
from refimpl.ops.types import BlockTable
from refimpl.paging.pager import Pager
from refimpl.sequence import Sequence


class Bug(NamedTuple):
    owner: object
    function: str
    wrapper: Callable[..., Any]
    hint: str  # for a test that missed it


BUGS: dict[str, Bug] = {}


@contextmanager
def planted(name: str) -> Iterator[None]:
    """Within the block, every context on the CPU has this bug."""
    owner, function, wrapper, _ = BUGS[name]
    original = getattr(owner, function)
    with patch.object(owner, function, lambda *arguments, **options: wrapper(original, *arguments, **options)):
        yield


def _bug(name: str, owner: object, function: str, hint: str) -> Callable[[Callable[..., Any]], None]:
    return lambda wrapper: BUGS.update({name: Bug(owner, function, wrapper, hint)})


def _reordered(table: BlockTable, order: Any) -> BlockTable:
    return BlockTable(table.blocks[order], table.starts[order], None if table.until is None else table.until[order])


# These depend on which block a chunk lies in.


@_bug("attention ignores the block table", ops, "attend", "Compare the logits of two contexts whose placements differ.")
def _(attend: Any, q: Any, keys: Any, values: Any, table: BlockTable, *rest: Any) -> Any:
    blocks, _, chunk, _ = keys.codes.shape
    assumed = np.where(table.blocks < 0, -1, table.starts // chunk % blocks)
    return attend(q, keys, values, table._replace(blocks=assumed), *rest)


@_bug(
    "attention sums in slot order", ops, "attend", "That changes only the last bits. Does your test have a tolerance?"
)
def _(attend: Any, q: Any, keys: Any, values: Any, table: BlockTable, *rest: Any) -> Any:
    return attend(q, keys, values, _reordered(table, np.argsort(table.blocks)), *rest)


@_bug(
    "a recall into block 0 is skipped",
    Pager,
    "carry_out",
    "It takes many recalls to hit that block. Once the pool is full, feed several pieces, each with a lookahead.",
)
def _(carry_out: Any, pager: Pager, cause: str, table: Any, events: Any, **details: Any) -> None:
    carry_out(pager, cause, table, [event for event in events if event.kind != "page_in" or event.block], **details)


@_bug("scales are read from the wrong block", ops, "attend", "Only the quantised KV formats have scales.")
def _(attend: Any, q: Any, keys: Any, values: Any, table: BlockTable, *rest: Any) -> Any:
    used, scales = table.blocks[table.blocks >= 0], keys.scales.copy()
    scales[used] = keys.scales[: len(used)]  # by the chunk's entry in the table, and not by its block
    return attend(q, keys._replace(scales=scales), values, table, *rest)


@_bug(
    "a batch's slots are taken to be consecutive",
    ops,
    "set_rows",
    "That is true within one chunk. Do your cases have batches of several chunks, and feed that many tokens at once?",
)
def _(set_rows: Any, rows: Any, x: Any, slots: Any, **options: Any) -> None:
    blocks, _, chunk, _ = rows.codes.shape
    set_rows(rows, x, (slots[0] + np.arange(len(slots))) % (blocks * chunk), **options)


PLACEMENT_BUGS = list(BUGS)

# These do the same wrong thing under every placement.


@_bug(
    "a reused block's old rows are not masked",
    ops,
    "attend",
    "A block is reused only after an eviction. Do you compare with the oracle, on a text beyond the pool?",
)
def _(attend: Any, q: Any, keys: Any, values: Any, table: BlockTable, positions: Any, scale: Any, window: Any) -> Any:
    chunk = keys.codes.shape[2]
    if window is None and table.starts.max() >= chunk * (table.blocks >= 0).sum():  # some chunk is absent
        positions = positions // chunk * chunk + chunk - 1
    return attend(q, keys, values, table, positions, scale, window)


@_bug(
    "the pool evicts while a block is still free",
    Pager,
    "empty_table",
    "The oracle believes `resident_chunks`. Compare with the full cache too, at each of the first `pool` positions.",
)
def _(empty_table: Any, pager: Pager) -> Any:
    table = empty_table(pager)
    table.blocks -= table.evicts
    return table


@_bug(
    "a pool sums in another order than the full cache",
    ModelCache,
    "attend",
    "That changes only the last bits. Until the first eviction, compare with no tolerance.",
)
def _(attend: Any, cache: ModelCache, layer: int, q: Any) -> Any:
    def backwards(q: Any, keys: Any, values: Any, table: BlockTable, *rest: Any) -> Any:
        return forwards(q, keys, values, _reordered(table, slice(None, None, -1)), *rest)

    forwards = ops.attend
    with patch.object(ops, "attend", backwards) if cache.pager.settings.pool else nullcontext():
        return attend(cache, layer, q)


@_bug(
    "a recall brings back the keys but not the values",
    CpuDevice,
    "copy_in",
    "Do your cases recall chunks? That takes a text beyond the pool, a policy that scores, and a lookahead.",
)
def _(copy_in: Any, device: CpuDevice, target: Any, source: Any) -> None:
    keys = slice(len(source) // 2)
    copy_in(device, target[keys], source[keys])


@_bug(
    "a lookahead's probe stays in the recurrent state",
    Sequence,
    "probe",
    "Only a hybrid model has such a state, and a lookahead probes only once a chunk has been evicted.",
)
def _(probe: Any, sequence: Sequence, ids: list[int]) -> Any:
    queries = probe(sequence, ids)
    sequence.cache.recurrent.commit()
    return queries


@_bug(
    "a sliding window sees one key too many",
    ops,
    "attend",
    "It needs a model with windows. The full cache has this bug too, so only the oracle can show it.",
)
def _(attend: Any, q: Any, keys: Any, values: Any, table: BlockTable, positions: Any, scale: Any, window: Any) -> Any:
    return attend(q, keys, values, table, positions, scale, window and window + 1)


CACHE_BUGS = [name for name in BUGS if name not in PLACEMENT_BUGS]
