# %% [markdown]
# # 7. Tensor cores: one `mma`
#
# Rung 6 reads each byte once, and still takes many times as long as the memory needs. What is left is instructions:
# for each key and head, a chain of multiply-adds and five shuffles. A GPU's *tensor cores* can do 2,048 multiply-adds
# in one instruction, `mma` (matrix multiply-accumulate). **How can one instruction multiply two matrices, when a
# thread's registers hold only single numbers?**

# %%
import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import numpy as np
from numba import cuda, float32

from cuda_kernels.dialect import ZERO
from cuda_kernels.ops import LADDERS
from cuda_kernels.primitives import mma, pack_halves
from refimpl.conformance.cases import attention_case
from refimpl.course.kernel_diffs import show_rung
from refimpl.course.kernel_exercises import check_scores_kernel
from refimpl.course.kernel_pictures import draw_banks, draw_fragments
from refimpl.course.kernel_watcher import watching
from refimpl.course.optional import run_on_a_gpu
from refimpl.course.pictures import canvas, show
from refimpl.ops.types import BlockTable, Rows

# %% [markdown]
# ## Fragments
#
# A whole warp runs one `mma` together. It computes `A @ B + C`, where `A` is 16 x 16 and `B` is 16 x 8, both in
# float16, and `C` and the result are 16 x 8 in float32. No lane holds a whole matrix. Each holds a few elements of
# each, its *fragment*, and the hardware fixes which.
#
# Think of the warp as 8 *quads* of 4 *members*: `quad, member = divmod(lane, 4)`. Cut each matrix into squares of 8 x
# 8. In every square of `A` and `C`, a lane holds two neighbours in row `quad`: columns `2 * member` and the next. `B`
# is dealt out in the same way, but transposed. Two float16 numbers fill one 32-bit register, and `pack_halves` makes
# such a pair.
#
# Numba has no function for `mma`, so this one comes from the engine. It needs a card of *compute capability* 8.0 or
# more. That is NVIDIA's version number for a GPU's instructions: an A100 has 8.0, and an H100 9.0. In the simulator a
# Python twin stands in for it.


# %%
@cuda.jit
def one_mma(a, b, out):
    """a [16, 16] @ b [16, 8] -> out [16, 8], in one warp."""
    quad, member = divmod(cuda.threadIdx.x, 4)
    m = 2 * member
    a0 = pack_halves(a[quad, m], a[quad, m + 1])  # the top left square
    a1 = pack_halves(a[quad + 8, m], a[quad + 8, m + 1])  # bottom left
    a2 = pack_halves(a[quad, m + 8], a[quad, m + 9])  # top right
    a3 = pack_halves(a[quad + 8, m + 8], a[quad + 8, m + 9])  # bottom right
    b0 = pack_halves(b[m, quad], b[m + 1, quad])  # the top square
    b1 = pack_halves(b[m + 8, quad], b[m + 9, quad])  # the bottom one
    c0, c1, c2, c3 = mma(a0, a1, a2, a3, b0, b1, ZERO, ZERO, ZERO, ZERO)  # the last four are C, which is added
    out[quad, m], out[quad, m + 1] = c0, c1
    out[quad + 8, m], out[quad + 8, m + 1] = c2, c3


rng = np.random.default_rng(0)
a, b = (rng.integers(-9, 10, shape).astype(np.float32) for shape in [(16, 16), (16, 8)])  # exact in float16
out = np.zeros((16, 8), np.float32)
with watching() as traffic:
    one_mma[1, 32](a, b, out)
assert np.array_equal(out, a @ b)

# %% [markdown]
# This is the lane that holds each element, drawn from that run. Lane 6, which is member 2 of quad 1, is orange.

# %% tags=["plot"]
panels = canvas(4.6, columns=3, width_ratios=[2, 1, 1])
for axes, array, title in zip(panels, ["a", "b", "out"], ["A", "B", "C, and the result"], strict=True):
    draw_fragments(axes, traffic, array, lane=6)
    axes.set(title=title)
show("The lane that holds each element of A, B and C. A quad has a row of A and of C, and a column of B")

# %% [markdown]
# **Predict.** Lane 6 receives `out[1, 4]`, the dot product of row 1 of `A` and column 4 of `B`. Which lanes loaded
# those 32 numbers?

# %% tags=["answer"]
of_a = {access.thread for access in traffic.to("a") if access.place[0] == 1}
of_b = {access.thread for access in traffic.to("b") if access.place[1] == 4}
print(f"row 1 of A: lanes {sorted(of_a)}; column 4 of B: lanes {sorted(of_b)}")
assert of_a == {4, 5, 6, 7} and of_b == {16, 17, 18, 19}

# %% [markdown] tags=["answer"]
# Quad 1 loaded the row, and quad 4 the column. Lane 6 itself held only 4 of the 32. So `mma` moves data between lanes
# as well as multiplying, and like a shuffle it must be reached by all 32 lanes together.

# %% [markdown]
# ## Break it: bank conflicts
#
# Fast kernels keep their tiles in shared memory, and a fragment takes its elements from 8 different rows of a tile.
# That meets a new limit. Shared memory is made of 32 *banks*: word 0 is in bank 0, word 1 in bank 1, and word 32 in
# bank 0 again. Each bank serves one word at a time. If the lanes of a warp want different words from the same bank,
# they take turns, which is a *bank conflict*.
#
# This kernel loads `a0` from a tile of 8 rows and 32 words, where each word stands for a pair of float16. The *pitch*
# is the distance from one row to the next.


# %%
def make_kernel(pitch):
    @cuda.jit
    def load_fragment(words, out):
        tile, lane = cuda.shared.array((8, pitch), float32), cuda.threadIdx.x
        for row in range(8):
            tile[row, lane] = words[row, lane]  # along a row: 32 lanes in 32 banks
        cuda.syncthreads()
        quad, member = divmod(lane, 4)
        out[lane] = tile[quad, member]  # 4 words from each of 8 rows

    return load_fragment


# %% [markdown]
# **Predict.** With a pitch of 32, how many turns does the last line take? How many unused words at the end of each row
# would bring that down to one turn?

# %% tags=["answer"]
words, turns = rng.standard_normal((8, 32), np.float32), {}
for pitch in (32, 33, 34, 36):
    with watching() as traffic:
        make_kernel(pitch)[1, 32](words, np.zeros(32, np.float32))
    turns[pitch] = traffic.bank_conflicts()
    print(f"a pitch of {pitch}: {turns[pitch]}")
assert turns == {32: 8, 33: 4, 34: 2, 36: 1}

# %% tags=["answer", "plot"]
for axes, pitch in zip(canvas(4.2, rows=2), (32, 36), strict=True):
    draw_banks(axes, pitch)
    axes.set(title=f"Each word's bank with a pitch of {pitch}; the warp reads the orange ones")
show()

# %% [markdown] tags=["answer"]
# Eight turns. Every row starts in bank 0, so all 8 quads queue for banks 0 to 3, and the other 28 banks stand idle.
# With 4 words of *padding*, each row starts 4 banks further on, and the 32 lanes meet 32 different banks. The answers
# are the same either way, so no test would notice: only a count or a profiler does.

# %% [markdown]
# ## Rungs 7 to 10
#
# **Rung 7** prepares the way. It is rung 6 with *vectorised loads*: a lane fetches up to 16 bytes of a row in one
# instruction, and unpacks them in registers into the float16 pairs that `mma` takes. `row_share` says which part of a
# row a lane takes, `UNPACKERS` has the unpacking for each format, and `unpack_halves` undoes `pack_halves`.

# %%
show_rung("attention", 7)

# %% [markdown]
# **Rung 8** gives both of attention's products to the tensor cores, and the engine decodes with it. For the scores, `A`
# is up to 8 queries that share a KV head, and `B` is 8 keys, as in the exercise below. For the output, `A` is the
# values, transposed, and `B` is the softmax's weights. That order is chosen so that the scores come out of the first
# product in the very lanes that must hold the weights for the second. Keys go straight from global memory into
# fragments.
#
# **Rung 9** is for *prefill*, the reading of a prompt, where there are hundreds of queries and arithmetic is the limit.
# As in FlashAttention-2, a thread block unpacks each tile of keys into shared memory once, and each of its warps
# multiplies that tile by its own queries. Each row of a tile is padded by 16 bytes, against bank conflicts.
#
# **Rung 10** swaps rung 9's products for the H100's `wgmma`. Four warps issue it together, and the tensor cores read
# the tile from shared memory by themselves, while the warps unpack the next one. In place of padding, the pieces of
# each row are shuffled, which is called *swizzling*.
#
# **Rung 11** keeps the tensor cores busy during the softmax. A thread block has two such groups of four warps, and they
# run half a tile apart: one multiplies while the other takes its exponentials. FlashAttention-3 calls this *ping-pong*.
#
# These four are too long to print, but they run here like the others. Queries and weights are rounded to float16 on
# their way into `mma`, which shows in the error:

# %%
case = attention_case(chunks=(0, 3), chunk=16, unwritten=5, kv_heads=1, group=4, size=64, hidden="nan", placement=1)
q, keys, values, blocks, starts, positions, scale, _ = case.inputs.values()
stored = [Rows("f16", rows.astype(np.float16), np.empty((4, 1, 16, 0), np.float16)) for rows in (keys, values)]
for name, rung in list(LADDERS["attend"].items())[6:]:
    error = np.abs(rung(q, *stored, BlockTable(blocks, starts), positions, scale) - case.expected()).max()
    print(f"{name:20} is off by {error:.0e}")
    assert error < 2e-3

# %% [markdown]
# Counts suggest what will be fast, but only a real card can tell. These are the
# [measured times](../../docs/performance.md#the-ladders):
#
# ![The time of each rung on an H100, beside PyTorch and the memory's floor](../../docs/images/kernels.png)
#
# With an NVIDIA GPU and PyTorch, this cell times rung 8 on your own card.

# %%
run_on_a_gpu("bench", "attention", "--keys", "4096")

# %% [markdown]
# ## Exercise
#
# Compute attention's scores, `q @ keys.T`, for 16 queries and 8 keys of 32 dimensions, in one warp. Two things differ
# from `one_mma`:
#
# - Each key is a *row* of `keys`, so `B[i, j]` is `keys[j, i]`.
# - One `mma` covers only 16 dimensions. Run a second for the other 16, and give it the first one's results as `C`.


# %%
@cuda.jit
def scores_kernel(q, keys, out):
    """q [16, 32], keys [8, 32] -> out [16, 8]."""
    quad, member = divmod(cuda.threadIdx.x, 4)
    c0 = c1 = c2 = c3 = ZERO
    # The gap: about twelve lines.


print(check_scores_kernel(scores_kernel))

# %% [markdown]
# ## Read next
#
# - [`cuda_kernels/primitives.py`](../../cuda_kernels/primitives.py): `mma` and `load_matrices`, each with its twin.
# - [`fragments.py`](../../cuda_kernels/ops/attention/fragments.py),
#   [`tiles.py`](../../cuda_kernels/ops/attention/tiles.py) and
#   [`rung8_tensor_cores.py`](../../cuda_kernels/ops/attention/rung8_tensor_cores.py), in that order: decoding.
# - [`shared_products.py`](../../cuda_kernels/ops/attention/shared_products.py),
#   [`block_steps.py`](../../cuda_kernels/ops/attention/block_steps.py) and
#   [`rung9_shared_tiles.py`](../../cuda_kernels/ops/attention/rung9_shared_tiles.py): prefill.
# - [`warpgroups.py`](../../cuda_kernels/warpgroups.py) and
#   [`rung10_warpgroups.py`](../../cuda_kernels/ops/attention/rung10_warpgroups.py): the same with `wgmma`.
#   [`rung11_ping_pong.py`](../../cuda_kernels/ops/attention/rung11_ping_pong.py) has a loop of its own.
# - NVIDIA's [PTX manual](https://docs.nvidia.com/cuda/parallel-thread-execution/), under `mma.m16n8k16`: the fragments.
# - Dao, [FlashAttention-2](https://arxiv.org/abs/2307.08691), 2023: how to share attention out among warps.
