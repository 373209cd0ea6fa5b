# %% [markdown]
# # 9. Measuring: time, bytes and the roofline
#
# So far we have counted. In the end a kernel is judged by a clock, but a time means little by itself. The engine's
# attention takes 12.5 microseconds for one query over 4,096 keys. **Is that good, and how would you know?**
#
# You work out the least time that the hardware allows, and compare. This lesson needs only lessons 1 and 2. Its GPU
# figures were recorded on an NVIDIA H100 80GB HBM3, and are from [Performance](../../docs/performance.md) and
# [Quantised weights](../../docs/quantised.md#speed). One cell times your own card, if you have one.

# %%
import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import cProfile
import pstats
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numba import cuda

from refimpl import Context
from refimpl.course.measuring_exercise import check_attention_floor
from refimpl.course.optional import call_on_a_gpu
from refimpl.course.pictures import MARKED, canvas, show
from refimpl.course.tiny_models import POOL, random_text, tiny_model

# The H100's measured limits: bytes a second in one large copy, and operations a second in one large 16-bit product.
MEMORY_RATE, ARITHMETIC_RATE = 3.01e12, 765e12

# %% [markdown]
# ## Break it: time the launch
#
# A launch only puts a kernel in a queue, the *stream*, and returns. Here a second thread stands in for the GPU, and its
# "kernel" takes 200 ms.
#
# **Predict.** We read the clock before and after the launch. What does it say?

# %% tags=["answer"]
with ThreadPoolExecutor(1) as stream:
    start = time.perf_counter()
    kernel = stream.submit(time.sleep, 0.2)
    launched = time.perf_counter() - start
    kernel.result()  # as `cuda.synchronize()` does
    finished = time.perf_counter() - start
print(f"{1000 * launched:.1f} ms after the launch, and {1000 * finished:.1f} ms after waiting")
assert launched < finished and finished > 0.19

# %% [markdown] tags=["answer"]
# Almost nothing, however slow the kernel is. Its time turns up later, in whichever line first needs a result.

# %% [markdown]
# ## Timing a kernel
#
# That is the first of five rules.
#
# 1. **Wait for the GPU.** Better, let it read its own clock: an *event* is a mark in the stream, which notes when the
#    GPU gets to it.
# 2. **Warm up.** The first launch compiles the kernel.
# 3. **Copy beforehand.** A launch on NumPy arrays times the bus (lesson 2).
# 4. **Use more data than the hardware cache holds,** or you time that cache, and not the memory.
# 5. **Repeat, and take the median,** which one slow run cannot move.


# %%
@cuda.jit
def double(x, out):
    i = cuda.grid(1)
    if i < len(x):
        out[i] = 2 * x[i]


def microseconds(kernel, count, threads):
    """The time of `kernel(x, out)` on `count` float32 numbers, with a thread for each."""
    x, out = cuda.to_device(np.ones(count, np.float32)), cuda.device_array(count, np.float32)
    launch, times = kernel[-(-count // threads), threads], []
    launch(x, out)
    for _ in range(9):
        start, stop = cuda.event(), cuda.event()
        launch(x, out)  # keeps the GPU busy while Python queues the timed launch
        start.record()
        launch(x, out)
        stop.record()
        stop.synchronize()
        times.append(1000 * start.elapsed_time(stop))  # which is in milliseconds
    return float(np.median(times))


# %% [markdown]
# ## Count the bytes
#
# A kernel cannot finish before its bytes have moved. Their number, over the memory's rate, or *bandwidth*, is a *floor*
# under its time.
#
# **Predict.** `double` runs on 2 ** 27 numbers. What is its floor on the H100? If you have a GPU, look up its
# bandwidth, and predict its time too.

# %% tags=["answer"]
COUNT = 2**27
moved = COUNT * (4 + 4)
print(f"{moved / 1e9:.2f} GB, so at least {1e6 * moved / MEMORY_RATE:.0f} microseconds on an H100")
assert round(1e6 * moved / MEMORY_RATE) == 357

# %% [markdown] tags=["answer"]
# 357 microseconds. Each number is read and also written, and it is easy to forget the writes.

# %% [markdown]
# With an NVIDIA GPU, this cell times `double` on it, in a process that has the simulator off. Then put in a kernel of
# your own, such as your `relu` from lesson 1. Try thread blocks of 32 too. A multiprocessor holds only so many thread
# blocks at once, so small ones leave it with too few warps to hide the loads' latency. The share of its room for warps
# that is in use is called *occupancy*.

# %%
if took := call_on_a_gpu(microseconds, double, COUNT, 256):
    print(f"{took:.0f} microseconds, which is {moved / took / 1e3:.0f} GB/s")

# %% [markdown]
# ## The roofline
#
# Arithmetic sets a second floor. A GPU moves bytes and computes at the same time, so the higher floor is the one that
# counts. With the memory's rate $R_m$, and the arithmetic's $R_a$:
#
# $$\text{time} \ge \max(\text{bytes} / R_m, \; \text{operations} / R_a)$$
#
# A kernel's operations for each byte are its *arithmetic intensity*. The two floors meet at the *ridge*, an intensity
# of 254 on this card. Below it a kernel is *memory-bound*, and above it *compute-bound*.
#
# Take one attention layer of Qwen3.6-27B, with 4,096 keys in float16. It has 24 query heads and 4 KV heads, of 256
# numbers. For each query head and key, the score takes 256 multiplications and 256 additions, and so does the value.
#
# **Predict.** Which limit binds when one token is decoded? And when 512 tokens of a prompt are read at once?

# %% tags=["answer"]
kv_bytes = 2 * 4096 * 4 * 256 * 2  # K and V, keys, KV heads, numbers, bytes
query_bytes = 2 * 24 * 256 * 4  # a query and its output, in float32
operations = 4 * 256 * 24 * 4096  # for one query
RECORDED = {  # bytes, operations, and microseconds on the H100
    "1 query, rung 3": (kv_bytes + query_bytes, operations, 1334),
    "1 query, rung 6": (kv_bytes + query_bytes, operations, 55.0),
    "1 query, rung 8": (kv_bytes + query_bytes, operations, 12.5),
    "512 queries, rung 8": (kv_bytes + 512 * query_bytes, 512 * operations, 1238),
    "512 queries, rung 10": (kv_bytes + 512 * query_bytes, 512 * operations, 141),
}
floors = {}
for name, (size, work, took) in RECORDED.items():
    floors[name] = 1e6 * max(size / MEMORY_RATE, work / ARITHMETIC_RATE)
    print(f"{name:21} intensity {work / size:4.0f}, floor {floors[name]:4.1f}, measured {took:6} microseconds")
assert round(ARITHMETIC_RATE / MEMORY_RATE) == 254
assert [round(work / size) for size, work, _ in RECORDED.values()][2:4] == [6, 1229]
assert round(floors["1 query, rung 8"], 1) == 5.6 and round(floors["512 queries, rung 10"]) == 67

# %% tags=["answer", "plot"]
axes, intensities = canvas(3.8), np.geomspace(1, 10_000, 200)
axes.loglog(intensities, np.minimum(intensities * MEMORY_RATE, ARITHMETIC_RATE), color="0.3")
for name, (size, work, took) in RECORDED.items():
    axes.plot(work / size, 1e6 * work / took, "o", color=MARKED)
    axes.annotate(name, (work / size, 1e6 * work / took), (7, -8), textcoords="offset points", size=9)
axes.set(xlabel="operations for each byte", ylabel="operations a second", title="Attention under the H100's roofline")
show()

# %% [markdown] tags=["answer"]
# Decoding has an intensity of 6, so the memory binds, with a floor of 5.6 microseconds. With 512 queries, each key is
# used 512 times as often. The intensity is 1,229, and arithmetic binds, at about 67. (The causal mask would spare a
# little of that.) The line in the picture is the *roofline*, and no kernel can be above it.

# %% [markdown]
# So 12.5 microseconds is a little over twice the floor. Most of the rest is starting and ending two kernels, which does
# not grow with the text: over 262,144 keys the same kernel takes 370, and its floor is 357. There, no tuning can gain
# more than 4%. The only way on is to move fewer bytes, and in `q8_0` it takes 200.

# %%
long_floor = 1e6 * 64 * kv_bytes / MEMORY_RATE
assert round(long_floor) == 357 and 1 - long_floor / 370 < 0.04

# %% [markdown]
# ## Reading a profile
#
# Before you tune a kernel, find out whether it matters. A *profile* says where a whole program's time goes. This one is
# real, of the engine decoding 20 tokens with a tiny Llama on your CPU. For each op it gives the calls, and their
# *cumulative* time, which includes whatever the op calls.
#
# **Predict.** The model has 2 layers. How often is `attend` called?

# %% tags=["answer"]
context = Context(tiny_model("llama"), **POOL)
context.feed(random_text(40))
with cProfile.Profile() as profile:
    list(context.generate(20, stop=[]))
report = pstats.Stats(profile)
ops = {
    name: (calls, cumulative)
    for (file, _, name), (calls, _, _, cumulative, _) in report.stats.items()
    if os.path.basename(os.path.dirname(file)) == "ops" and name in ("attend", "rope", "set_rows", "rms_norm", "linear")
}
for name, (calls, cumulative) in sorted(ops.items(), key=lambda op: -op[1][1]):
    share = cumulative / report.total_tt
    print(f"{name:9} {calls:4} calls, {1e6 * cumulative / calls:5.0f} microseconds each, {share:4.0%} of the time")
assert ops["attend"][0] == 40

# %% [markdown] tags=["answer"]
# 40 times, once for each layer and token. Your times will differ from anyone else's, but the counts will not.

# %% [markdown]
# Ask three things of any profile.
#
# - **Are the counts what you expected?** A copy that is made for each token, and not once, shows here first.
# - **What is each part's share?** Making a part free saves only its share, which is *Amdahl's law*. Qwen3.6-27B in
#   bfloat16 decodes 54.7 tokens a second at 4K, and its 16 attention layers take about 1% of each step. Reading the
#   51.2 GB of weights takes over 90%.
# - **Do the parts add up to the whole?** What is missing is overhead. Here that is Python, and on a GPU it is the gaps
#   between kernels.
#
# On a GPU, Python's profiler sees only launches. `nsys profile --stats=true python script.py`, from NVIDIA's Nsight
# Systems, lists each kernel's calls and time by the GPU's clock. Nsight Compute, `ncu`, then looks inside one kernel,
# and gives its occupancy and how near it is to each of the two limits.

# %%
step = 1 / 54.7
assert round(100 * 16 * 12.5e-6 / step) == 1 and 51.2e9 / MEMORY_RATE / step > 0.9

# %% [markdown]
# ## Exercise
#
# Work out the floor for any attention layer on any card, in seconds. Every query sees every key. Each stored key and
# value is read once, at `kv_bytes` for each number. Each query is read once and each output written once, in float32.


# %%
def attention_floor(queries, keys, heads, kv_heads, size, kv_bytes, memory_rate, arithmetic_rate):
    """`size` is the numbers in one head. The rates are bytes and operations a second."""
    raise NotImplementedError("write attention_floor")


print(check_attention_floor(attention_floor))

# %% [markdown]
# ## Read next
#
# - [`refimpl/bench/tools/gpu.py`](../../refimpl/bench/tools/gpu.py): how the project times a kernel, and measures the
#   two rates.
# - [The ladders' times](../../docs/performance.md#the-ladders): every rung, beside its floor.
# - Williams, Waterman and Patterson, [Roofline](https://doi.org/10.1145/1498765.1498785), 2009.
