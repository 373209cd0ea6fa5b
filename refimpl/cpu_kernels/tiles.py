"""The inner loops of a batch. A tile of sums stays in registers, so that each load serves several of them.

Every dot product is summed in one order: lane by lane along the row, and then across the lanes, as in `rows.py`.
So a token's unrounded result has the same bits alone, in any batch and with any number of threads.
"""

import numpy as np

from refimpl.cpu_kernels.blocks import block_size, decode
from refimpl.cpu_kernels.vectors import LANES, MANY_REGISTERS, VECTOR, Array, Index, Running, loop, totals, vectorised

ROWS, TOKENS = (4, 6) if MANY_REGISTERS else (2, 3)  # of a tile


@vectorised
def dot_tile(
    format: str, rows: Array, offsets: Array, row: Index, x: Array, token: Index, size: Index, out: Array, column: Index
) -> None:
    """out[token + t, column + r] = x[token + t] . the `size` floats at offsets[row + r] bytes into `rows`."""
    starts = [rows.start + offsets[row + r].load_index() for r in range(ROWS)]
    sums = [[Running() for _ in range(ROWS)] for _ in range(TOKENS)]
    with loop(size // LANES) as step:
        weights = [next(decode(format, start + step * block_size(format)[1])) for start in starts]
        for t in range(TOKENS):
            inputs = (x[token + t] + step * VECTOR).load()
            for r in range(ROWS):
                sums[t][r].add(weights[r], inputs)
    together = LANES // ROWS  # tokens whose totals fill a vector
    for first in range(0, TOKENS, together):
        found = totals([each.lanes for tokens in sums[first : first + together] for each in tokens])
        for t in range(len(found) // ROWS):
            out[token + first + t, column].store(found[t * ROWS : (t + 1) * ROWS])


@vectorised
def mix_tile(format: str, rows: Array, offsets: Array, count: Index, shares: Array, out: Array, size: Index) -> None:
    """out[t, :size] = the sum over `count` rows of shares[t, row] * row. A tile is several vectors wide, or one."""
    vector_bytes, wide_tiles = block_size(format)[1], size // (ROWS * LANES)
    narrow_tiles = size // LANES + wide_tiles * -ROWS
    for width, first, tiles in [(ROWS, Index(0), wide_tiles), (1, wide_tiles * ROWS, narrow_tiles)]:
        with loop(tiles) as tile:
            at, sums = first + tile * width, [[Running() for _ in range(width)] for _ in range(TOKENS)]
            with loop(count) as step:
                start = rows.start + offsets[step].load_index() + at * vector_bytes
                values = [next(decode(format, start + v * vector_bytes)) for v in range(width)]
                for t in range(TOKENS):
                    share = shares[t, step].load(np.float32, 1)
                    for v in range(width):
                        sums[t][v].add(values[v], share)
            for t in range(TOKENS):
                for v in range(width):
                    (out[t] + (at + v) * VECTOR).store(sums[t][v].lanes)
