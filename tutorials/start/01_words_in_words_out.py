# %% [markdown]
# # 1. Words in, words out
#
# A language model reads a text and writes what comes next. To do so it keeps a note on every word that it has read. The
# notes are called the *KV cache*, and for a long text they outgrow the memory of a GPU. **What happens when there is
# room for only some of them?**
#
# You will see a model find a fact, lose it, and get it back. It takes a quarter of an hour, and no mathematics. The
# [glossary](../glossary.md) has every term of the course.
#
# Our model is tiny, and has been trained on stories of one village. It knows about 160 words.

# %%
from refimpl import Context
from refimpl.course.pictures import HOST, MARKED, RESIDENT, canvas, show, tiles
from refimpl.course.village import load_trained, riddle
from refimpl.course.village.exercise import check_pool

model = load_trained("qwen")
tokenizer = model.tokenizer

# %% [markdown]
# ## Words in
#
# A model reads numbers. Its *tokenizer* cuts a text into *tokens*, here whole words, and gives each an id.

# %%
facts = "the baker sings . the miller sleeps . the king juggles . the nurse swims ."
print(tokenizer.encode(facts))

# %% [markdown]
# ## Words out
#
# A `Context` is one text that a model is reading. `feed` reads tokens, and `generate` writes them, one at a time.
#
# **Predict.** What does it say to "what does the miller do ?"

# %% tags=["answer"]
context = Context(model)
context.feed(tokenizer.encode(f"{facts} what does the miller do ?"))
reply = tokenizer.decode(list(context.generate(4)))
print(reply)
assert reply == "the miller sleeps ."

# %% [markdown] tags=["answer"]
# It cannot have known that. In every story that it was trained on, the miller did something else. It looked the answer
# up in its notes on your text, and that looking up is called *attention*.

# %% [markdown]
# ## The pool
#
# Here is a story of about 1,000 words, most of them on the weather. It ends with a question and the start of an answer.

# %%
long = riddle(seed=1)
ids = tokenizer.encode(long.prompt)
print(long.prompt[:110], "...", long.prompt[-70:], sep="\n")
print(f"The fact, '{long.answer}', is at token {long.position} of {len(ids)}.")

# %% [markdown]
# kvflash keeps the notes in *chunks*, here of 16 tokens. The GPU's room for them is the *pool*. When the pool is full,
# a chunk is moved to the computer's main memory, the *host*, which is larger and slower to reach.
#
# We allow a pool of 160 tokens, which is ten chunks. There is no GPU here, so both are ordinary arrays.


# %%
def ask(**settings):
    """The model's answer, and the chunks that were in the pool when it had read the question."""
    context = Context(model, chunk=16, **settings)
    context.feed(ids, lookahead=8)  # the last 8 tokens are the question
    in_the_pool = context.resident_chunks()
    answer = f"{long.opening} {tokenizer.decode(list(context.generate(2)))}"
    print(answer)
    return answer, in_the_pool


def draw(in_the_pool, title):
    axes, chunks = canvas(2.2), range(-(-len(ids) // 16))
    cells = [(chunk, RESIDENT if chunk in in_the_pool else HOST) for chunk in chunks]
    tiles(axes, [cells[row : row + 16] for row in chunks[::16]], ["", "", "", ""])
    row, column = divmod(long.position // 16, 16)
    axes.plot(column, row, "s", markersize=24, markerfacecolor="none", markeredgecolor=MARKED, markeredgewidth=2)
    axes.set(xticks=[], title=f"{title}. Blue chunks are in the pool, and the fact is in the red frame")
    show()


# %% [markdown]
# **Predict.** The fact's chunk left the pool long ago. Is the answer right?

# %% tags=["answer"]
answer, in_the_pool = ask(pool=160)
draw(in_the_pool, "The default")
assert answer == long.answer and long.position // 16 not in in_the_pool

# %% [markdown] tags=["answer"]
# It is. For each word that it writes, attention also reads the host's chunks, a few at a time. So a pool bounds the
# memory and changes no answer. The price is time, as all those chunks must be fetched again and again.

# %% [markdown]
# ## Break it: read only the pool
#
# To save that time, you can name a *policy*. Attention then reads the pool alone, and the policy chooses what is in it.
# The simplest, `lru`, keeps the first chunk and the latest ones.
#
# **Predict.** Will the model say that it does not know?

# %% tags=["answer"]
answer, in_the_pool = ask(pool=160, policy="lru")
assert answer != long.answer

# %% [markdown] tags=["answer"]
# No. It names a deed as readily as before, and it is the wrong one. Nothing tells a model that a note is missing.

# %% [markdown]
# ## Get it back
#
# The policy `scan` looks at the question first. It gives each chunk a score, and brings the best ones back to the pool.

# %%
answer, in_the_pool = ask(pool=160, policy="scan")
draw(in_the_pool, "The policy scan")
assert answer == long.answer and long.position // 16 in in_the_pool

# %% [markdown]
# That is the whole idea. The rest of the course shows how each part works, and has you write it.
#
# ## Exercise
#
# Change one number. What is the smallest pool in which even `lru` finds the fact? Count the chunks that it must keep in
# the picture, and multiply by 16.

# %%
POOL = 160
print(check_pool(POOL))

# %% [markdown]
# ## Read next
#
# - [From a string to a reply](../models/10_text_to_reply.py): real tokenizers, chat templates and sampling.
# - [One token through a transformer](../models/01_one_token.py): what the notes are, and how attention reads them.
# - [What a KV cache costs](../paging/01_cache_cost.py), if you know attention already.
# - [`stories.py`](../../refimpl/course/village/stories.py): the words that the model knows, for stories of your own.
