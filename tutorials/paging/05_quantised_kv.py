# %% [markdown]
# # 5. Quantised KV, and the Hadamard transform
#
# If a key takes fewer bytes, more tokens fit in the pool, and chunks move to and from the host faster. **How few bits
# can a key have?**
#
# To *quantise* a number is to round it to a whole number of steps, and store only that small integer, its *code*. We
# start with two formats from ggml, the library under llama.cpp. Both cut a row into groups of 32 numbers. Each group
# stores the size of its step, called the *scale*, as one float16, and chooses it so that the group's largest number
# just fits. In `q8_0` a code has 8 bits, and runs from -127 to 127. In `q4_0` it has 4, and runs from -8 to 7.

# %%
import numpy as np

from refimpl import Context, ops
from refimpl.course.exercises import check_q8_0
from refimpl.course.optional import real_model
from refimpl.course.pictures import canvas, show
from refimpl.ops.formats import tq3
from refimpl.ops.formats.kv import FORMATS

rng = np.random.default_rng(0)
keys, queries = rng.standard_normal((2, 500, 32), np.float32)


def stored(x, kv):
    """What comes back after x has been stored in this format."""
    return FORMATS[kv].decode(*FORMATS[kv].encode(x))


def typical(x):
    """The root mean square."""
    return float(np.sqrt(np.mean(x**2)))


print("a key   ", keys[0, :5], "\nin q8_0 ", stored(keys, "q8_0")[0, :5], "\nin q4_0 ", stored(keys, "q4_0")[0, :5])

# %% [markdown]
# **Predict.** `q4_0` has 4 bits fewer than `q8_0`. How many times larger is its typical error?

# %% tags=["answer"]
errors = {kv: typical(stored(keys, kv) - keys) for kv in ("q8_0", "q4_0")}
for kv, error in errors.items():
    print(f"{kv}: {FORMATS[kv].row_bytes(32)} bytes for 32 numbers, and a typical error of {error:.4f}")
assert [FORMATS[kv].row_bytes(32) for kv in errors] == [34, 18]
assert 15 < errors["q4_0"] / errors["q8_0"] < 17

# %% [markdown] tags=["answer"]
# About 16 times. Each bit doubles the number of codes, which halves the step, and the error is a fraction of a step.

# %% [markdown]
# ## Outlier channels
#
# Our random keys are about the same size in all 32 dimensions, or *channels*. The keys of a trained model are not. A
# few of their channels are far larger than the rest, in every token, and are known as *outliers*.
#
# **Predict.** We add 30 to channel 7 of every key. What share of the other numbers does `q4_0` then store as 0?

# %% tags=["answer"]
keys[:, 7] += 30
lost = np.mean(np.delete(stored(keys, "q4_0"), 7, axis=1) == 0)
print(f"{lost:.0%}")
assert lost > 0.9

# %% [markdown] tags=["answer"]
# Over 90%. The outlier sets the step, at about 30 / 8. The other numbers are mostly under half a step, so they round to
# 0, and they were the ones that told one key from another.

# %% [markdown]
# The cure is to rotate the key before quantising it. The *Walsh-Hadamard transform* is a rotation in which every output
# is a sum of all 32 inputs, each with a plus or a minus sign, divided by `sqrt(32)`. An outlier of 30 in one channel
# becomes about 5 in each, so the step can be much smaller. And a rotation does not change dot products. If we rotate
# the queries in the same way, the scores are as before, and no key ever has to be rotated back.

# %%
rotated = ops.hadamard(keys)
assert np.allclose(ops.hadamard(queries) @ rotated.T, queries @ keys.T, atol=1e-3)

plain_error = typical(queries @ stored(keys, "q4_0").T - queries @ keys.T)
rotated_error = typical(ops.hadamard(queries) @ stored(rotated, "q4_0").T - queries @ keys.T)
print(f"typical error of a score: {plain_error:.2f} plain, {rotated_error:.2f} rotated")
assert plain_error > 2.5 * rotated_error

# %% tags=["plot"]
panels = canvas(4.4, rows=2, sharex=True)
for axes, key, title in zip(panels, (keys[0], rotated[0]), ("A key", "The same key, rotated"), strict=True):
    axes.bar(range(32), key, color="#a9d0f0", label="true")
    axes.plot(stored(key, "q4_0"), "k_", markersize=12, label="stored in q4_0")
    axes.set_title(title)
panels[0].legend()
panels[1].set_xlabel("channel")
show()

# %% [markdown]
# The error in the scores falls to less than 40% of what it was, and it costs no more bytes. The engine quantises a row
# just once, when it is written. Paging copies the codes and scales as they are, so a chunk loses nothing more however
# often it goes to the host and back.
#
# ## Break it
#
# **Predict.** An engine rotates its keys, and forgets to rotate the queries. All the shapes fit, so it raises no error.
# How wrong are its scores?

# %% tags=["answer"]
right, wrong = queries @ keys.T, queries @ stored(rotated, "q8_0").T
print(f"the scores are about {typical(right):.0f}, and the error about {typical(wrong - right):.0f}")
assert typical(wrong - right) > typical(right)

# %% [markdown] tags=["answer"]
# The error is larger than the scores themselves, since the wrong scores are unrelated to the right ones. A test that
# only stores keys and reads them back would not notice. It takes a test of attention as a whole.

# %% [markdown]
# ## Three bits: `tq3_0`
#
# The rotation does more than shrink outliers. Each output is a sum of many inputs, so the outputs follow a bell curve,
# almost whatever went in. If we know the distribution, evenly spaced steps are wasteful: codes should crowd where the
# numbers do. *Lloyd's algorithm* finds the best places, called *centroids*. It gives each number to its nearest
# centroid, moves each centroid to the mean of its numbers, and repeats.
#
# The format `tq3_0` scales each group of 128 to length 1 and rotates it, so its numbers have a standard deviation of
# `1 / sqrt(128)`. A code has 3 bits, and picks one of 8 centroids. Let us find them.

# %%
bell = np.sort(rng.standard_normal(200_000)) / np.sqrt(128)
centroids = np.linspace(-0.2, 0.2, 8)
for _ in range(60):
    thresholds = (centroids[1:] + centroids[:-1]) / 2
    centroids = np.array([nearest.mean() for nearest in np.split(bell, np.searchsorted(bell, thresholds))])
print("ours  ", centroids.round(3), "\ntq3_0 ", tq3.CENTROIDS.round(3))
assert np.allclose(centroids, tq3.CENTROIDS, atol=0.003)

# %% [markdown]
# The same 8 numbers serve every model, with no calibration. But they must suit every group, and the plain transform has
# a weak spot: it gathers a constant row into a single channel, and so *makes* an outlier. `tq3_0` therefore flips a
# fixed, random choice of signs first, which is known as a *randomised* Hadamard transform. It rotates values as well as
# keys. Attention's output is a weighted sum of values, so it comes out rotated too, and is turned back once.
#
# **Predict.** With its scales, `tq3_0` takes 3.5 bits for each number and `q4_0` 4.5. How do their errors compare, on
# rows from a bell curve? And on rows with an outlier, stored as values are, which `q4_0` does not rotate?

# %% tags=["answer"]
smooth = rng.standard_normal((500, 128), np.float32)
spiky = smooth + np.float32(10) * (np.arange(128) % 32 == 7)
shares = {}
for name, x in [("bell curve", smooth), ("outliers", spiky)]:
    restored = ops.rotate(stored(x, "tq3_0"), "randomised", inverse=True)
    shares[name] = np.array([typical(stored(x, "q4_0") - x), typical(restored - x)]) / typical(x)
    print(f"{name}: the error is {shares[name][0]:.0%} of the row in q4_0, and {shares[name][1]:.0%} in tq3_0")
assert [8 * FORMATS[kv].row_bytes(128) / 128 for kv in ("q4_0", "tq3_0")] == [4.5, 3.5]
assert np.allclose(shares["bell curve"], [0.09, 0.18], atol=0.01) and np.allclose(shares["outliers"], 0.18, atol=0.02)

# %% [markdown] tags=["answer"]
# On the bell curve, 18% against 9%: one bit fewer still doubles the error. With outliers, `q4_0` loses its lead, while
# `tq3_0` stays where it was, since after the rotation all rows look alike.
# [The design notes](../../docs/kv_formats.md#what-each-costs) say what each format costs a trained model.

# %% [markdown]
# ## Real keys
#
# Do trained models really have such outliers? This cell looks at the keys of SmolLM2-135M, if `kvflash demo` has
# downloaded it to your machine.

# %%
if model := real_model():
    context = Context(model, pool=None, max_ctx=64)
    sentence = "The ferry left at dawn, and the gulls followed it out of the harbour. "
    context.feed(model.tokenizer.encode(5 * sentence)[:64])
    real = ops.get_rows(context.sequence.pager.pool.all_keys, np.array([0]))  # [positions, layers * KV heads, D]
    sizes = np.abs(real).mean(axis=0)
    plain_error = typical(stored(real, "q4_0") - real)
    rotated_error = typical(stored(ops.hadamard(real), "q4_0") - ops.hadamard(real))
    ratio = np.median(sizes.max(axis=1) / np.median(sizes, axis=1))
    print(f"a head's largest channel is typically {ratio:.0f} times its median channel")
    print(f"typical error in q4_0: {plain_error:.3f} plain, {rotated_error:.3f} rotated")
    assert rotated_error < plain_error

# %% [markdown]
# ## Exercise
#
# Write `q8_0`, there and back, so that it matches ggml to the bit. For each group of 32, working in float32:
#
# 1. `scale = max(abs(x)) / 127`.
# 2. `code = round(x * (1 / scale))`. Halves round away from zero, as in C. `np.round` will not do, as it rounds them to
#    the even neighbour. In a group of zeros, every code is 0.
# 3. Round the scale to float16, as that is how it is stored. What comes back is `code * scale`, in float32.


# %%
def q8_0_round_trip(x):
    """float32 [rows, D] -> float32 [rows, D]. D is a multiple of 32."""
    raise NotImplementedError("write q8_0_round_trip")


print(check_q8_0(q8_0_round_trip))

# %% [markdown]
# ## Read next
#
# - [`refimpl/ops/formats/kv.py`](../../refimpl/ops/formats/kv.py): the formats, and how 4-bit codes are packed.
# - [`refimpl/ops/hadamard.py`](../../refimpl/ops/hadamard.py): the rotation.
# - [`refimpl/ops/formats/tq3.py`](../../refimpl/ops/formats/tq3.py): `tq3_0`, and its two planes of bits.
# - Liu et al., [KIVI](https://arxiv.org/abs/2402.02750), 2024: the outlier channels of real keys.
# - Ashkboos et al., [QuaRot](https://arxiv.org/abs/2404.00456), 2024: removing outliers with Hadamard rotations.
