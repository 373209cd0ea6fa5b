"""Fetching the chosen experts. The cold ones lie in pinned host memory, which a kernel reads like any other array.

So the host never learns the choice, and a decoding step stays one CUDA graph.
"""

import math

import numpy as np

from cuda_kernels.checks import INT32, expect, require
from cuda_kernels.dialect import Kernel, block_index, cuda, int32, specialised, thread_index, uint64
from cuda_kernels.runtime import backend, ceil_div, element, empty, launch, launch_per_element, threads_for
from refimpl.ops.types import Array

BYTES = (np.dtype(np.uint8),)
NONE = -1  # fills the end of the list of wanted experts
WIDEST_WORD = 8  # bytes
THREADS, WORDS = 128, 16  # in a thread block, and that each asks for before it stores the first
STRETCH = THREADS * WORDS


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
    """A thread block copies a stretch of one part. Its reads are coalesced, which matters over PCIe too."""
    place, stretch, _ = block_index()
    expert, index, first, before = wanted[place], 0, stretch * STRETCH, 0
    if not 0 <= expert < len(homes):
        return
    while first >= parts[index].shape[1]:
        size = parts[index].shape[1]
        index, first, before = index + 1, first - (size + STRETCH - 1) // STRETCH * STRETCH, before + size
    home, own, words = homes[expert], first + thread_index(), cuda.local.array(WORDS, uint64)
    source = hot[home, before + own :] if home < len(hot) else cold[home - len(hot), before + own :]
    target = parts[index][expert, own:]
    for turn in range(WORDS):
        words[turn] = source[turn * THREADS] if turn * THREADS < len(target) else uint64(0)
    for turn in range(WORDS):
        if turn * THREADS < len(target):
            target[turn * THREADS] = words[turn]


fetch_kernel.most_registers = 64  # so that all of one token's thread blocks run at once


def fetch_experts(chosen: Array, homes: Array, hot: Array, cold: Array, parts: tuple[Array, ...]) -> None:
    """chosen [T, K], homes [X], hot and cold [rows, bytes], and parts [X, their share of those bytes]."""
    expect("chosen", chosen, (None, None), INT32)
    (experts,) = expect("homes", homes, (None,), INT32)
    sizes = [expect("each part", part, (experts, None), BYTES)[1] for part in parts]
    hot_rows, _ = expect("hot", hot, (None, sum(sizes)), BYTES)
    expect("cold", cold, (experts - hot_rows, sum(sizes)), BYTES)
    arrays = hot, cold, *parts
    require(all(array.flags.c_contiguous for array in arrays), "hot, cold and the parts must be contiguous")

    wanted = picks = chosen.ravel()
    if len(chosen) > 1:  # one token picks no expert twice
        wanted = empty(min(chosen.size, experts), dtype=np.int32)
        launch(make_wanted_kernel(experts), (1,), threads_for(experts), picks, wanted)

    word = math.gcd(WIDEST_WORD, *sizes, *map(backend().address, arrays))
    hot, cold, *targets = (array.view(f"u{word}") for array in arrays)
    stretches = sum(ceil_div(target.shape[1], STRETCH) for target in targets)
    launch(fetch_kernel, (len(wanted), stretches), THREADS, wanted, homes, hot, cold, tuple(targets))
