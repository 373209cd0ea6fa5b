# %% [markdown]
# # 2. The page table
#
# A model remembers a key and a value for every token that it has read. **How can it read a text that is
# longer than the memory it has for them?**
#
# It cuts the text into *chunks*, and keeps a *pool* with room for a few. The room for one chunk is a *block*.
# The other chunks wait on the host. The page table says which chunk is in which block, and it is only integers,
# so this lesson needs no model. It is the class that the engine runs, with chunks of 4 tokens rather than 64.

# %%
from refimpl import KVFlashError
from refimpl.course.exercises import check_position_in
from refimpl.course.pictures import PROTECTED, RESIDENT, canvas, show, tiles
from refimpl.paging.page_table import PageTable

table = PageTable(blocks=6, chunk=4, sinks=1, tail=2)
for event in table.append(10):
    print(event)
print(table)
assert table.resident() == [0, 1, 2]

# %% [markdown]
# Ten tokens opened three chunks. Four words will keep coming back, and none stands in for another:
#
# - a **position** is a token's index in the text;
# - a **chunk** is 4 consecutive positions;
# - a **block** is room in the pool for one chunk;
# - a **slot** is one row of the pool: `block * 4 + position % 4`.
#
# ## The first eviction
#
# Some chunks are *protected*: the first (the *sink*, on which models park spare attention), the one being written
# (the *head*, which has nothing to do with an attention head), and the two before that (the *tail*). A user can also
# *pin* a range of positions, such as a system prompt, to protect its chunks.
#
# **Predict.** Fourteen more tokens fill the pool. Which chunk leaves when position 24 arrives, and which slot
# does that position get?

# %%
table.append(14)
assert table.all_resident
events = table.append(1)
print(*events, table, sep="\n")
assert [event.chunk for event in events if event.kind == "page_out"] == [1]
assert table.slot(24) == 4

# %% [markdown]
# Chunk 1, the oldest that is not protected, and position 24 takes its first slot, 4. From here on, slot order
# is not text order.
#
# ## Getting a chunk back
#
# Left alone, the table keeps the newest chunks. That is the `lru` policy, and it never recalls anything.
# A better policy gives every chunk a score, and a *reselect* fills the unprotected blocks with the best.
#
# **Predict.** At 40 tokens there are 10 chunks. Four are protected, so two blocks are open to competition.
# With the scores below, what moves?

# %%
table.append(15)
assert table.resident() == [0, 5, 6, 7, 8, 9]
#         chunk 0    1    2    3    4    5    6    7    8    9
scores = [0.0, 0.1, 0.9, 0.2, 0.1, 0.5, 0.3, 0.0, 0.0, 0.0]
events = table.reselect(scores)
print(*events, table, sep="\n")
assert [(event.kind, event.chunk) for event in events] == [("page_out", 6), ("page_in", 2)]

# %% [markdown]
# Chunk 2 comes back, into the block that chunk 6 left, not the one it had before. The protected chunks stay
# although they scored 0.
#
# The scores outlive the reselect. When a chunk opens, the lowest scorer leaves, and chunks that were too new to
# have a score leave only after those. Here is the whole story, with three more chunks at the end.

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


def in_block(moment, block):
    for chunk, its_block in moment.block_of.items():
        if its_block == block:
            return chunk, PROTECTED if moment.is_protected(chunk) else RESIDENT
    return "", "white"


axes = canvas(3.6)
tiles(
    axes, [[in_block(moment, block) for _, moment in moments] for block in range(6)], [f"block {b}" for b in range(6)]
)
axes.set_xticks(range(len(moments)), [name for name, _ in moments], rotation=45, ha="right")
axes.set_title("Which chunk each block holds (orange: protected; blue: may be evicted)")
show()

# %% [markdown]
# The recalled chunk 2 outlasts chunk 5, and then goes too: a score is news about the text as it was. That is
# why generation reselects again and again.
#
# ## Break it
#
# What if the protected chunks fill the pool? The next chunk would find no block and nothing to evict. A pager
# that answers "slot -1" then corrupts memory, and NumPy would quietly write the *last* row. So such a pool is
# refused before it is used, and so is a pin that would make one.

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
# Attention will need the opposite of `table.slot`: which position does a slot hold? Write `position_in`.
# It returns -1 for a slot that holds nothing, and there are two ways for that to happen.


# %%
def position_in(table, slot):
    """Use `table.block_of` (chunk -> block), `table.chunk` and `table.length`."""
    raise NotImplementedError("write position_in")


print(check_position_in(position_in))
