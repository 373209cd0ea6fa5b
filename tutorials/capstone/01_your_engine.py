# %% [markdown]
# # 1. Your own engine
#
# In Models you wrote the ops, and in Paging the pieces of a pager. Each was checked alone. **Do they make an engine
# that answers a question?**
#
# Here you join them, as [`minimal.py`](../../refimpl/minimal.py) does. You need Models 1 and Paging 2, 7 and 11. The
# [glossary](../glossary.md) has the terms. First we collect the ops that you have written. Where one is missing, ours
# stands in.

# %%
import numpy as np

from refimpl.course.capstone_exercise import check_engine
from refimpl.course.engine_frame import Frame
from refimpl.course.my_ops import my_ops
from refimpl.course.optional import real_model
from refimpl.course.pictures import canvas, show, show_source
from refimpl.course.swapping import swapped_in
from refimpl.course.village import NAMES, load_trained, riddle

ops = my_ops()

# %% [markdown]
# ## The frame
#
# This class has the loop and the bookkeeping. It does not yet have KVFlash: a chunk that leaves is thrown away, nothing
# comes back, and attention wants all its keys in one array.

# %%
show_source(Frame)

# %% [markdown]
# With a block for every chunk, that is enough. This is the trained Qwen, running on your ops.

# %%
model, asked = load_trained("qwen"), riddle(seed=7, words=220, facts=12)
with swapped_in(model, **ops):
    roomy = Frame(model, blocks=15)
    roomy.feed(asked.prompt)
    query, said = roomy.queries[1], roomy.write(2)
print(asked.question, asked.opening, said)
assert asked.is_answered_by(said)

# %% [markdown]
# ## Break it: five blocks
#
# **Predict.** The story has 14 chunks. Which five are left at its end, and is the answer right?

# %% tags=["answer"]
cramped = Frame(model, blocks=5)
cramped.feed(asked.prompt)
print(sorted(cramped.block_of), asked.opening, said := cramped.write(2))
assert not asked.is_answered_by(said) and asked.position // 16 not in cramped.block_of

# %% [markdown] tags=["answer"]
# The first and the last four, and the fact is not among them.

# %% [markdown]
# ## What should a score be?
#
# To recall the right chunk you need a number for each. Here are two, from the question's last query. One is the cosine
# with the chunk's mean key, as in `minimal.py`. The other is the share of attention that the chunk would get.
#
# **Predict.** One key of the chunk's 16 matters. Which score stands out more at the fact?

# %% tags=["answer"]
chunks = roomy.unprotected()
keys = np.array([k.repeat(2, axis=1) for k, _ in roomy.pieces(1, chunks, roomy.position)])  # [chunks, rows, H, D]
means = keys.mean(axis=1)
cosines = (means * query).sum(axis=2) / np.linalg.norm(means, axis=2) / np.linalg.norm(query, axis=1)
masses = np.exp(roomy.heads.scale * (keys * query).sum(axis=3)).sum(axis=1)  # [chunks, H]
shares = (masses / masses.sum(axis=0)).max(axis=1)
assert chunks[shares.argmax()] == asked.position // 16 and shares.max() > 0.9 and np.ptp(cosines.max(axis=1)) < 0.5

# %% tags=["answer", "plot"]
axes = canvas()
axes.bar(np.array(chunks) - 0.2, cosines.max(axis=1), 0.4, label="cosine with the mean key")
axes.bar(np.array(chunks) + 0.2, shares, 0.4, label="share of attention")
axes.set(xlabel="chunk", ylabel="the best head's score", title=f"The fact is in chunk {asked.position // 16}")
axes.legend()
show()

# %% [markdown] tags=["answer"]
# The share. A mean blurs the one key with the 15 others. The share costs more, as it reads every key, but you pay that
# once for a question and not for every token.

# %% [markdown]
# ## Exercise
#
# Replace the frame's four methods.
#
# 1. `page_out` keeps a copy of the chunk's block in `self.host`, and takes the chunk out of `self.block_of`.
# 2. `page_in` puts it back, into `self.free_block()`.
# 3. `attend_to` takes the pieces one at a time, and joins their partial softmaxes. This gives exact mode.
# 4. `score` gives each piece a number, higher for one that the query needs. The design is yours.
#
# The checker tries each, and then asks all three trained models a question from five blocks. Once it says `Right.`, the
# last lines run your engine on your ops, and on the real SmolLM2 if you have it.


# %%
class MyEngine(Frame):
    def page_out(self, chunk):
        raise NotImplementedError("write page_out")

    def page_in(self, chunk):
        raise NotImplementedError("write page_in")

    def attend_to(self, q, pieces, scale):
        """q [H, D], and an iterator of keys and values, each [rows, G, D] -> [H, D]."""
        raise NotImplementedError("write attend_to")

    def score(self, q, pieces, scale):
        """The same arguments -> [pieces]."""
        raise NotImplementedError("write score")


def answer(model, text, question, chunk):
    """Exactly, and then from the pool alone."""
    for exact in (True, False):
        with swapped_in(model, **ops):
            engine = MyEngine(model, blocks=5, chunk=chunk, exact=exact)
            engine.feed(text)
            if not exact:
                engine.recall_for(question)
            engine.feed(question)
            print(f"{exact=}: {question.strip()} {engine.write(3).strip()}")


smollm = real_model()
print(verdict := check_engine(MyEngine))
if verdict == "Right.":
    for name in NAMES:
        answer(load_trained(name), asked.story, f"{asked.question} {asked.opening}", chunk=16)
    if smollm:
        diary = "A diary, found in an attic long ago. My cat is called Biscuit." + 8 * " It rained, and nobody came."
        answer(smollm, diary, " My cat is called", chunk=8)

# %% [markdown]
# ## Read next
#
# - [Your own kernel in the engine](02_your_kernel.py), the other half of the capstone.
# - [The tour](../../docs/layout.md) follows the same steps through the real engine.
# - [Your own policy](../paging/08_your_own_policy.py) shows how to give your score to the real engine, and measure it.
