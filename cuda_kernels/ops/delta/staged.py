"""The delta rule with its inputs staged in shared memory, in one launch.

Tokens must go one after another, so what counts is the wait within each. In `plain.py` that is a trip to global
memory and two sums over lanes, the second waiting for the first. Here a thread block fetches 32 tokens' worth at
once, and both sums are taken of the old memory M, side by side:

    correction = strength * (v - decay * k M)
    q (decay * M + k correction) = decay * q M + (q . k) * correction
"""

import math

from cuda_kernels.dialect import (
    FLOATS,
    ZERO,
    Address,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    int32,
    specialised,
    thread_index,
)
from cuda_kernels.ops.delta.inputs import Inputs, decay_and_strength, key_head_of, unit_gain
from cuda_kernels.primitives import (
    address,
    in_shared,
    keep,
    load_four,
    load_two,
    rounded_product,
    shuffle_xor,
    store_two,
)
from cuda_kernels.reductions import quad_sum
from cuda_kernels.runtime import launch
from refimpl.ops.types import Array

THREADS, TEAM = 128, 8  # a team of lanes shares two columns of the memory, or while staging, one token
TEAMS = THREADS // TEAM
COLUMNS = 2 * TEAMS  # for each thread block
OWN_VALUES = COLUMNS // TEAM  # that a lane stages for a token
TOKENS = 32  # staged at once
LARGEST_KEY = 128


def serves(inputs: Inputs, new_state: Array) -> bool:
    _, key_size, value_size = inputs.state.shape
    return key_size % (4 * TEAM) == 0 and key_size <= LARGEST_KEY and value_size % COLUMNS == 0


@device_function
def team_sum(x: float) -> float:
    x = quad_sum(x)
    return x + shuffle_xor(x, 4)


@device_function
def row_of(index: int) -> int:
    """Of the memory, for this lane's element `index`. They come in fours, so that one load brings four of a key."""
    return (index // 4 * TEAM + thread_index() % TEAM) * 4 + index % 4


def _record_length(key_size: int) -> int:
    """Floats staged for a token: its key, its query, the values, and then decay, strength, q . k and a gap."""
    return 2 * key_size + COLUMNS + 4


@specialised
def make_kernel(key_size: int) -> Kernel:
    share, query_gain, record_length = key_size // TEAM, float32(1 / math.sqrt(key_size)), _record_length(key_size)
    values_at, gates_at = 2 * key_size, 2 * key_size + COLUMNS

    @device_function
    def own_dot(left: Array, right: Array) -> float:
        total = ZERO
        for index in range(share):
            total += left[index] * right[index]
        return total

    @device_function
    def stage_token(inputs: Inputs, token: int, stage: Array, record: int) -> None:
        """One team does this. All its loads come first, so that their waits overlap."""
        (part, head, _), member = block_index(), thread_index() % TEAM
        key, query = cuda.local.array(share, float32), cuda.local.array(share, float32)
        values, key_head = cuda.local.array(OWN_VALUES, float32), key_head_of(inputs, head)
        for index in range(share):
            key[index] = inputs.k[token, key_head, index * TEAM + member]
            query[index] = inputs.q[token, key_head, index * TEAM + member]
        for index in range(OWN_VALUES):
            values[index] = inputs.v[token, head, part * COLUMNS + index * TEAM + member]
        decay, strength = decay_and_strength(inputs, token, head)

        sums = team_sum(own_dot(key, key)), team_sum(own_dot(query, query)), team_sum(own_dot(query, key))
        gains = unit_gain(sums[0]), unit_gain(sums[1]) * query_gain
        for index in range(share):
            stage[record + index * TEAM + member] = key[index] * gains[0]
            stage[record + key_size + index * TEAM + member] = query[index] * gains[1]
        for index in range(OWN_VALUES):
            stage[record + values_at + index * TEAM + member] = values[index]
        if member == 0:
            gates = record + gates_at
            stage[gates], stage[gates + 1], stage[gates + 2] = decay, strength, sums[2] * gains[0] * gains[1]

    @device_function
    def advance(memory: Array, record: Address) -> tuple[float, float]:
        """Take both columns through one token, and return what its query reads from each."""
        key, query = cuda.local.array(share, float32), cuda.local.array(share, float32)
        for first in range(0, share, 4):
            keep(load_four(record + 4 * row_of(first)), key[first:])
            keep(load_four(record + 4 * (key_size + row_of(first))), query[first:])
        decay, strength, overlap, _ = load_four(record + 4 * gates_at)
        values = load_two(record + 4 * (values_at + 2 * (thread_index() // TEAM)))

        sums = cuda.local.array((2, 2), float32)
        for side in range(2):
            sums[side, 0], sums[side, 1] = own_dot(key, memory[side]), own_dot(query, memory[side])
        for step in range(3):  # four `team_sum`s, in step
            for side in range(2):
                sums[side, 0] += shuffle_xor(sums[side, 0], 1 << step)
                sums[side, 1] += shuffle_xor(sums[side, 1], 1 << step)
        for side in range(2):
            correction = strength * (values[side] - decay * sums[side, 0])
            sums[side, 1] = decay * sums[side, 1] + overlap * correction
            for index in range(share):
                memory[side, index] = rounded_product(decay, memory[side, index]) + key[index] * correction
        return sums[0, 1], sums[1, 1]

    @cuda.jit
    def staged_delta_rule_kernel(inputs: Inputs, new_state: Array, out: Array) -> None:
        stage = cuda.shared.array(0, FLOATS)  # sized at launch, as that kind is aligned for wide loads
        (part, head, _), (team, member) = block_index(), divmod(thread_index(), TEAM)
        column, memory = part * COLUMNS + 2 * team, cuda.local.array((2, share), float32)
        for index in range(share):
            for side in range(2):
                memory[side, index] = inputs.state[head, row_of(index), column + side]

        target = address(out) + head * out.strides[1] + 4 * column
        for first in range(0, len(out), TOKENS):
            count = min(TOKENS, len(out) - first)
            for turn in range(TOKENS // TEAMS):
                place = turn * TEAMS + team
                if turn * TEAMS < count:  # spare teams repeat the last token, as a warp shuffles as one
                    stage_token(inputs, first + min(place, count - 1), stage, place * record_length)
            cuda.syncthreads()
            record = in_shared(address(stage))
            for _ in range(int32(count)):
                left, right = advance(memory, record)
                if member == 0:
                    store_two(target, left, right)
                record, target = record + 4 * record_length, target + out.strides[0]
            cuda.syncthreads()

        for index in range(share):
            for side in range(2):
                new_state[head, row_of(index), column + side] = memory[side, index]

    return staged_delta_rule_kernel


def run(inputs: Inputs, new_state: Array, out: Array) -> None:
    heads, key_size, value_size = new_state.shape
    grid, shared_bytes = (value_size // COLUMNS, heads), 4 * TOKENS * _record_length(key_size)
    launch(make_kernel(key_size), grid, THREADS, inputs, new_state, out, shared_bytes=shared_bytes)
