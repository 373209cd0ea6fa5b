"""Getting stored rows into registers as float16 pairs, which is what the tensor cores take.

A few lanes share each row. They cut it into *runs*, each of one load, and take runs in turn, so that their loads
lie side by side. With 4 lanes and float16, a run is 8 dimensions:

    dimensions   0-7   8-15   16-23   24-31   32-39   ...
    lane         0     1      2       3       0       ...

`mma` would deal the dimensions out differently, but a dot product does not mind their order as long as both sides
agree. So the rows need no rearranging: the queries and the outputs follow `dim_of` instead.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from cuda_kernels.dialect import DeviceFunction, Word, device_function, uint32
from cuda_kernels.ops.attention.problem import Problem
from cuda_kernels.primitives import address, load_half, load_words, multiply_add_halves, multiply_halves, permute_bytes
from cuda_kernels.runtime import allows_wide_loads, ceil_div
from refimpl.ops.formats import tq3
from refimpl.ops.formats.kv import FORMATS, GROUP, KVFormat
from refimpl.ops.types import Array

HEAD_SIZES = (64, 128, 256, 512)
LOW_HALVES, HIGH_HALVES = 0x5410, 0x7632  # for `permute_bytes`: that half of each of two words

# A decoder gives pair `index` of a run. A quantised run ends with a word that holds its scale.
# Converting an integer is slow, but the float16 with the bits 0x6400 + n is 1024 + n, for n up to 1023.


@device_function
def _decode_f16(run: Array, index: int) -> Word:
    return run[index]


@device_function
def _scaled(pair: Word, run: Array) -> Word:
    scale = run[len(run) - 1]
    return multiply_halves(pair, permute_bytes(scale, scale, LOW_HALVES))


@device_function
def _decode_q8_0(run: Array, index: int) -> Word:
    unsigned = run[index // 2] ^ 0x80808080  # each code + 128
    shifted = permute_bytes(unsigned, 0x64, 0x4342 if index % 2 else 0x4140)
    return _scaled(multiply_add_halves(shifted, 0x3C003C00, 0xE480E480), run)  # * (1, 1) - (1152, 1152)


@device_function
def _decode_q4_0(run: Array, index: int) -> Word:
    twice = permute_bytes(run[index // 4], 0, 0x1111 * (index % 4))
    shifted = twice & 0x00F0000F | 0x64006400  # 1024 + the first code, 1024 + 16 * the second
    return _scaled(multiply_add_halves(shifted, 0x2C003C00, 0xD480E408), run)  # * (1, 1/16) - (1032, 72)


class Share(NamedTuple):
    """One lane's part of a row."""

    shape: tuple[int, int]  # of the local uint32 array that holds it: runs, and words in each
    fetch: DeviceFunction  # (codes [C, ...], scales [C, ...], row, first dimension, lane, share): fill `share`
    prepare: DeviceFunction  # (share): work that all its pairs need, once the loads have arrived
    pair: DeviceFunction  # (share, index) -> its elements 2 * index and the next, as float16
    dim_of: DeviceFunction  # (lane, index) -> the dimension of its element `index`, from the first


def _make_dim_of(run: int, lanes: int) -> DeviceFunction:
    @device_function
    def dim_of(lane: int, index: int) -> int:
        return (index // run * lanes + lane) * run + index % run

    return dim_of


@device_function
def _ready_as_loaded(share: Array) -> None:
    pass


def _share_in_order(decode: DeviceFunction, stored: KVFormat, size: int, dims: int, lanes: int, once: bool) -> Share:
    """For a format whose codes lie one after another."""
    bits, quantised = stored.bits, stored.quantised
    run = min(128 // bits, dims // lanes)  # 16 bytes, if the row is long enough
    runs, words = dims // (lanes * run), run * bits // 32
    run_bytes, row_bytes, scale_row_bytes = 4 * words, stored.code_bytes(size), 2 * stored.scales_per_row(size)
    load = load_words(words, once)

    @device_function
    def fetch(codes: Array, scales: Array, row: int, first_dim: int, lane: int, share: Array) -> None:
        own_dim = first_dim + lane * run
        own_codes = address(codes) + row * row_bytes + own_dim * bits // 8
        for turn in range(runs):
            loaded = load(own_codes + turn * lanes * run_bytes)
            for word in range(words):
                share[turn, word] = loaded[word]
            if quantised:
                own_scales = address(scales) + row * scale_row_bytes + own_dim // GROUP * 2
                share[turn, words] = load_half(own_scales + turn * lanes * run // GROUP * 2)

    @device_function
    def pair(share: Array, index: int) -> Word:
        return decode(share[2 * index // run], index % (run // 2))

    return Share((runs, words + quantised), fetch, _ready_as_loaded, pair, _make_dim_of(run, lanes))


# tq3_0's codes index a table of 8 centroids, and `permute_bytes` is a lookup in a table of 8 bytes, for four nibbles
# at once. So one lookup finds the low bytes of four float16 values, and another their high bytes.
# A centroid is the sum of two float16 here. With one, its error would be the same in every row, and not average out.
_ROUNDED = tq3.CENTROIDS.astype(np.float16)
CENTROID_PAIRS = tuple(_ROUNDED.view(np.uint32).tolist())
REMAINDER_PAIRS = tuple((tq3.CENTROIDS - _ROUNDED).astype(np.float16).view(np.uint32).tolist())


@device_function
def _scaled_centroids(pair: int, run: Array) -> Word:
    scale = run[len(run) - 1]
    twice = permute_bytes(scale, scale, LOW_HALVES)
    return multiply_add_halves(twice, CENTROID_PAIRS[pair], multiply_halves(twice, REMAINDER_PAIRS[pair]))


def _share_tq3_0(stored: KVFormat, size: int, dims: int, lanes: int, once: bool) -> Share:
    """A lane has one run, of 8 to 64 elements. Its words are, in order:

        from `prepare`    the table's low bytes (2 words) and high bytes (2), then the codes, one in each nibble
        from `fetch`      the low plane, the high plane, how many eights of other lanes precede it there, the scale

    The two planes share lines of the cache, so their loads go through L1 even for a row that is read `once`.
    """
    run, row_bytes, scale_row_bytes = dims // lanes, stored.code_bytes(size), 2 * stored.scales_per_row(size)
    eights, low_words, high_words = run // 8, ceil_div(run, 16), ceil_div(run, 32)
    codes_at, low_at, high_at, skipped_at, scale_at = accumulate([4, eights, low_words, high_words, 1])
    load_low, load_high = load_words(low_words), load_words(high_words)

    @device_function
    def fetch(codes: Array, scales: Array, row: int, first_dim: int, lane: int, share: Array) -> None:
        own_dim, own_row = first_dim + lane * run, address(codes) + row * row_bytes
        low, high = load_low(own_row + own_dim // 16 * 4), load_high(own_row + size // 4 + own_dim // 32 * 4)
        for word in range(low_words):
            share[0, low_at + word] = low[word]
        for word in range(high_words):
            share[0, high_at + word] = high[word]
        share[0, skipped_at] = lane * eights % 4  # shifting by it here would wait for the loads
        share[0, scale_at] = load_half(address(scales) + row * scale_row_bytes + own_dim // GROUP * 2)

    @device_function
    def prepare(share: Array) -> None:
        own = share[0]
        for half in range(2):
            first, second = _scaled_centroids(2 * half, own), _scaled_centroids(2 * half + 1, own)
            own[half], own[2 + half] = permute_bytes(first, second, 0x6420), permute_bytes(first, second, 0x7531)
        for eight in range(eights):
            low = uint32(own[low_at + eight // 2] >> own[skipped_at] % 2 * 2) >> eight % 2 * 2
            high = uint32(own[high_at + eight // 4] >> own[skipped_at]) >> eight % 4 << 2
            own[codes_at + eight] = low & 0x33333333 | high & 0x44444444

    @device_function
    def pair(share: Array, index: int) -> Word:
        own = share[0]
        four = own[codes_at + index // 4] >> index // 2 % 2 * 16
        low_bytes, high_bytes = permute_bytes(own[0], own[1], four), permute_bytes(own[2], own[3], four)
        return permute_bytes(low_bytes, high_bytes, 0x7362 if index % 2 else 0x5140)

    return Share((1, scale_at + 1), fetch, prepare, pair, _make_dim_of(run, lanes))


class Unpacker(NamedTuple):
    share: Callable[[KVFormat, int, int, int, bool], Share]
    shortest_run: int  # elements


UNPACKERS = {
    "f16": Unpacker(partial(_share_in_order, _decode_f16), 2),
    "q8_0": Unpacker(partial(_share_in_order, _decode_q8_0), 4),
    "q4_0": Unpacker(partial(_share_in_order, _decode_q4_0), 8),
    "tq3_0": Unpacker(_share_tq3_0, 8),
}


def loads_as_halves(problem: Problem, kv: str) -> bool:
    aligned = allows_wide_loads(problem.keys.codes) and allows_wide_loads(problem.values.codes)
    return kv in UNPACKERS and problem.q.shape[2] in HEAD_SIZES and aligned


@cache
def row_share(kv: str, size: int, dims: int, lanes: int, once: bool) -> Share:
    """For `lanes` lanes that share `dims` dimensions of rows of `size`."""
    return UNPACKERS[kv].share(FORMATS[kv], size, dims, lanes, once)
