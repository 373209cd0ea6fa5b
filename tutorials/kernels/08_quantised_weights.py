# %% [markdown]
# # 8. Quantised weights: a product at the speed of memory
#
# With a pool, attention is a small part of decoding. Nearly all the rest is matrix-vector products (GEMV), in which a
# token reads every weight once and uses it once. So the size of the weights sets the speed, and most people run models
# whose weights are *quantised* to 4 or 5 bits, from *GGUF* files, the format of the engine llama.cpp and its library
# ggml. The vector that they multiply is the token's *activations*, the output of the step before.
#
# **How does a kernel multiply by weights that are not stored as floats, and unpack them as fast as the memory delivers
# them?**
#
# All data here is random.

# %%
import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import numpy as np
from numba import cuda, float32

from cuda_kernels.ops import LADDERS
from cuda_kernels.ops.quantised.packing import pack
from refimpl.course.kernel_diffs import show_rung
from refimpl.course.kernel_watcher import watching
from refimpl.course.optional import run_on_a_gpu
from refimpl.course.pictures import canvas, show, show_source
from refimpl.course.quantised_exercises import check_q4_1_kernel
from refimpl.ops.formats import weight_blocks
from refimpl.ops.formats.weights import WEIGHT_FORMATS, QuantisedMatrix, random_matrix

rng = np.random.default_rng(0)

# %% [markdown]
# ## One block
#
# A row of weights is cut into *blocks*. (The word is ggml's, and has nothing to do with thread blocks or the pool's.)
# In the format Q4_1, a block of 32 weights is two float16 numbers, a scale `d` and an offset `m`, and then 32 *codes*
# from 0 to 15. A weight is `d * code + m`. Byte `i` holds code `i` in its low four bits, and code `i + 16` in its high
# four. We can make such a block by hand, and let the engine read it.

# %%
weights = rng.standard_normal(32, np.float32)
d, m = np.float16(np.ptp(weights) / 15), np.float16(weights.min())
codes = np.rint((weights - m) / d).astype(np.uint8)
block = np.concatenate([np.array([d, m]).view(np.uint8), codes[:16] | codes[16:] << 4])

stored = QuantisedMatrix("q4_1", block[None], (1, 32)).dequantise()[0]
assert len(block) == 20 and np.abs(stored - weights).max() <= d / 2

# %% tags=["plot"]
axes = canvas()
axes.hlines(m + np.float32(d) * np.arange(16), -1, 32, color="0.85", zorder=0)
axes.plot(weights, "o", fillstyle="none", label="the weight")
axes.plot(stored, ".", label="what is stored")
axes.set(xlabel="place in the block", title="A Q4_1 block has 16 levels, from its least weight to its greatest")
axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
show()

# %% [markdown]
# That is 20 bytes, or 5 bits a weight, of which a whole bit goes to `d` and `m`. Q4_K, the most used format, quantises
# those too. Its block has 256 weights in 8 groups. Each group has a 6-bit scale and a 6-bit minimum, and two float16
# numbers scale those. This is its whole definition, less the unpacking of the bits:

# %%
show_source(weight_blocks.q4_k)

# %% [markdown]
# **Predict.** How many bits does a Q4_K weight take? One matrix of Qwen3.6-27B is 17,408 x 5,120, and an H100's memory
# moves 3 TB a second. How long must a product with it take, at the least?

# %% tags=["answer"]
q4_k = WEIGHT_FORMATS["q4_k"]
bits, size = 8 * q4_k.block_bytes / q4_k.block_weights, 17408 * q4_k.row_bytes(5120)
print(f"{bits} bits a weight, {size / 1e6:.0f} MB, {size / 3e12 * 1e6:.0f} microseconds")
assert bits == 4.5 and round(size / 3e12 * 1e6) == 17

# %% [markdown] tags=["answer"]
# 4.5 bits and 17 microseconds, where *bfloat16*, the 16-bit float in which most models are published, needs 59. It
# follows that a kernel must unpack the weights in its registers. If it wrote them out as floats first, it would move
# more bytes than were saved.

# %% [markdown]
# ## Rungs 1 to 3: getting the bytes
#
# In the ladder `cuda_kernels/ops/quantised/`, a thread takes 32 weights of a row at a time, called a *piece*. Two
# device functions hide the format: `load` fetches a piece's bytes into registers, and `decode` turns them into floats.
# So these kernels serve all 20 formats. A `PackedMatrix` is the weights as they lie on the device. `launch_per_element`
# starts a thread for each output, and `element()` tells a thread which is its own.

# %%
show_rung("quantised", 1)

# %% [markdown]
# Rung 2 gives each row a warp, whose lanes take neighbouring pieces. Their loads of the weights are then coalesced.
# But look at what that does to the activations. Here are just those loads, for a row of 32 pieces.


# %%
@cuda.jit
def sum_of_own_piece(x, piece_stride, index_stride, out):
    lane, total = cuda.threadIdx.x, float32(0)
    for index in range(32):
        total += x[lane * piece_stride + index * index_stride]
    out[lane] = total


# %% [markdown]
# **Predict.** A warp's load makes one request for each 128-byte line that it touches. How many requests does this
# kernel make with `x` in its own order, and how many if `x` is first transposed, so that the first elements of all
# pieces lie together?

# %% tags=["answer"]
x, out, requests = rng.standard_normal((32, 32), np.float32), np.zeros(32, np.float32), []
for layout, strides in [(x.ravel(), (32, 1)), (x.T.ravel(), (1, 32))]:
    with watching() as traffic:
        sum_of_own_piece[1, 32](layout, *strides, out)
    assert np.allclose(out, x.sum(axis=1), atol=1e-5)
    requests.append(traffic.requests("x"))
print(requests)
assert requests == [1024, 32]

# %% [markdown] tags=["answer"]
# 1,024 and 32. Transposing `x` costs one tiny kernel, and thousands of rows gain by it.

# %%
show_rung("quantised", 2)

# %% [markdown]
# A piece is 18 bytes of weights, and its activations are 128 bytes. They come from the hardware cache, but it is still
# most of the traffic. Rung 3 loads them once for four rows, which is *register blocking*.

# %%
show_rung("quantised", 3)

# %% [markdown]
# ## Rungs 4 and 5: fewer instructions, and no pauses
#
# Now instructions are the limit. An H100 can issue about five for each Q4_K weight in the time that the weight takes to
# arrive, and rung 3 needs more: it picks out the code, makes a float of it, scales it, and multiplies. But all weights
# of a block have the same `d` and `m`, so those can move out of the sum:

# %%
x = rng.standard_normal(32, np.float32)
assert np.isclose(stored @ x, np.float32(d) * (codes @ x) + np.float32(m) * x.sum(), atol=1e-5)

# %% [markdown]
# `x.sum()` is the same for every row. And if `x` is rounded to integers too, then `codes @ x` is a dot product of
# integers, for which a GPU has an instruction that takes the codes straight from their bytes. Here it is `dot_low_pair`
# and `dot_high_pair`. `as_integers` does the rounding, in a small kernel of its own. `share_out` picks how many rows
# and threads a thread block gets, and `add_up` sums over those threads.

# %%
show_rung("quantised", 4)

# %% [markdown]
# The product is now so short that the pause before it matters. Rung 5 starts its loads during that pause: it is
# launched early, loads its weights, and only then calls `await_earlier_kernels`, which waits until the activations are
# ready. Matrices that have the same input also share one launch.

# %%
show_rung("quantised", 5, only=["make_kernel"])

# %% [markdown]
# Rung 6, which the engine runs, is too long to print. It saves the launch of `as_integers`. It starts just one thread
# block on each multiprocessor, which stays for many rows, and so few of them can each afford to round `x` themselves.
# Such thread blocks are called *persistent*.
#
# `pack` is what uploading does to a matrix: it sorts the blocks' fields into arrays of their own, so that every load
# is aligned. All six rungs run here, and the rounding of `x` shows in the last three.

# %%
matrix, x = random_matrix("q4_k", (4, 512), 512**-0.5, seed=0), rng.standard_normal((1, 512), np.float32)
for name, rung in LADDERS["linear"].items():
    error = np.abs(rung(x, pack(matrix)) - x @ matrix.dequantise().T).max()
    print(f"{name:22} is off by {error:.0e}")
    assert error < 1e-4

# %% [markdown]
# These are the [times on an H100](../../docs/quantised.md#the-ladder). With an NVIDIA GPU and PyTorch, this cell
# measures them on your own card.

# %%
run_on_a_gpu("bench", "kernels", "--ladders", "linear")

# %% [markdown]
# ## Break it: one step for all of `x`
#
# To round `x`, we choose a *step* that makes its peak the largest integer. Rung 4 has a step for each 32 activations,
# and 16 bits. One step for the whole vector would be simpler, and 8 bits quicker. On normally distributed numbers both
# look harmless. But trained models have *outliers*: a few activations that are far larger than the rest.


# %%
def rounded(x, group, bits):
    groups = x.reshape(-1, group)
    steps = np.abs(groups).max(axis=1, keepdims=True) / (2 ** (bits - 1) - 1)
    return (np.rint(groups / steps) * steps).ravel()


x = rng.standard_normal(4096)
x[7] = 1000

# %% [markdown]
# **Predict.** With one step and 8 bits, what becomes of the other 4,095 activations?

# %% tags=["answer"]
errors = {}
for group, bits in [(4096, 8), (32, 8), (32, 16)]:
    errors[group, bits] = np.std(rounded(x, group, bits) - x)
    print(f"a step for each {group:4}, {bits:2} bits: off by {errors[group, bits]:.4f}, of activations near 1")
assert np.count_nonzero(rounded(x, 4096, 8)) <= 2
assert errors[4096, 8] > 0.9 and errors[32, 8] < 0.1 and errors[32, 16] < 0.001

# %% [markdown] tags=["answer"]
# They become 0, as the step is nearly 8. With a step for each 32, the outlier spoils only its own 31 neighbours, and
# with 16 bits it leaves even those two digits.

# %% [markdown]
# ## Exercise
#
# Multiply a Q4_1 matrix by a vector. Each row has a warp, and each lane one block of 32 weights. Never form a weight:
# sum `code * x` over the block, and then use `d`, `m` and `x_sums` once each. `x_sums[block]` is the sum of that
# block's 32 numbers of `x`, worked out for you. Add up the lanes with `cuda.shfl_xor_sync`, as in lesson 2.


# %%
@cuda.jit
def q4_1_kernel(qs, d, m, x, x_sums, out):
    """Bytes qs [rows, 32 blocks, 16], d and m [rows, 32 blocks], x [32 blocks, 32], x_sums [32] -> out [rows]."""
    row, block = cuda.blockIdx.x, cuda.threadIdx.x
    dot = float32(0)
    # The gap: about eight lines.


print(check_q4_1_kernel(q4_1_kernel))

# %% [markdown]
# ## Read next
#
# - [`weight_blocks.py`](../../refimpl/ops/formats/weight_blocks.py): all 20 formats, in a few lines of NumPy each.
# - [`formats.py`](../../cuda_kernels/ops/quantised/formats.py) and
#   [`pieces.py`](../../cuda_kernels/ops/quantised/pieces.py): `load` and `decode`, and their tricks with bits.
# - [`tensor_cores.py`](../../cuda_kernels/ops/quantised/tensor_cores.py): 16 tokens at once, with lesson 7's `mma`.
# - [Quantised weights](../../docs/quantised.md): each kernel's error and speed.
# - Dettmers et al., [LLM.int8()](https://arxiv.org/abs/2208.07339), 2022: outliers in the activations of large models.
# - Frantar et al., [MARLIN](https://arxiv.org/abs/2408.11743), 2024: 4-bit weights on the tensor cores.
