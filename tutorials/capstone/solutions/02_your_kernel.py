"""A solution to the exercise of capstone lesson 2."""

import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import math

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numba import cuda, float32

from cuda_kernels.dialect import LOWEST, ZERO
from refimpl import ops
from refimpl.course.twin_exercise import check_twin
from refimpl.ops.types import BlockTable, Rows

NO_SCALES = np.empty((6, 2, 4, 0), np.float16)  # only quantised rows have any
seeded = settings(max_examples=6, derandomize=True, phases=[Phase.generate], database=None, deadline=None)


def case_of(chunks, position, kv_heads=1, unused=0, scale=32**-0.5):
    """The arguments of `attend`, for a query at `position` that sees these chunks, scattered over a pool."""
    rng = np.random.default_rng(position)
    q = rng.standard_normal((1, 2, 32), np.float32)
    keys, values = (Rows("f32", rng.standard_normal((6, kv_heads, 4, 32), np.float32), NO_SCALES) for _ in "kv")
    blocks, starts = rng.permutation(6)[: len(chunks)], 4 * np.array(chunks)
    table = BlockTable(*(np.append(column, unused * [-1]).astype(np.int32) for column in (blocks, starts)))
    return q, keys, values, table, np.array([position], np.int32), scale


@cuda.jit
def attention_kernel(q, keys, values, blocks, starts, position, scale, out):
    head, dim = cuda.blockIdx.x, cuda.threadIdx.x
    kv_head = head // (q.shape[0] // keys.shape[1])
    scores = cuda.shared.array(4, float32)
    top, total, weighted = LOWEST, ZERO, ZERO
    for entry in range(len(blocks)):
        block, visible = blocks[entry], min(4, position - starts[entry] + 1)
        if dim < visible:
            product = ZERO
            for index in range(q.shape[1]):
                product += q[head, index] * keys[block, kv_head, dim, index]
            scores[dim] = scale * product
        cuda.syncthreads()  # no score is read before it is written
        for row in range(visible):
            new_top = max(top, scores[row])
            shrink, weight = math.exp(top - new_top), math.exp(scores[row] - new_top)
            top, total = new_top, total * shrink + weight
            weighted = weighted * shrink + weight * values[block, kv_head, row, dim]
        cuda.syncthreads()  # nor overwritten while it is still being read
    if total > 0:
        out[head, dim] = weighted / total


def my_attend(q, keys, values, table, positions, scale):
    used, out = table.blocks >= 0, np.empty_like(q[0])
    arguments = keys.codes, values.codes, table.blocks[used], table.starts[used], int(positions[0]), np.float32(scale)
    attention_kernel[out.shape](q[0], *arguments, out)
    return out[None]


@seeded
@given(position=st.integers(12, 30), unused=st.integers(0, 2), scale=st.floats(0.05, 0.5))
def test_twin(attend, position, unused, scale):
    case = case_of([0, position // 4], position, kv_heads=2, unused=unused, scale=scale)
    assert np.allclose(attend(*case), ops.attend(*case), rtol=0, atol=1e-4)


print(check_twin((my_attend, test_twin)))
