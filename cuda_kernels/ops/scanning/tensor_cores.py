"""The scan on the tensor cores. A warp keeps 16 queries in registers, and several chunks' keys stream past them.

It has to be quicker than the copy that brings the next keys from the host, and no more than that.
"""

import math

from cuda_kernels.dialect import (
    INFINITY,
    LOWEST,
    WARP,
    ZERO,
    Kernel,
    block_index,
    cuda,
    device_function,
    specialised,
    thread_index,
    uint32,
)
from cuda_kernels.ops.attention.fragments import HEAD_SIZES, UNPACKERS, allows_wide_loads, row_share
from cuda_kernels.ops.scanning.turn_back import turn_back
from cuda_kernels.primitives import fast_exp, issue_loads, mma, pack_halves, quad_and_member
from cuda_kernels.reductions import quad_max, quad_sum
from cuda_kernels.runtime import ceil_div, empty, launch
from refimpl.ops.types import Array, Rows

WARPS, QUERIES, KEYS = 4, 16, 8
CHUNKS = 8  # for each warp


def serves(kv: str, size: int) -> bool:
    return kv in UNPACKERS and size in HEAD_SIZES


def reads_in_place(keys: Rows, size: int) -> bool:
    """Whether a lane can unpack its quarter of a stored row in registers."""
    return serves(keys.format, size) and (size <= 256 or keys.format == "f16") and allows_wide_loads(keys.codes)


@device_function
def _add_scores(running: tuple[float, float], first: float, second: float) -> tuple[float, float]:
    """`running` is the highest score so far, and the sum of exp(score - highest)."""
    top = max(running[0], first, second)
    return top, running[1] * fast_exp(running[0] - top) + fast_exp(first - top) + fast_exp(second - top)


@device_function
def _log_mass(running: tuple[float, float]) -> float:
    """Of a quad's sums together."""
    top = quad_max(running[0])
    return top + math.log(quad_sum(running[1] * fast_exp(running[0] - top)))


@specialised
def make_kernel(kv: str, size: int, group: int) -> Kernel:
    shape, fetch, prepare, pair, dim_of = row_share(kv, size, size, 4, once=False)
    own_pairs, words_in_a_run = size // 8, 4
    runs = own_pairs // words_in_a_run

    @device_function
    def own_query(half: int) -> tuple[int, int]:
        """The token and the head of this lane's upper or lower query. The token may lie past the end."""
        first = (block_index()[0] * WARPS + thread_index() // WARP) * QUERIES
        token, within = divmod(first + 8 * half + quad_and_member()[0], group)
        return token, block_index()[1] * group + within

    @device_function
    def load_query(q: Array, half: int, pairs: Array) -> None:
        (token, head), (_, member) = own_query(half), quad_and_member()
        query = q[min(token, len(q) - 1), head]
        for run in range(runs):  # two short loops, as the compiler would not unroll one of 64
            for word in range(words_in_a_run):
                index = run * words_in_a_run + word
                dim = dim_of(member, 2 * index)
                pairs[index] = pack_halves(query[dim], query[dim + 1])

    @device_function
    def scan_chunk(queries: Array, keys: Array, scales: Array, scale: float) -> tuple[float, float]:
        (quad, member), words = quad_and_member(), cuda.local.array(shape, uint32)
        upper = lower = LOWEST, ZERO
        for first in range(0, len(keys), KEYS):
            fetch(keys, scales, min(first + quad, len(keys) - 1), 0, member, words)
            issue_loads()
            prepare(words)
            c0 = c1 = c2 = c3 = ZERO
            for low in range(0, own_pairs, 2):
                a0, a1, a2, a3 = queries[0, low], queries[1, low], queries[0, low + 1], queries[1, low + 1]
                c0, c1, c2, c3 = mma(a0, a1, a2, a3, pair(words, low), pair(words, low + 1), c0, c1, c2, c3)
            even = ZERO if first + 2 * member < len(keys) else -INFINITY
            odd = ZERO if first + 2 * member + 1 < len(keys) else -INFINITY
            upper = _add_scores(upper, c0 * scale + even, c1 * scale + odd)
            lower = _add_scores(lower, c2 * scale + even, c3 * scale + odd)
        return _log_mass(upper), _log_mass(lower)

    @cuda.jit
    def tensor_core_scan_kernel(q: Array, k: Array, scales: Array, scale: float, out: Array) -> None:
        """The grid is: groups of queries; KV heads; groups of chunks."""
        (tile, kv_head, part), (_, member) = block_index(), quad_and_member()
        if (tile * WARPS + thread_index() // WARP) * QUERIES >= len(q) * group:
            return
        queries = cuda.local.array((2, own_pairs), uint32)
        load_query(q, 0, queries[0])
        load_query(q, 1, queries[1])
        for number in range(part * CHUNKS, min((part + 1) * CHUNKS, len(k))):
            upper, lower = scan_chunk(queries, k[number, kv_head], scales[number, kv_head], scale)
            token, head = own_query(member)
            if member < 2 and token < len(q):
                out[number, token, head] = lower if member else upper

    return tensor_core_scan_kernel


def run(q: Array, keys: Rows, starts: Array, frequencies: Array, scale: float) -> Array:
    turned = turn_back(keys, q.shape[2], starts, frequencies)
    return masses(q, "f16", turned, turned, scale)


def masses(q: Array, kv: str, codes: Array, scales: Array, scale: float) -> Array:
    """q [W, H, D], keys [N, G, C, ...] in the format `kv` -> [N, W, H]."""
    (recent, heads, size), (chunks, kv_heads, _, _) = q.shape, codes.shape
    group, out = heads // kv_heads, empty(chunks, recent, heads)
    grid = ceil_div(recent * group, WARPS * QUERIES), kv_heads, ceil_div(chunks, CHUNKS)
    scales = codes if kv == "f16" else scales  # float16 has none, and a kernel takes no empty array
    launch(make_kernel(kv, size, group), grid, WARPS * WARP, q, codes, scales, scale, out)
    return out
