"""Getting stored rows into registers as float16 pairs, which is what the tensor cores take.

A few lanes share each row. They cut it into *runs*, each of one load, and take runs in turn, so that their loads
lie side by side. With 4 lanes and float16, a run is 8 dimensions:

    dimensions   0-7   8-15   16-23   24-31   32-39   ...
    lane         0     1      2       3       0       ...

`mma` would deal the dimensions out differently, but a dot product does not mind their order as long as both sides
agree. So the rows need no rearranging: the queries and the outputs follow `dim_of` instead.
"""

from functools import cache
from typing import NamedTuple

from cuda_kernels.dialect import DeviceFunction, Word, device_function
from cuda_kernels.ops.attention.problem import Problem
from cuda_kernels.primitives import address, load_half, load_words, multiply_add_halves, multiply_halves, permute_bytes
from cuda_kernels.runtime import allows_wide_loads
from refimpl.ops.formats import FORMATS, GROUP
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


DECODERS = {"f16": _decode_f16, "q8_0": _decode_q8_0, "q4_0": _decode_q4_0}


def loads_as_halves(problem: Problem, kv: str) -> bool:
    aligned = allows_wide_loads(problem.keys.codes) and allows_wide_loads(problem.values.codes)
    return kv in DECODERS and problem.q.shape[2] in HEAD_SIZES and aligned


class Share(NamedTuple):
    """One lane's part of a row."""

    shape: tuple[int, int]  # of the local uint32 array that holds it: runs, and words in each
    fetch: DeviceFunction  # (codes [C, ...], scales [C, ...], row, first dimension, lane, share): fill `share`
    pair: DeviceFunction  # (share, index) -> its elements 2 * index and the next, as float16
    dim_of: DeviceFunction  # (lane, index) -> the dimension of its element `index`, from the first


@cache
def row_share(kv: str, size: int, width: int, lanes: int, once: bool) -> Share:
    """For `lanes` lanes that share `width` dimensions of rows of `size`."""
    bits, quantised = FORMATS[kv].bits, FORMATS[kv].quantised
    run = min(128 // bits, width // lanes)  # 16 bytes, if the row is long enough
    runs, words = width // (lanes * run), run * bits // 32
    run_bytes, row_bytes, scale_row_bytes = 4 * words, size * bits // 8, 2 * size // GROUP
    load, decode = load_words(words, once), DECODERS[kv]

    @device_function
    def dim_of(lane: int, index: int) -> int:
        return (index // run * lanes + lane) * run + index % run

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

    return Share((runs, words + quantised), fetch, pair, dim_of)
