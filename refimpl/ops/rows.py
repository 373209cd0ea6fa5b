"""Writing keys or values into their slots, and reading blocks of them back."""

import numpy as np

from refimpl.ops.formats.kv import FORMATS
from refimpl.ops.types import Rows
from refimpl.support.errors import KVFlashError


def check_slots(rows: Rows, slots: np.ndarray) -> None:
    blocks, _, chunk, _ = rows.codes.shape
    if slots.size and (slots.min() < 0 or slots.max() >= blocks * chunk):  # an index of -1 would mean the last row
        raise KVFlashError(f"slots must lie in 0..{blocks * chunk - 1}, not in {slots.min()}..{slots.max()}")


def set_rows(rows: Rows, x: np.ndarray, slots: np.ndarray, *, trusted: bool = False) -> None:
    """Store x [T, G, D] at slots [T], in the format of `rows`.

    `trusted` says that the slots come from a page table. A GPU then skips the range check, which would stall it;
    the CPU always checks.
    """
    check_slots(rows, slots)
    block, row = np.divmod(slots, rows.codes.shape[2])
    rows.codes[block, :, row], rows.scales[block, :, row] = FORMATS[rows.format].encode(x)


def get_rows(rows: Rows, blocks: np.ndarray) -> np.ndarray:
    """The rows of blocks [N], one block after another, as float32 [N * C, G, D]."""
    _, heads, chunk, _ = rows.codes.shape
    x = FORMATS[rows.format].decode(*(_gather(part, blocks) for part in (rows.codes, rows.scales)))
    return x.reshape(heads, len(blocks) * chunk, -1).swapaxes(0, 1)


def _gather(part: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """[B, G, C, ...] -> [G, N, C, ...]: each head's rows end up side by side, as a matrix product wants them."""
    return part[blocks, np.arange(part.shape[1])[:, None]]
