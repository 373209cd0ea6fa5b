# %% [markdown]
# # 2. Positions: RoPE
#
# "Dog bites man" and "man bites dog" have the same tokens. **How does attention know their order?**
#
# Nothing in lesson 1's `attention` mentions a position. Here are random queries, keys and values for 6 tokens.

# %%
import numpy as np

from refimpl import ops
from refimpl.course.fixtures import load_fixture
from refimpl.course.model_exercises import check_rope
from refimpl.course.pictures import MARKED, canvas, show
from refimpl.course.plain_cache import attention
from refimpl.course.swapping import swapped_in

rng = np.random.default_rng(0)
q = rng.standard_normal((1, 32), np.float32)
keys, values = rng.standard_normal((2, 6, 1, 32), np.float32)

# %% [markdown]
# **Predict.** We reverse the order of the 6 tokens, keeping each key with its value. How much does the result change?

# %% tags=["answer"]
change = np.abs(attention(q, keys, values, 0.2) - attention(q, keys[::-1], values[::-1], 0.2)).max()
print(f"{change:.6f}")
assert change < 1e-6

# %% [markdown] tags=["answer"]
# Not at all. A weighted sum does not care about the order of its terms. So the position has to be written into
# the queries and keys themselves.

# %% [markdown]
# ## Turning one pair of numbers
#
# *Rotary position embedding* (RoPE) takes two of a head's numbers as a point in a plane, and turns that point about the
# origin. The angle is the token's position times a fixed *frequency*, in radians per token. Queries and keys are both
# turned, and values are not. With the angle $\phi$, the pair $(a, b)$ becomes
#
# $$(a \cos\phi - b \sin\phi, \quad b \cos\phi + a \sin\phi)$$


# %%
def turned(a, b, angle):
    return np.array([a * np.cos(angle) - b * np.sin(angle), b * np.cos(angle) + a * np.sin(angle)])


def score(query_at, key_at, frequency=0.3):
    """Before they are turned, the query and the key are both (1, 0)."""
    return turned(1, 0, query_at * frequency) @ turned(1, 0, key_at * frequency)


# %% [markdown]
# **Predict.** A query at position 5 meets a key from position 2. Which of these gives the same score: a query at 15
# with the key from 2, or a query at 15 with a key from 12?

# %% tags=["answer"]
print(f"{score(5, 2):.3f} {score(15, 2):.3f} {score(15, 12):.3f}")
assert np.isclose(score(5, 2), score(15, 12)) and not np.isclose(score(5, 2), score(15, 2))

# %% tags=["answer", "plot"]
for axes, positions in zip(canvas(3, columns=3), [(5, 2), (15, 2), (15, 12)], strict=True):
    axes.plot(*turned(1, 0, np.linspace(0, 2 * np.pi)), color="0.8")
    for name, position, colour in zip("qk", positions, (MARKED, "tab:blue"), strict=True):
        axes.annotate("", turned(1, 0, 0.3 * position), (0, 0), arrowprops={"arrowstyle": "-|>", "color": colour})
        axes.text(*turned(1.25, 0, 0.3 * position), f"{name} at {position}", color=colour, ha="center", va="center")
    axes.set(xlim=(-1.6, 1.6), ylim=(-1.5, 1.5), aspect="equal", title=f"score {score(*positions):.2f}")
    axes.axis("off")
show("A query and a key as arrows on a circle. At positions 5 and 2 they are as far apart as at 15 and 12")

# %% [markdown] tags=["answer"]
# The second. A dot product depends only on the angle *between* two vectors, and that angle is the distance between the
# tokens times the frequency. Each token is turned once, by its own position, and yet every score depends on the
# *relative* position alone. So a key can be turned before it goes into the KV cache, and never be touched again.

# %% [markdown]
# ## Many pairs, at many speeds
#
# One pair is like a clock with one hand: at a frequency of 0.3 it comes round every 21 tokens, so it cannot tell a
# distance of 3 from one of 24. A head of 32 numbers has 16 pairs, and gives each its own frequency. They fall from 1
# radian per token towards `1 / theta`, where `theta` is a constant from the model's config, 10,000 or more.

# %%
frequencies = 10_000 ** -(np.arange(16, dtype=np.float32) / 16)
distances = np.arange(200)

# %% tags=["plot"]
top, bottom = canvas(4.6, rows=2, sharex=True)
image = top.imshow(np.cos(frequencies[:, None] * distances), cmap="RdBu", aspect="auto", interpolation="nearest")
top.set(ylabel="pair", yticks=[0, 5, 10, 15], title="Each pair's score, for a query and a key that are equal")
top.figure.colorbar(image)
bottom.plot(distances, np.cos(frequencies[:, None] * distances).sum(axis=0))
bottom.set(xlabel="distance in tokens", ylabel="score", title="Their sum")
show()

# %% [markdown]
# The fast pairs tell neighbouring tokens apart. The slow pairs hardly move, so a head can use them to match by content,
# however far away a key is. Added up, the pairs give a matching key a score that tends to fall with distance.
#
# ## Three variations
#
# The families in lessons 7 to 9 all use this one op, `ops.rope(x, positions, frequencies, gain)`. With `P` frequencies
# it pairs dimension `i` with `i + P`, and leaves the dimensions from `2P` on as they are. They differ only in the
# frequencies and the gain that they pass.
#
# - **Partial RoPE**, in Qwen3.5, has frequencies for only a quarter of the head. The rest carries no position at all.
# - **Proportional RoPE**, in Gemma 4's full-attention layers, has pairs across the whole head, but the slowest three
#   quarters of them get a frequency of 0.
# - **YaRN**, in Laguna's full-attention layers, slows the slow pairs further. A text that is longer than those of the
#   first training then reaches no angles that are new to the model. It also has a `gain`, which sharpens the scores.
#
# **Predict.** These fixtures have heads of 32. In Qwen's and in Gemma's, which dimensions does RoPE change?

# %% tags=["answer"]
changed = {}
for family in ("qwen3_5", "gemma4"):
    theirs = np.array(load_fixture(family).model.layout[1].frequencies, np.float32)  # layer 1 has full attention
    changed[family] = np.flatnonzero(ops.rope(q[None], np.array([50]), theirs) != q).tolist()
    print(f"{family:8} has {len(theirs):2} frequencies, and changes {changed[family]}")
assert changed == {"qwen3_5": [0, 1, 2, 3, 4, 5, 6, 7], "gemma4": [0, 1, 2, 3, 16, 17, 18, 19]}

# %% [markdown] tags=["answer"]
# A quarter in both, but not the same quarter. Both configs say `partial_rotary_factor: 0.25`, and an engine that treats
# them alike gets one of them wrong.

# %% [markdown]
# ## Break it: pair the neighbours
#
# The paper that introduced RoPE pairs dimension 0 with 1, 2 with 3, and so on. That is just as good, if the weights
# were arranged for it. The checkpoints that transformers reads are not. We put such a RoPE into the Llama of lesson 1.


# %%
def rope_on_neighbours(x, position, frequencies, gain):
    a, b = turned(x[:, 0::2], x[:, 1::2], position * frequencies)
    return np.stack([a, b], axis=-1).reshape(x.shape)


# %% [markdown]
# **Predict.** At how many of the 70 positions are the logits still right?

# %% tags=["answer"]
llama = load_fixture("llama")
with swapped_in(llama.model, rope=rope_on_neighbours):
    errors = llama.errors()[-1]
print("the largest error in a logit, at the first positions:", errors[:6].round(3))
assert np.flatnonzero(errors < 1e-3).tolist() == [0]

# %% [markdown] tags=["answer"]
# At one: position 0, where every angle is 0. A test with a single token cannot see any mistake in RoPE.

# %% [markdown]
# ## Exercise
#
# Write RoPE for all the heads of one token. With `P = len(frequencies)`, pair `i` is `(x[:, i], x[:, i + P])`, and
# it turns by `position * frequencies[i]`. Multiply the turned dimensions by `gain`, and leave those from `2P` on alone.


# %%
def rope(x, position, frequencies, gain):
    """x [H, D], a position, frequencies [P] with 2P <= D, and a number -> [H, D]."""
    raise NotImplementedError("write rope")


print(check_rope(rope))

# %% [markdown]
# ## Read next
#
# - [`refimpl/ops/rope.py`](../../refimpl/ops/rope.py): the op, in five lines.
# - [`refimpl/models/rotary.py`](../../refimpl/models/rotary.py): how each kind of config becomes frequencies.
# - Su et al., [RoFormer](https://arxiv.org/abs/2104.09864), 2021: RoPE.
# - Peng et al., [YaRN](https://arxiv.org/abs/2309.00071), 2023: stretching it to longer texts.
# - Barbero et al., [Round and Round We Go!](https://arxiv.org/abs/2410.06205), 2024: what a trained model does with the
#   fast and the slow pairs, and why the slowest may as well stand still.
