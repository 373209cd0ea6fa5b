"""Writing quantised weights out as floats: an embedding's rows, and slabs for cuBLAS to multiply a long batch by."""

import numpy as np

from cuda_kernels.dialect import NAN, Kernel, block_index, cuda, float32, specialised, thread_index, uint32
from cuda_kernels.ops.quantised.formats import PIECE
from cuda_kernels.ops.quantised.packing import PackedMatrix
from cuda_kernels.ops.quantised.pieces import MOST_WORDS, make_decode, make_load
from cuda_kernels.primitives import bits_of_float, pack_bfloats
from cuda_kernels.runtime import backend, ceil_div, element, empty, launch, launch_per_element
from refimpl.ops.types import Array

THREADS = 128
SLAB_BYTES = 256 << 20  # the most that is dequantised at a time


@specialised
def make_embed_kernel(format: str, pieces: int) -> Kernel:
    load, decode = make_load(format, pieces), make_decode(format)

    @cuda.jit
    def quantised_embed_kernel(planes: tuple, rows: int, ids: Array, out: Array) -> None:
        words, weights = cuda.local.array(MOST_WORDS, uint32), cuda.local.array(PIECE, float32)
        token, piece = element()
        if piece < pieces:
            known = 0 <= ids[token] < rows
            load(planes, ids[token] if known else 0, piece, words)
            decode(planes, piece, words, weights)
            for index in range(PIECE):
                out[token, piece * PIECE + index] = weights[index] if known else NAN

    return quantised_embed_kernel


def embed(table: PackedMatrix, ids: Array) -> Array:
    """table [V, E], ids [T] -> float32 [T, E]."""
    out, pieces = empty(len(ids), table.shape[1]), table.shape[1] // PIECE
    launch_per_element(make_embed_kernel(table.format, pieces), len(ids), pieces, table.planes, len(table), ids, out)
    return out


@specialised
def make_slab_kernel(format: str, to_bfloat: bool) -> Kernel:
    """A thread decodes a piece. The words then change hands in shared memory, so that the stores are coalesced."""
    load, decode, size = make_load(format, 0), make_decode(format), PIECE // 2 if to_bfloat else PIECE
    padded = size + 1  # or every lane would write to the same bank

    @cuda.jit
    def slab_kernel(planes: tuple, first_piece: int, out: Array) -> None:
        words, weights = cuda.local.array(MOST_WORDS, uint32), cuda.local.array(PIECE, float32)
        staged = cuda.shared.array((THREADS, padded), uint32)
        start, thread = block_index()[0] * THREADS, thread_index()
        piece = first_piece + min(start + thread, len(out) // size - 1)
        load(planes, 0, piece, words)  # as if the matrix were one long row
        decode(planes, piece, words, weights)
        for word in range(size):
            if to_bfloat:
                staged[thread, word] = pack_bfloats(weights[2 * word], weights[2 * word + 1])
            else:
                staged[thread, word] = bits_of_float(weights[word])
        cuda.syncthreads()
        for turn in range(size):
            place = turn * THREADS + thread
            if start * size + place < len(out):
                out[start * size + place] = staged[place // size, place % size]

    return slab_kernel


def by_slabs(x: Array, weight: PackedMatrix) -> Array:
    """Contiguous x [T, in] in bfloat16 or float32 -> [T, out]. The weights are dequantised to the same type."""
    (outputs, inputs), products = weight.shape, []
    rows = min(outputs, max(1, SLAB_BYTES // (inputs * x.itemsize)))
    kernel, room = make_slab_kernel(weight.format, x.itemsize == 2), empty(rows, inputs, dtype=x.dtype)
    for first in range(0, outputs, rows):
        slab = room[: outputs - first]
        grid = (ceil_div(slab.size // PIECE, THREADS),)
        launch(kernel, grid, THREADS, weight.planes, first * inputs // PIECE, slab.ravel().view(np.uint32))
        products.append(backend().matmul(x, slab))
    return products[0] if len(products) == 1 else backend().arrays.concatenate(products, axis=1)
