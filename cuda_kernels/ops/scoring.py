"""The small steps around `qk_scores` and `scan_chunks`."""

import math

from cuda_kernels.checks import expect, expect_rows
from cuda_kernels.dialect import LOWEST, ZERO, Kernel, block_index, cuda, float32, specialised, thread_index
from cuda_kernels.ops.formats import READERS, Stored, stored
from cuda_kernels.ops.rotation import rotate
from cuda_kernels.reductions import block_max, block_sum
from cuda_kernels.runtime import element, empty, launch, launch_per_element, threads_for
from refimpl.ops.formats.kv import FORMATS
from refimpl.ops.types import Array, Rows


@specialised
def make_key_means_kernel(kv: str) -> Kernel:
    read = READERS[kv]

    @cuda.jit
    def key_means_kernel(keys: Stored, out: Array) -> None:
        (_, kv_heads, size), (index, column), chunk = out.shape, element(), keys.codes.shape[2]
        head, dim = divmod(column, size)
        if head < kv_heads:
            total = ZERO
            for row in range(chunk):
                total += read(keys, (index, head, row), dim)
            out[index, head, dim] = total / float32(chunk)

    return key_means_kernel


def key_means(keys: Rows) -> Array:
    """The mean key of each of N whole chunks -> [N, G, D]. A rotation is linear, so it can be undone last."""
    chunks, kv_heads, _, size = expect_rows("keys", keys)
    out = empty(chunks, kv_heads, size)
    launch_per_element(make_key_means_kernel(keys.format), chunks, kv_heads * size, stored(keys), out)
    return rotate(out, FORMATS[keys.format].key_rotation, inverse=True)


@cuda.jit
def scan_totals_kernel(log_mass: Array, log_totals: Array, out: Array) -> None:
    token, head = element()
    if head < out.shape[1]:
        top = log_totals[token, head]
        for index in range(len(log_mass)):
            top = max(top, log_mass[index, token, head])
        total = math.exp(log_totals[token, head] - top)
        for index in range(len(log_mass)):
            total += math.exp(log_mass[index, token, head] - top)
        out[token, head] = top + math.log(total)


def scan_totals(log_mass: Array, log_totals: Array) -> Array:
    """[N, W, H], [W, H] -> [W, H]."""
    shape = expect("log_totals", log_totals, (None, None))
    expect("log_mass", log_mass, (None, *shape))
    out = empty(*shape)
    launch_per_element(scan_totals_kernel, *log_totals.shape, log_mass, log_totals, out)
    return out


@cuda.jit
def scan_votes_kernel(log_mass: Array, log_totals: Array, power: float, out: Array) -> None:
    """A thread block for each chunk, with its queries' heads in one row."""
    mass, top, total = log_mass[block_index()[0]], LOWEST, ZERO
    for query in range(thread_index(), len(mass), cuda.blockDim.x):
        top = max(top, power * (mass[query] - log_totals[query]))
    top = block_max(top)
    for query in range(thread_index(), len(mass), cuda.blockDim.x):
        total += math.exp(power * (mass[query] - log_totals[query]) - top)
    total = block_sum(total)
    if thread_index() == 0:
        out[block_index()[0]] = top + math.log(total / float32(len(mass)))


def scan_votes(log_mass: Array, log_totals: Array, power: float) -> Array:
    """[N, W, H], [W, H] -> [N]."""
    shape = expect("log_totals", log_totals, (None, None))
    chunks, _, _ = expect("log_mass", log_mass, (None, *shape))
    out, flat = empty(chunks), (log_mass.reshape(chunks, log_totals.size), log_totals.reshape(-1))
    launch(scan_votes_kernel, (chunks,), threads_for(log_totals.size, most=1024), *flat, float(power), out)
    return out


@cuda.jit
def add_shares_kernel(shares: Array, log_mass: Array, log_totals: Array) -> None:
    (chunks, tokens, heads), (_, index) = log_mass.shape, element()
    if index < chunks * tokens:
        (chunk, token), total = divmod(index, tokens), ZERO
        for head in range(heads):
            total += math.exp(log_mass[chunk, token, head] - log_totals[token, head])
        shares[chunk, token] += total / float32(heads)


def add_shares(shares: Array, log_mass: Array, log_totals: Array) -> None:
    """[N, T], [N, T, H], [T, H]."""
    chunks, tokens, _ = expect("log_mass", log_mass, (None, *expect("log_totals", log_totals, (None, None))))
    expect("shares", shares, (chunks, tokens))
    launch_per_element(add_shares_kernel, 1, chunks * tokens, shares, log_mass, log_totals)
