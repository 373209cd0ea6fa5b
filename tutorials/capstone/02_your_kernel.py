# %% [markdown]
# # 2. Your own kernel in the engine
#
# In [Kernels 5](../kernels/05_attention.py) you wrote paged attention, and our checker tried it on cases of our
# choosing. **What does it take to put it into the real engine, and to trust it there?**
#
# It takes a *twin*: a function with the NumPy op's arguments, which launches your kernel. And it takes a property, as
# in [Testing 5](../testing/05_kernel_properties.py), that holds the twin to the op.

# %%
import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import math

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numba import cuda, float32

from cuda_kernels.dialect import LOWEST, ZERO
from refimpl import ops
from refimpl.course.pictures import HOST, RESIDENT, canvas, show, tiles
from refimpl.course.twin_exercise import check_twin, decoding_with, ready_to_answer
from refimpl.ops.types import BlockTable, Rows

# %% [markdown]
# ## What the engine passes
#
# The trained Qwen has read a story, in a pool of eight blocks of 4 tokens, with the fact pinned. `decoding_with` puts a
# function in place of `ops.attend` while it reads the question's last word. Ours is a spy.
#
# **Predict.** The text has 42 chunks. Is the block table as long as the text, or as the pool?

# %% tags=["answer"]
calls = []
numpy_attend = ops.attend


def spy(*arguments):
    calls.append(arguments)
    return numpy_attend(*arguments)


context, last, deed = ready_to_answer()
with decoding_with(spy):
    logits = context.feed(last)
((q, keys, values, table, positions, scale),) = calls
print("q", q.shape, " keys.codes", keys.codes.shape, " positions", positions, f" scale {scale:.3f}")
print("blocks", table.blocks, " starts", table.starts)
assert context.model.tokenizer.decode([logits.argmax()]) == deed and context.page_table.chunks == 42
assert len(table.blocks) < 10

# %% tags=["answer", "plot"]
axes = canvas(1.8)
colours = [RESIDENT if block >= 0 else HOST for block in table.blocks]
tiles(axes, [list(zip(row, colours, strict=True)) for row in table[:2]], ["blocks", "starts"])
axes.set(xlabel="entry", title="The block table that the engine passes")
show()

# %% [markdown] tags=["answer"]
# The pool. It lists only resident chunks, so `starts` has gaps. Its length is fixed, so that a GPU can replay the call.
# Entries that are not in use come last, and hold -1. There are many of those while a text is still short.

# %% [markdown]
# ## Break it: a table with no gaps
#
# This twin works each chunk's position out from its place in the table.
#
# **Predict.** Do the logits change? Does the answer?


# %% tags=["answer"]
def careless(q, keys, values, table, positions, scale):
    return numpy_attend(q, keys, values, BlockTable(table.blocks, 4 * np.arange(len(table.blocks))), positions, scale)


context, last, deed = ready_to_answer()
with decoding_with(careless):
    wrong = context.feed(last)
print(
    context.model.tokenizer.decode([wrong.argmax()]), f"with logits that differ by {np.abs(wrong - logits).max():.0e}"
)
assert wrong.argmax() == logits.argmax() and not np.array_equal(wrong, logits)

# %% [markdown] tags=["answer"]
# The logits do, as the mask now lets in the last block's stale rows. But the answer is still right, because nearly all
# the attention goes to the fact. A right answer is weak evidence for a kernel. That is why you write a property.

# %% [markdown]
# ## Exercise
#
# 1. Paste your kernel from Kernels 5 over the stub.
# 2. Write `my_attend`. Drop the table's unused entries, and launch a thread block for each query head, with a thread
#    for each dimension. The rows themselves are `keys.codes` and `values.codes`.
# 3. Write the property: on drawn cases, `attend` equals `ops.attend` within 1e-4. `case_of` makes a case. The last of
#    its chunks must hold `position`.
#
# The checker runs the engine on your twin, runs your property on it, and then plants four bugs for the property to
# catch. The simulator is slow, so keep the cases small.

# %%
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
    """q and out [H, 32]; keys and values [blocks, KV heads, 4 rows, 32]; blocks and starts [entries]."""


def my_attend(q, keys, values, table, positions, scale):
    """q [1, H, 32] -> [1, H, 32]."""
    raise NotImplementedError("write my_attend")


@seeded
@given(position=st.integers(0, 3))
def test_twin(attend, position):
    raise NotImplementedError("write test_twin")


print(check_twin((my_attend, test_twin)))

# %% [markdown]
# ## Read next
#
# - [`cuda_kernels/ops/attention/problem.py`](../../cuda_kernels/ops/attention/problem.py): the same step from an op's
#   arguments to a kernel's, for every format and rung.
# - [Adding a rung](../../docs/layout.md#adding-a-rung), to make your kernel one of the engine's own.
# - [Measuring](../kernels/09_measuring.py), to find out how fast it is.
