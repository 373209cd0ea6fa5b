"""From stored keys to the float16 that the scan multiplies: unpacked, transformed back and turned back, in one pass."""

import math

import numpy as np

from cuda_kernels.dialect import WARP, Kernel, block_index, cuda, device_function, float32, specialised, thread_index
from cuda_kernels.ops.formats import READERS, Stored, stored
from cuda_kernels.ops.tq3 import FLIPS
from cuda_kernels.primitives import rounded_product, shuffle_xor, sync_warp
from cuda_kernels.runtime import empty, launch
from refimpl.ops.formats.kv import FORMATS
from refimpl.ops.types import Array, Rows

WARPS = 4


@specialised
def make_turn_back_kernel(kv: str, size: int) -> Kernel:
    """A warp takes a row, and a lane every 32nd element of it."""
    read, each, most_pairs = READERS[kv], size // WARP, size // 2
    rotated, randomised = FORMATS[kv].key_rotation is not None, FORMATS[kv].key_rotation == "randomised"
    piece = FORMATS[kv].group if randomised else size  # elements that were rotated together
    rounds_in_a_lane, gain = (piece // WARP).bit_length() - 1, float32(piece**-0.5)
    first_flip, second_flip = FLIPS

    @device_function
    def hadamard(own: Array) -> None:
        """As in `hadamard.py`. Partners under 32 apart are in other lanes, and the rest in this lane's registers."""
        for step in range(5):
            sign = float32(-1) if thread_index() & 1 << step else float32(1)
            for index in range(each):
                own[index] = shuffle_xor(own[index], 1 << step) + sign * own[index]
        for step in range(rounds_in_a_lane):
            for index in range(each):
                if not index & 1 << step:
                    partner = index | 1 << step
                    own[index], own[partner] = own[index] + own[partner], own[index] - own[partner]
        for index in range(each):
            own[index] *= gain

    @cuda.jit
    def turn_back_kernel(keys: Stored, starts: Array, frequencies: Array, out: Array) -> None:
        turns = cuda.shared.array((2, most_pairs), float32)
        heads = cuda.shared.array((WARPS, size), float32)
        (number, kv_head, _), (warp, lane), pairs = block_index(), divmod(thread_index(), WARP), len(frequencies)
        for pair in range(thread_index(), pairs, WARPS * WARP):  # the whole chunk turns by the same angles
            angle = rounded_product(float32(-starts[number]), frequencies[pair])
            turns[0, pair], turns[1, pair] = math.cos(angle), math.sin(angle)
        cuda.syncthreads()

        own, head = cuda.local.array(each, float32), heads[warp]
        for row in range(warp, out.shape[2], WARPS):
            for index in range(each):
                own[index] = read(keys, (number, kv_head, row), index * WARP + lane)
                if randomised:
                    own[index] = second_flip(own[index], index * WARP + lane)
            if rotated:
                hadamard(own)
            for index in range(each):
                if randomised:
                    own[index] = first_flip(own[index], index * WARP + lane)
                head[index * WARP + lane] = own[index]
            sync_warp()
            for pair in range(lane, pairs, WARP):
                a, b, cos, sin = head[pair], head[pair + pairs], turns[0, pair], turns[1, pair]
                head[pair], head[pair + pairs] = a * cos - b * sin, b * cos + a * sin
            sync_warp()
            for index in range(each):
                out[number, kv_head, row, index * WARP + lane] = head[index * WARP + lane]

    return turn_back_kernel


def turn_back(keys: Rows, size: int, starts: Array, frequencies: Array) -> Array:
    """-> float16 [N, G, C, D]. D is a power of two, and at least 32."""
    out = empty(*keys.codes.shape[:3], size, dtype=np.float16)
    kernel = make_turn_back_kernel(keys.format, size)
    launch(kernel, out.shape[:2], WARPS * WARP, stored(keys), starts, frequencies, out)
    return out
