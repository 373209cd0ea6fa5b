# %% [markdown]
# # 1. Threads, thread blocks and the grid
#
# A GPU runs one function, a *kernel*, in thousands of *threads* at once. Every thread runs the same code on the same
# arguments. **How, then, does each thread find a different piece of the work?**
#
# This lesson and the next teach CUDA from nothing, in eight small puzzles. They are written in ordinary
# [Numba](https://nvidia.github.io/numba-cuda/), so what you learn here works outside this project too. You need only
# Python and a little NumPy. The [glossary](../glossary.md) lists the terms.
#
# You do not need a GPU. Numba has a *simulator*, which runs a kernel as plain Python, and the first cell switches it
# on. Each exercise's check runs your kernel there. Once it is right, the check also has Numba compile it, and if this
# machine has an NVIDIA GPU, launches the same source on it.

# %%
import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import math

import numpy as np
from numba import cuda

from refimpl.course.kernel_debugger import typing_at_the_prompt
from refimpl.course.kernel_pictures import draw_grid, draw_writers
from refimpl.course.kernel_puzzles import check_guard, check_map, check_stride_loop, check_two_axes
from refimpl.course.kernel_watcher import watching
from refimpl.course.pictures import canvas, show

# %% [markdown]
# ## One thread for each element
#
# On a CPU you would double an array with a loop over `i`. A kernel is the *body* of that loop. The loop itself is
# gone: each thread asks for its own number, `cuda.threadIdx.x`, and uses it as `i`.
#
# Three rules hold for every kernel:
#
# - It returns nothing. It writes its results into an array that it was given.
# - It works on one number at a time, with `if`, `for` and the `math` module: `math.exp`, not `np.exp`. It cannot
#   make lists or NumPy arrays.
# - It is *launched*, not called: `kernel[blocks, threads](arguments)` says how many threads to start.


# %%
@cuda.jit
def double(x, out):
    i = cuda.threadIdx.x
    out[i] = 2 * x[i]


x = np.arange(1, 11, dtype=np.float32)  # 1 to 10

# %% [markdown]
# **Predict.** `x` has 10 elements, and we launch one thread block of only 4 threads. What is in `out` afterwards?

# %% tags=["answer"]
out = np.zeros_like(x)
double[1, 4](x, out)
print(out)
assert out.tolist() == [2, 4, 6, 8, 0, 0, 0, 0, 0, 0]

# %% [markdown] tags=["answer"]
# Only the first four elements are doubled. The launch decides how many threads there are, and knows nothing of the
# size of the arrays. Matching the two is your job.

# %% [markdown]
# ## Exercise 1: map
#
# A transformer adds each layer's output to its input, element by element. Write that sum. The check launches
# `add[1, 8](x, y, out)` on arrays of 8. Run the cell until it says `Right.`


# %%
@cuda.jit
def add(x, y, out):
    """out = x + y."""
    # The gap: two lines.


print(check_map(add))

# %% [markdown]
# ## Thread blocks and the grid
#
# A *thread block* holds at most 1,024 threads, and runs on one of the GPU's *streaming multiprocessors* (SMs), of
# which an H100 has 132. To use the whole GPU you launch many thread blocks. Together they are the *grid*.
#
# `cuda.threadIdx.x` starts again from 0 in each thread block. So a thread's number in the whole grid is
#
#     cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
#
# where `blockIdx` is the thread block's number and `blockDim` is its size. Numba abbreviates this as `cuda.grid(1)`.
# To cover 10 elements with thread blocks of 4, we round up to 3 of them:

# %% tags=["plot"]
draw_grid(canvas(2.0), blocks=3, threads=4, elements=10)
show("Three thread blocks of 4 threads over 10 elements. Threads 10 and 11 of the grid have no element")

# %% [markdown]
# ## Break it: two threads too many
#
# **Predict.** Threads 10 and 11 of that grid have no element. What happens to them here, and what would on a GPU?


# %% tags=["answer"]
@cuda.jit
def unguarded(x, out):
    i = cuda.grid(1)
    out[i] = 2 * x[i]


try:
    unguarded[3, 4](x, out)
except IndexError as error:
    print(f"IndexError: {error}, {error.__notes__[0]}")
else:
    raise AssertionError("the simulator checks bounds")

# %% [markdown] tags=["answer"]
# The simulator raises an error. A GPU checks no bounds: it would read and overwrite whatever lies after the arrays,
# usually in silence. So nearly every kernel begins with a *guard*, such as `if i < len(x)`.

# %% [markdown]
# ## Exercise 2: guard
#
# Write ReLU, which keeps a positive number and turns a negative one into 0. The check launches several thread blocks,
# with more threads in all than there are elements.


# %%
@cuda.jit
def relu(x, out):
    """out = max(x, 0)."""
    # The gap: three lines.


print(check_guard(relu))

# %% [markdown]
# ## Stopping inside a kernel
#
# In the simulator a kernel is plain Python, so `print` works inside it, and so does a debugger. Every thread would stop
# at a bare `breakpoint()`, so put it under an `if` that picks one. The other threads wait while you look around.
#
# Here the commands are typed for you. Launch the kernel outside the `with`, from a terminal, and the prompt is
# yours. An editor's breakpoints work too: give yours a condition such as `i == 6`.


# %%
@cuda.jit
def double_and_stop(x, out):
    i = cuda.grid(1)
    if i == 6:
        breakpoint()
    if i < len(x):
        out[i] = 2 * x[i]


out = np.zeros_like(x)
with typing_at_the_prompt("p cuda.blockIdx.x, cuda.threadIdx.x", "next", "p float(x[i])", "continue"):
    double_and_stop[3, 4](x, out)
assert np.array_equal(out, 2 * x)

# %% [markdown]
# ## A grid with two axes
#
# For a matrix, give the grid and the thread block two sizes each, `(x, y)`. `cuda.grid(2)` then returns a pair, also
# in the order `x, y`. Threads that are neighbours in `x` run side by side, and memory is fastest when they touch
# neighbouring elements. So let `x` be the *column*: the index is `[y, x]`.
#
# `watching` records every access that a simulated kernel makes to memory. From that record we draw which thread wrote
# each element of a 5 x 7 matrix, with a colour for each thread block.


# %%
@cuda.jit
def times_table(out):
    column, row = cuda.grid(2)
    if row < out.shape[0] and column < out.shape[1]:
        out[row, column] = row * column


table = np.zeros((5, 7), np.float32)
with watching() as traffic:
    times_table[(2, 3), (4, 2)](table)  # 2 x 3 thread blocks, each 4 threads wide and 2 high
assert np.array_equal(table, np.outer(range(5), range(7)))

# %% tags=["plot"]
axes = canvas(2.8)
draw_writers(axes, traffic, "out", label=lambda thread: f"({thread % 4}, {thread // 4})")
axes.set(title="(threadIdx.x, threadIdx.y) of each element's thread", xlabel="column: x", ylabel="row: y")
show()

# %% [markdown]
# ## Exercise 3: a 2-D grid
#
# Write attention's *causal mask*. Row `query` of `scores` holds that query's score for each key. A query may not see a
# later key, so where `key > query`, write `-math.inf`. Everywhere else, copy the score. In the check's launch, `x` runs
# along the keys and `y` along the queries, and the grid overhangs both edges.


# %%
@cuda.jit
def causal_mask(scores, out):
    """scores and out are [queries, keys]."""
    # The gap: about four lines.


print(check_two_axes(causal_mask))

# %% [markdown]
# ## Fewer threads than elements
#
# A kernel can also fit any array to any grid, with a *grid-stride loop*. Each thread starts at its own number in the
# grid, and then steps on by the number of threads in the whole grid, `cuda.gridsize(1)`. The loop's own end is the
# guard.


# %%
@cuda.jit
def clear(out):
    for i in range(cuda.grid(1), len(out), cuda.gridsize(1)):
        out[i] = 0


# %% [markdown]
# **Predict.** We launch 2 thread blocks of 4 on 21 elements. Which elements does thread 1 of thread block 1 clear?

# %% tags=["answer"]
with watching() as traffic:
    clear[2, 4](np.ones(21, np.float32))
cleared = [access.cell for access in traffic.to("out") if access.block[1] == 1 and access.thread == 1]
print(cleared)
assert cleared == [5, 13]

# %% tags=["answer", "plot"]
axes = canvas(1.3)
draw_writers(axes, traffic, "out")
axes.set(title="threadIdx.x of each element's thread; thread block 0 is blue, and 1 is orange", xlabel="element")
show()

# %% [markdown] tags=["answer"]
# 5 and 13. It is thread 5 of the 8 in the grid, and 21 is past the end. Why not give each thread one run of
# neighbouring elements? Because this way, at every turn of the loop, neighbouring *threads* touch neighbouring
# elements. Lesson 3 counts what that saves.

# %% [markdown]
# ## Exercise 4: a stride loop
#
# Multiply an array by a number. The check tries several grids, most of them much smaller than the array.


# %%
@cuda.jit
def scale(x, factor, out):
    """out = x * factor, where factor is a plain number."""
    # The gap: two lines.


print(check_stride_loop(scale))

# %% [markdown]
# ## Read next
#
# - [`cuda_kernels/ops/activations.py`](../../cuda_kernels/ops/activations.py): the engine's own maps, with their
#   guards. Lesson 3 introduces the names that the engine adds to Numba's.
# - [Numba CUDA's manual](https://nvidia.github.io/numba-cuda/): "Writing CUDA Kernels" covers this lesson.
# - Nickolls, Buck, Garland and Skadron, [Scalable Parallel Programming with
#   CUDA](https://doi.org/10.1145/1365490.1365500), 2008: why threads come in blocks and grids.
# - Rush, [GPU Puzzles](https://github.com/srush/GPU-Puzzles): more puzzles of this kind, also in Numba.
