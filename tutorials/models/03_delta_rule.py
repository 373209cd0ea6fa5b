# %% [markdown]
# # 3. A memory of fixed size: the delta rule
#
# Attention keeps every key and value, so its memory grows with the text, and so does the work for each token. Three
# quarters of Qwen3.5's layers do something else. They are *gated DeltaNet* layers, and each of their heads keeps just
# one matrix, however long the text is. **How can one matrix remember keys and values?**
#
# We build such a memory at a size that can be read by eye: 4 by 4. Its keys are four pets, and its values are four
# colours. Each is a vector with a single 1 in it.

# %%
import numpy as np

from refimpl.course.diagrams import matrices
from refimpl.course.model_exercises import check_delta_step
from refimpl.course.pictures import canvas, show

PETS, COLOURS = ["cat", "dog", "hen", "owl"], ["red", "blue", "green", "pink"]
cat, dog, hen, owl = np.eye(4)
red, blue, green, pink = np.eye(4)


def in_words(value):
    return " + ".join(f"{x:.3g} {name}" for x, name in zip(value, COLOURS, strict=True) if abs(x) > 1e-9) or "nothing"


# %% [markdown]
# ## Storing and reading
#
# The *outer product* `np.outer(k, v)` is the matrix whose row `i` is `k[i] * v`. To store the value `v` under the key
# `k`, add that matrix to the memory. To read, multiply a query by the memory.
#
# This works because `q @ np.outer(k, v)` is `(q @ k) * v`. A read returns every stored value, each weighted by how well
# its key matches the query. That is attention without the softmax, and it is called *linear attention*. Dropping the
# softmax is what lets us add the tokens together beforehand, and keep only their sum.

# %%
empty = np.zeros((4, 4))
one = empty + np.outer(cat, red)
two = one + np.outer(dog, blue)
print(f"cat: {in_words(cat @ two)}; dog: {in_words(dog @ two)}; hen: {in_words(hen @ two)}")

# %% tags=["plot"]
matrices({"empty": empty, "after cat = red": one, "after dog = blue": two}, PETS, COLOURS)

# %% [markdown]
# **Predict.** Now the text says that the cat is green, and we store that in the same way. What does `cat` read?

# %% tags=["answer"]
added = two + np.outer(cat, green)
print(in_words(cat @ added))
assert np.array_equal(cat @ added, red + green)

# %% [markdown] tags=["answer"]
# Red plus green. A memory that can only add can never change its mind, and over a long text it turns into a blur.

# %% [markdown]
# ## Overwriting
#
# The cure is to look before writing. Read what the key returns now, and store only the *difference* between that and
# the value that it should return. This difference is the "delta" of the *delta rule*. A number `beta`, from 0 to 1,
# says how much of the correction to make. With the memory $M$, and $k$ and $v$ as rows:
#
# $$M \leftarrow M + \beta k^T (v - k M)$$


# %%
def write(memory, k, v, beta=1.0):
    error = v - k @ memory
    return memory + np.outer(k, beta * error)


overwritten = write(two, cat, green)
print(f"cat: {in_words(cat @ overwritten)}; dog: {in_words(dog @ overwritten)}")
assert np.array_equal(cat @ overwritten, green) and np.array_equal(dog @ overwritten, blue)

# %% tags=["plot"]
matrices({"before": two, "the correction, for cat = green": overwritten - two, "after": overwritten}, PETS, COLOURS)

# %% [markdown]
# The correction takes red out and puts green in, and leaves the dog alone. If you know gradient descent, this is one
# step of it, with `beta` as the learning rate, on half the squared length of `v - k @ memory`. The memory is a tiny
# linear model that is trained while the text is read.
#
# **Predict.** Start again from the red cat, and write `cat = green` twice, with `beta = 0.5`. What does `cat` read?

# %% tags=["answer"]
halves = write(write(two, cat, green, beta=0.5), cat, green, beta=0.5)
print(in_words(cat @ halves))
assert np.array_equal(cat @ halves, 0.25 * red + 0.75 * green)

# %% [markdown] tags=["answer"]
# A quarter red and three quarters green: each write closes half of the gap that is left. With `beta = 0` a token writes
# nothing, which is how the model passes over tokens that are not worth storing.

# %% [markdown]
# ## Fading
#
# The delta rule replaces one key's value at a time. When the subject changes, the model needs to clear everything,
# without naming each old key. So before each write, the *gated* delta rule multiplies the whole memory by a `decay`
# between 0 and 1.
#
# **Predict.** We store cat, dog, hen and owl in that order, with a decay of 0.5 before each write. How strongly does
# each read back at the end?

# %% tags=["answer"]
memory, steps = empty, {}
for name, k, v in zip(PETS, (cat, dog, hen, owl), (red, blue, green, pink), strict=True):
    memory = steps[f"after {name}"] = write(0.5 * memory, k, v)
print(*(in_words(k @ memory) for k in (cat, dog, hen, owl)), sep="; ")
assert np.diag(memory).tolist() == [0.125, 0.25, 0.5, 1]

# %% tags=["answer", "plot"]
matrices(steps, PETS, COLOURS)

# %% [markdown] tags=["answer"]
# The newest is whole, since the fading comes before the write, and each older one has been halved once more. In a real
# model every token chooses its own `decay` and `beta`, as lesson 4 shows.

# %% [markdown]
# ## The price: the memory fills up
#
# Our four keys are at right angles to each other, so writing one never disturbs another. But four dimensions have room
# for only four such keys. A fifth must overlap with them.
#
# **Predict.** `kitten` is 0.8 cat and 0.6 dog, so its length is 1. With the cat red and the dog blue, we write
# `kitten = pink`. Does `kitten` read pink? Does `cat` still read red?

# %% tags=["answer"]
kitten = 0.8 * cat + 0.6 * dog
crowded = write(two, kitten, pink)
print(f"kitten: {in_words(kitten @ crowded)}; cat: {in_words(cat @ crowded)}")
assert np.allclose(kitten @ crowded, pink) and (cat @ crowded).argmax() == COLOURS.index("pink")

# %% [markdown] tags=["answer"]
# With `beta = 1`, the newest key reads back exactly, but it gets there at the cost of the keys that it overlaps. The
# cat is now more pink than red.

# %% [markdown]
# Qwen's memories are 128 by 128. Here is one of that size, after 1,000 random keys and values, with no fading at all.

# %%
rng = np.random.default_rng(0)
keys, values = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in rng.standard_normal((2, 1000, 128)))
memory = np.zeros((128, 128))
for k, v in zip(keys, values, strict=True):
    memory = write(memory, k, v)
read = keys @ memory
likeness = ((read * values).sum(axis=1) / np.linalg.norm(read, axis=1))[::-1]  # by age: a cosine of 1 is perfect
assert likeness[:10].mean() > 0.95 and likeness[500:].mean() < 0.05

# %% tags=["plot"]
axes = canvas()
axes.plot(likeness, ".", markersize=3)
axes.set(xlabel="writes since this value was stored", ylabel="cosine of what is read with it")
axes.set_title("A memory of 128 by 128 holds the last hundred or so values")
show()

# %% [markdown]
# A trained model does better than this, because it chooses what to store. But no matrix of fixed size can quote any
# line of a book. So Qwen3.5 keeps ordinary attention in every fourth layer, and is called a *hybrid*.
#
# ## Break it: a key that is too long
#
# Every key so far has had length 1.
#
# **Predict.** We write the same value five times, under the key `2 * cat`. What does that key read after each write?

# %% tags=["answer"]
memory, reads = empty, []
for _ in range(5):
    memory = write(memory, 2 * cat, red)
    reads.append(float((2 * cat @ memory)[0]))
print(reads)
assert reads == [4, -8, 28, -80, 244]

# %% [markdown] tags=["answer"]
# It should read 1 red, and it explodes. The key's length counts once in the write and once in the read, so each
# correction is 4 times too large, and leaves an error 3 times the last. That is why DeltaNet divides every key by
# its length.

# %% [markdown]
# ## Exercise
#
# Put the pieces together into one step of the gated delta rule: fade the memory, correct it, and then read it with the
# query. Keys and values need not be the same size. Return a new memory, and leave the one that you were given as it is.


# %%
def delta_step(memory, q, k, v, decay, beta):
    """memory [Dk, Dv], q and k [Dk], v [Dv], and two numbers -> the output [Dv], and the new memory [Dk, Dv]."""
    raise NotImplementedError("write delta_step")


print(check_delta_step(delta_step))

# %% [markdown]
# ## Read next
#
# - [`refimpl/ops/delta.py`](../../refimpl/ops/delta.py): your step is the four lines inside the loop of `delta_rule`.
# - Katharopoulos et al., [Transformers are RNNs](https://arxiv.org/abs/2006.16236), 2020: linear attention.
# - Schlag, Irie and Schmidhuber, [Linear Transformers Are Secretly Fast Weight
#   Programmers](https://arxiv.org/abs/2102.11174), 2021: the limit on its capacity, and the delta rule.
# - Yang, Kautz and Hatamizadeh, [Gated Delta Networks](https://arxiv.org/abs/2412.06464), 2024: the delta rule with
#   fading. Its memory is the transpose of ours.
