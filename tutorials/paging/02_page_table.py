# %% [markdown]
# # 2. The page table
#
# The pool has room for a few chunks of the text, and the rest wait on the host. **Who keeps track of which chunk is
# where, and decides which one leaves next?**
#
# The *page table* does. The room for one chunk in the pool is called a *block*, and the table maps each resident chunk
# to its block, as an operating system maps pages to frames. vLLM's PagedAttention brought this idea to KV caches, so
# that many texts could share a GPU without wasting memory. KVFlash uses it so that one text can be larger than the
# pool.
#
# The table holds only integers, so we need no model yet. This is the class that the engine runs, with chunks of 4
# tokens in place of 64. `append` makes room for more tokens, and returns the *events* that it decided on.

# %%
from refimpl import Context, KVFlashError, Policy
from refimpl.course.exercises import check_position_in
from refimpl.course.pictures import PROTECTED, RESIDENT, canvas, show, tiles
from refimpl.course.stepper import stepping
from refimpl.course.tiny_models import random_text, tiny_model
from refimpl.paging.page_table import PageTable

table = PageTable(blocks=6, chunk=4, sinks=1, tail=2)
for event in table.append(10):
    print(event)
print(table)
assert table.resident() == [0, 1, 2]

# %% [markdown]
# Ten tokens *opened* three chunks, and each got a free block. Four words will keep coming back. The first two are about
# the text, and the last two are about the pool:
#
# - a **position** is a token's index in the text;
# - a **chunk** is 4 consecutive positions, so position `p` is in chunk `p // 4`;
# - a **block** is room in the pool for one chunk;
# - a **slot** is room in the pool for one token. A position's slot is `block * 4 + position % 4`.
#
# ## The first eviction
#
# When a chunk opens and no block is free, another chunk is *paged out* to the host. Some chunks are *protected* from
# that:
#
# - The first chunk, the **sink**. A softmax must put its weight somewhere even when no key matches, and trained models
#   put it on the first few tokens. If these *attention sinks* are evicted, the model's text falls apart.
# - The **newest** chunk, which is still being written.
# - The **tail**, here the 2 chunks before the newest, because the next token depends most on the last few.
# - Any chunks that the user has **pinned**, such as those of a system prompt.
#
# **Predict.** Fourteen more tokens fill the pool. Which chunk leaves when position 24 arrives, and which slot does that
# position get?

# %% tags=["answer"]
table.append(14)
assert table.all_resident
events = table.append(1)
print(*events, table, sep="\n")
assert [event.chunk for event in events if event.kind == "page_out"] == [1]
assert table.slot(24) == 4

# %% [markdown] tags=["answer"]
# Chunk 1 leaves, as it is the oldest that is not protected. The new chunk takes over its block, block 1, so position 24
# gets slot 4. From here on, the order of the slots is not the order of the text.

# %% [markdown]
# ## Getting a chunk back
#
# Left alone, the table always evicts the oldest chunk that it may. That is the `lru` policy (least recently used, where
# only writing counts as a use). It keeps the sink and the most recent text, and never recalls anything.
#
# A better *policy* gives every chunk a score for how much the text needs it now. Lesson 7 shows how. In a *reselect*,
# the table takes those scores, and fills all the unprotected blocks with the best chunks, whether they are in the pool
# or on the host. Those on the host are *paged in*.

# %%
table.append(15)
print(table)
#         chunk 0    1    2    3    4    5    6    7    8    9
scores = [0.0, 0.1, 0.9, 0.2, 0.1, 0.5, 0.3, 0.0, 0.0, 0.0]

# %% [markdown]
# **Predict.** There are now 10 chunks. Four of them are protected, so the others compete for two blocks. With these
# scores, what moves?

# %% tags=["answer"]
assert table.resident() == [0, 5, 6, 7, 8, 9]
events = table.reselect(scores)
print(*events, table, sep="\n")
assert [(event.kind, event.chunk) for event in events] == [("page_out", 6), ("page_in", 2)]

# %% [markdown] tags=["answer"]
# The best two are chunks 2 and 5. Chunk 5 is resident already, so chunk 6 makes way for chunk 2. Notice that chunk 2
# does not return to the block that it had before, and that the protected chunks stay although they scored 0.

# %% [markdown]
# The table remembers the scores. Whenever a chunk opens afterwards, the resident chunk with the lowest score leaves.
# A chunk that was still protected at the reselect has no score, and leaves only after all the scored ones. Here is the
# whole story from the start, with three more chunks after the reselect. Time runs from left to right.

# %%
replay = PageTable(blocks=6, chunk=4, sinks=1, tail=2)
moments = []
for chunk in range(13):
    if chunk == 10:
        replay.reselect(scores)
        moments.append(("reselect", replay.copy()))
    replay.append(4)
    moments.append((f"open {chunk}", replay.copy()))
assert [moment.resident()[1] for _, moment in moments[-4:]] == [2, 2, 7, 8]


# %% tags=["plot"]
def in_block(moment, block):
    for chunk, its_block in moment.block_of.items():
        if its_block == block:
            return chunk, PROTECTED if moment.is_protected(chunk) else RESIDENT
    return "", "white"


axes, rows = canvas(3.6), [[in_block(moment, block) for _, moment in moments] for block in range(6)]
tiles(axes, rows, [f"block {block}" for block in range(6)])
axes.set_xticks(range(len(moments)), [name for name, _ in moments], rotation=45, ha="right")
axes.set_title("Which chunk each block holds (orange: protected; blue: may be evicted)")
show()

# %% [markdown]
# The recalled chunk 2 outlasts chunk 5, which scored lower, and then it leaves too. A score says what the text needed
# when it was given, and the text moves on. So while the engine generates, it reselects again at intervals of at least
# `tau` tokens.
#
# ## Step through it
#
# Here the real engine goes through the same story, with a tiny model and a policy that gives our scores. Naming a
# policy turns exact mode off, but the table follows the same rules in both. `stepping` records every move, and makes a
# page on which you can walk through them. Press **Forward**, and before each step try to say what comes next. The page
# gives the rule behind each move.


# %%
class OurScores(Policy):
    def scores(self, evidence):
        return scores if evidence.chunks == 10 else None  # None means: change nothing


context = Context(tiny_model("llama"), pool=24, chunk=4, sinks=1, tail=2, policy=OurScores(), tau=2)
with stepping(context):
    context.feed(random_text(38))
    list(context.generate(14))
assert context.sequence.table.block_of == replay.block_of

# %% [markdown]
# ## Break it
#
# What if the protected chunks fill the pool? Then a chunk could find no free block and nothing to evict. A careless
# pager answers "slot -1", and the write that follows corrupts memory. NumPy would not even complain, as index -1 is its
# last row. So the table refuses such a pool before it is used, and it refuses a pin that would have the same effect.

# %%
for attempt in (lambda: PageTable(blocks=4, chunk=4, sinks=1, tail=2), lambda: table.pin(4, 12)):
    try:
        attempt()
    except KVFlashError as refusal:
        print(refusal)
    else:
        raise AssertionError("that should have been refused")

# %% [markdown]
# ## Exercise
#
# `table.slot` goes from a position to its slot. Attention will need the opposite: which position does a slot hold?
# Write `position_in`. It returns -1 for a slot that holds nothing, and there are two ways for that to happen.


# %%
def position_in(table, slot):
    """Use `table.block_of` (a dict from chunk to block), `table.chunk` (a chunk's size) and `table.length`."""
    raise NotImplementedError("write position_in")


print(check_position_in(position_in))

# %% [markdown]
# ## Read next
#
# - [`refimpl/paging/page_table.py`](../../refimpl/paging/page_table.py): all the rules. `_worth` is the order of
#   eviction. Then [`pager.py`](../../refimpl/paging/pager.py) copies the bytes to match the events.
# - [Property-based testing](../testing/01_property_testing.py): write a page table of your own.
# - Kwon et al., [Efficient Memory Management for Large Language Model Serving with
#   PagedAttention](https://arxiv.org/abs/2309.06180), 2023: blocks and block tables.
# - Xiao et al., [Efficient Streaming Language Models with Attention Sinks](https://arxiv.org/abs/2309.17453), 2023:
#   StreamingLLM, which keeps the sinks and the recent text, as `lru` does.
