"""The delta rule with its inputs staged in shared memory, in one launch.

Tokens must go one after another, so what counts is the wait within each. In `plain.py` that includes a trip to
global memory for the key and the query. Here a thread block fetches 32 tokens' worth at once, and a lane holds two
columns of the memory, which share each read.
"""

import math
from typing import NamedTuple

from cuda_kernels.dialect import (
    FLOATS,
    ONE,
    ZERO,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    specialised,
    thread_index,
)
from cuda_kernels.ops.delta.inputs import Inputs, decay_and_strength, key_head_of, unit_gain
from cuda_kernels.primitives import address, float_from_bits, in_shared, load_shared, shuffle_xor
from cuda_kernels.reductions import quad_sum
from cuda_kernels.runtime import launch
from refimpl.ops.types import Array

THREADS, TEAM = 128, 8  # a team of lanes shares two columns of the memory, or while staging, one token
TEAMS = THREADS // TEAM
COLUMNS = 2 * TEAMS  # for each thread block
OWN_VALUES = COLUMNS // TEAM  # that a lane stages for a token
TOKENS = 32  # staged at once
LARGEST_KEY = 128


class Stage(NamedTuple):
    directions: Array  # each token's key and query at length 1, one after another: [TOKENS * 2 * Dk]
    values: Array  # [TOKENS, COLUMNS]
    gates: Array  # [TOKENS, 2]: decay and strength


def serves(inputs: Inputs) -> bool:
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


@specialised
def make_kernel(key_size: int) -> Kernel:
    share, query_gain = key_size // TEAM, float32(1 / math.sqrt(key_size))

    @device_function
    def stage_direction(own: Array, gain: float, stage: Stage, number: int) -> None:
        squares = ZERO
        for index in range(share):
            squares += own[index] * own[index]
        gain *= unit_gain(team_sum(squares))
        for index in range(share):
            stage.directions[number * key_size + index * TEAM + thread_index() % TEAM] = own[index] * gain

    @device_function
    def stage_token(inputs: Inputs, token: int, place: int, stage: Stage) -> None:
        """One team does this. All its loads come first, so that their waits overlap."""
        (part, head, _), member = block_index(), thread_index() % TEAM
        key, query = cuda.local.array(share, float32), cuda.local.array(share, float32)
        values = cuda.local.array(OWN_VALUES, float32)
        key_head = key_head_of(inputs, head)
        for index in range(share):
            key[index] = inputs.k[token, key_head, index * TEAM + member]
            query[index] = inputs.q[token, key_head, index * TEAM + member]
        for index in range(OWN_VALUES):
            values[index] = inputs.v[token, head, part * COLUMNS + index * TEAM + member]
        decay, strength = decay_and_strength(inputs, token, head)

        stage_direction(key, ONE, stage, 2 * place)
        stage_direction(query, query_gain, stage, 2 * place + 1)
        for index in range(OWN_VALUES):
            stage.values[place, index * TEAM + member] = values[index]
        if member == 0:
            stage.gates[place, 0], stage.gates[place, 1] = decay, strength

    @device_function
    def load_direction(stage: Stage, number: int, own: Array) -> None:
        for first in range(0, share, 4):
            words = load_shared(in_shared(address(stage.directions)) + 4 * (number * key_size + row_of(first)))
            for index in range(4):
                own[first + index] = float_from_bits(words[index])

    @device_function
    def dot(left: Array, right: Array) -> float:
        even = odd = ZERO  # two chains of additions, each half as long
        for index in range(0, share, 2):
            even += left[index] * right[index]
            odd += left[index + 1] * right[index + 1]
        return team_sum(even + odd)

    @device_function
    def advance(memory: Array, stage: Stage, place: int) -> tuple[float, float]:
        """Take both columns through one token, and return what its query reads from each."""
        key, query = cuda.local.array(share, float32), cuda.local.array(share, float32)
        load_direction(stage, 2 * place, key)
        load_direction(stage, 2 * place + 1, query)
        decay, strength, team = stage.gates[place, 0], stage.gates[place, 1], thread_index() // TEAM
        recalled = dot(key, memory[0]), dot(key, memory[1])
        for side in range(2):
            correction = strength * (stage.values[place, 2 * team + side] - decay * recalled[side])
            for index in range(share):
                memory[side, index] = decay * memory[side, index] + key[index] * correction
        return dot(query, memory[0]), dot(query, memory[1])

    @cuda.jit
    def staged_delta_rule_kernel(inputs: Inputs, new_state: Array, out: Array) -> None:
        directions = cuda.shared.array(0, FLOATS)  # sized at launch, as that kind is aligned for wide loads
        values = cuda.shared.array((TOKENS, COLUMNS), float32)
        gates = cuda.shared.array((TOKENS, 2), float32)
        stage = Stage(directions, values, gates)
        (part, head, _), (team, member) = block_index(), divmod(thread_index(), TEAM)
        column, memory = part * COLUMNS + 2 * team, cuda.local.array((2, share), float32)
        for index in range(share):
            for side in range(2):
                memory[side, index] = inputs.state[head, row_of(index), column + side]

        for first in range(0, len(out), TOKENS):
            count = min(TOKENS, len(out) - first)
            for place in range(0, count, TEAMS):  # spare teams repeat the last token, as a warp shuffles as one
                stage_token(inputs, first + min(place + team, count - 1), place + team, stage)
            cuda.syncthreads()
            for place in range(count):
                left, right = advance(memory, stage, place)
                if member < 2:
                    out[first + place, head, column + member] = right if member else left
            cuda.syncthreads()

        for index in range(share):
            for side in range(2):
                new_state[head, row_of(index), column + side] = memory[side, index]

    return staged_delta_rule_kernel


def run(inputs: Inputs, new_state: Array, out: Array) -> None:
    heads, key_size, value_size = new_state.shape
    grid, shared_bytes = (value_size // COLUMNS, heads), 4 * TOKENS * 2 * key_size
    launch(make_kernel(key_size), grid, THREADS, inputs, new_state, out, shared_bytes=shared_bytes)
