# %% [markdown]
# # 5. Quantised KV, and the Hadamard transform
#
# Fewer bytes a row mean more rows in the pool, and quicker paging. **How few bits can a key have?**
#
# `q8_0` and `q4_0` cut a row into groups of 32. A group stores one float16 *scale*, set by its largest element, and
# for each element a whole number of those steps: up to 127 either way, or from -8 to 7. Our keys here are random.
#
# **Predict.** `q4_0` has 4 bits fewer. How many times larger is its error?

# %%
import numpy as np

from refimpl import Context, ops
from refimpl.course.exercises import check_q8_0
from refimpl.course.optional import real_model
from refimpl.course.pictures import canvas, show
from refimpl.ops.formats import FORMATS

rng = np.random.default_rng(0)
keys, queries = rng.standard_normal((2, 500, 32), np.float32)


def stored(x, kv):
    return FORMATS[kv].decode(*FORMATS[kv].encode(x))


def typical(x):
    return float(np.sqrt(np.mean(x**2)))


errors = {kv: typical(stored(keys, kv) - keys) for kv in ("q8_0", "q4_0")}
for kv, error in errors.items():
    print(f"{kv}: {FORMATS[kv].row_bytes(32)} bytes for 32 numbers, and a typical error of {error:.4f}")
assert [FORMATS[kv].row_bytes(32) for kv in errors] == [34, 18]
assert 15 < errors["q4_0"] / errors["q8_0"] < 17

# %% [markdown]
# About 16 times: each bit halves the step.
#
# ## One loud channel
#
# Real keys are not so even. A few channels are far larger than the rest, in every token.
#
# **Predict.** We put about 30 in channel 7. What share of the other channels does `q4_0` store as 0?

# %%
keys[:, 7] += 30
lost = np.mean(np.delete(stored(keys, "q4_0"), 7, axis=1) == 0)
print(f"{lost:.0%}")
assert lost > 0.9

# %% [markdown]
# Over 90%. The loud channel sets the step, and the quiet ones, which tell one key from another, fall below it.
#
# The Hadamard transform is a rotation in which every output is the sum of all inputs, with signs. It spreads the loud
# channel evenly, so the step can shrink. Like any rotation it keeps dot products, as long as the query is turned too.

# %%
spread = ops.hadamard(keys)
assert np.allclose(ops.hadamard(queries) @ spread.T, queries @ keys.T, atol=1e-3)

plain_error = typical(queries @ stored(keys, "q4_0").T - queries @ keys.T)
spread_error = typical(ops.hadamard(queries) @ stored(spread, "q4_0").T - queries @ keys.T)
print(f"typical error of a score: {plain_error:.2f} plain, {spread_error:.2f} spread")
assert plain_error > 2.5 * spread_error

panels = canvas(4.4, rows=2, sharex=True)
for axes, key, title in zip(panels, (keys[0], spread[0]), ("A key", "The same key, spread"), strict=True):
    axes.bar(range(32), key, color="#a9d0f0", label="true")
    axes.plot(stored(key, "q4_0"), "k_", markersize=12, label="stored in q4_0")
    axes.set_title(title)
panels[0].legend()
panels[1].set_xlabel("channel")
show()

# %% [markdown]
# The scores' error falls to less than 40% of what it was, for no more bytes. A chunk is quantised once, when it is
# written. Paging then moves those bytes as they are, so a hundred trips to the host lose nothing more.
#
# ## Break it
#
# **Predict.** An engine spreads its keys and forgets the queries. It raises no error, and the shapes all fit. How
# wrong are its scores?

# %%
right, wrong = queries @ keys.T, queries @ stored(spread, "q8_0").T
print(f"the scores are about {typical(right):.0f}, and the error about {typical(wrong - right):.0f}")
assert typical(wrong - right) > typical(right)

# %% [markdown]
# More wrong than scores of zero would be.
#
# ## Real keys
#
# This cell uses the real SmolLM2-135M if it is on your machine.

# %%
if model := real_model():
    context = Context(model, pool=None, max_ctx=64)
    context.feed(
        model.tokenizer.encode("The ferry left at dawn, and the gulls followed it out of the harbour. " * 5)[:64]
    )
    real = ops.get_rows(context.sequence.pager.pool.all_keys, np.array([0]))  # [positions, layers * KV heads, D]
    loudness = np.abs(real).mean(axis=0)
    plain_error = typical(stored(real, "q4_0") - real)
    spread_error = typical(stored(ops.hadamard(real), "q4_0") - ops.hadamard(real))
    ratio = np.median(loudness.max(axis=1) / np.median(loudness, axis=1))
    print(f"a head's loudest channel is typically {ratio:.0f} times its median")
    print(f"typical error in q4_0: {plain_error:.3f} plain, {spread_error:.3f} spread")
    assert spread_error < plain_error

# %% [markdown]
# ## Exercise
#
# Write `q8_0` there and back, to the bit. For each group of 32, in float32: `scale = max |x| / 127`, and
# `code = round(x * (1 / scale))`. Halves round away from zero, as in C, which `np.round` does not do. Then the scale
# is stored as float16, and the value is `code * scale`. A group of zeros stays zeros.


# %%
def q8_0_round_trip(x):
    """float32 [rows, D] -> float32 [rows, D]. D is a multiple of 32."""
    raise NotImplementedError("write q8_0_round_trip")


print(check_q8_0(q8_0_round_trip))
