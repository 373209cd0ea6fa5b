"""Fetching the chosen experts. The cold ones lie in pinned host memory, which a kernel reads like any other array.

So the host never learns the choice, and a decoding step stays one CUDA graph.
"""

import math

import numpy as np

from cuda_kernels.checks import INT32, expect, require
from cuda_kernels.dialect import Kernel, cuda, int32, specialised, thread_index
from cuda_kernels.runtime import backend, element, empty, launch, launch_per_element, threads_for
from refimpl.ops.types import Array

BYTES = (np.dtype(np.uint8),)
NONE = -1  # fills the end of the list of wanted experts
WIDEST_WORD = 8  # bytes that a thread copies


@cuda.jit
def count_kernel(chosen: Array, uses: Array) -> None:
    token, rank = element()
    if rank < chosen.shape[1] and 0 <= chosen[token, rank] < len(uses):
        cuda.atomic.add(uses, chosen[token, rank], 1)


def count_uses(chosen: Array, uses: Array) -> None:
    """chosen [T, K], uses [X]."""
    tokens, top_k = expect("chosen", chosen, (None, None), INT32)
    expect("uses", uses, (None,), [np.dtype(np.int64)])
    launch_per_element(count_kernel, tokens, top_k, chosen, uses)


@specialised
def make_wanted_kernel(experts: int) -> Kernel:
    @cuda.jit
    def wanted_kernel(picks: Array, wanted: Array) -> None:
        """One thread block lists each picked expert once. The order varies from run to run, and does not matter."""
        times = cuda.shared.array(experts, int32)
        listed = cuda.shared.array(1, int32)
        first, step = thread_index(), cuda.blockDim.x
        for expert in range(first, experts, step):
            times[expert] = 0
        for place in range(first, len(wanted), step):
            wanted[place] = NONE
        if first == 0:
            listed[0] = 0
        cuda.syncthreads()
        for pick in range(first, len(picks), step):
            if 0 <= picks[pick] < experts and cuda.atomic.add(times, picks[pick], 1) == 0:
                wanted[cuda.atomic.add(listed, 0, 1)] = picks[pick]

    return wanted_kernel


@cuda.jit
def fetch_kernel(wanted: Array, homes: Array, hot: Array, cold: Array, parts: tuple) -> None:
    """A thread for each word. Neighbours read neighbouring words, so the reads over PCIe are coalesced too."""
    place, column = element()
    expert = wanted[place]
    if expert != NONE and column < hot.shape[1]:
        home = homes[expert]
        word = hot[home, column] if home < len(hot) else cold[home - len(hot), column]
        for part in parts:
            if 0 <= column < part.shape[1]:
                part[expert, column] = word
            column -= part.shape[1]


def fetch_experts(chosen: Array, homes: Array, hot: Array, cold: Array, parts: tuple[Array, ...]) -> None:
    """chosen [T, K], homes [X], hot and cold [rows, bytes], and parts [X, their share of those bytes]."""
    expect("chosen", chosen, (None, None), INT32)
    (experts,) = expect("homes", homes, (None,), INT32)
    sizes = [expect("each part", part, (experts, None), BYTES)[1] for part in parts]
    hot_rows, _ = expect("hot", hot, (None, sum(sizes)), BYTES)
    expect("cold", cold, (experts - hot_rows, sum(sizes)), BYTES)
    arrays = hot, cold, *parts
    require(all(array.flags.c_contiguous for array in arrays), "hot, cold and the parts must be contiguous")

    wanted = empty(min(chosen.size, experts), dtype=np.int32)
    launch(make_wanted_kernel(experts), (1,), threads_for(experts), chosen.ravel(), wanted)

    word = math.gcd(WIDEST_WORD, *sizes, *map(backend().address, arrays))
    hot, cold, *targets = (array.view(f"u{word}") for array in arrays)
    launch_per_element(fetch_kernel, len(wanted), hot.shape[1], wanted, homes, hot, cold, tuple(targets))
