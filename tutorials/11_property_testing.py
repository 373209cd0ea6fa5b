# %% [markdown]
# # 11. Property-based testing
#
# A pager's bugs hide in orders of events that nobody thought of. **How do you test for those?**
#
# There is no model here, only the page table, and we plant a bug in it. This one compares scores as they are, and
# counts a chunk that has none as 0. It looks harmless, and it passes the example from lesson 2.

# %%
from hypothesis import given, settings
from hypothesis import strategies as st

from refimpl.conformance import BrokenRule, check_pager
from refimpl.course.exercises import check_my_pager
from refimpl.course.pictures import MARKED, canvas, show
from refimpl.paging.page_table import PageTable


class Buggy(PageTable):
    def _worth(self, chunk):
        return self.scores.get(chunk, 0.0), chunk


table = Buggy(blocks=6, chunk=4, sinks=1, tail=2)
table.append(40)
table.reselect([0.0, 0.1, 0.9, 0.2, 0.1, 0.5, 0.3, 0.0, 0.0, 0.0])
assert table.resident() == [0, 2, 5, 7, 8, 9]

# %% [markdown]
# A *property* is a claim about every run. Here is one: **only the order of the scores matters**, so adding 100 to all
# of them changes nothing. It needs no second pager to say what is right.
#
# Hypothesis makes up the runs. A step is a number of tokens to append, or a list of scores for a reselect. When a run
# fails, Hypothesis *shrinks* it: it tries ever simpler runs, and keeps those that still fail.
#
# **Predict.** What is the shortest run that shows the bug?

# %%
steps = st.lists(st.integers(1, 40) | st.lists(st.integers(-9, 9), min_size=1, max_size=6), min_size=1, max_size=30)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=500)


def resident_after(run, kind, shift):
    table = kind(blocks=6, chunk=4, sinks=1, tail=2)
    for step in run:
        if isinstance(step, int):
            table.append(step)
        else:
            table.reselect([step[chunk % len(step)] + shift for chunk in range(table.chunks)])
    return table.resident()


def search(kind, runs):
    """Every run that was tried, and whether it failed."""
    tried = []

    @seeded
    @given(runs)
    def only_the_order_matters(run):
        tried.append((run, resident_after(run, kind, 0) != resident_after(run, kind, 100)))
        assert not tried[-1][1]

    try:
        only_the_order_matters()
    except AssertionError:
        print("first failure:   ", next(run for run, failed in tried if failed))
        print("after shrinking: ", tried[-1][0])
    return tried


assert not any(failed for _, failed in search(PageTable, steps))
tried = search(Buggy, steps)
assert tried[-1][1] and len(tried[-1][0]) == 3


def size(run):
    return sum(step if isinstance(step, int) else len(step) for step in run)


axes = canvas()
for failing, colour, label in [(False, "0.7", "passes"), (True, MARKED, "fails")]:
    points = [(attempt, size(run)) for attempt, (run, failed) in enumerate(tried) if failed == failing]
    axes.scatter(*zip(*points, strict=True), s=14, color=colour, label=label)
axes.set(xlabel="attempt", ylabel="tokens and scores in the run", title="Hypothesis finds a failure, then shrinks it")
axes.legend()
show()

# %% [markdown]
# Three steps: overflow the pool, reselect, and open more chunks. A chunk that has just left the tail has no score, so
# here it counts as 0, and whether it leaves first depends on where 0 happens to lie among the scores. By the rules it
# leaves last.
#
# ## Break it: a test that cannot fail
#
# **Predict.** Scores are usually positive, so suppose that we had drawn them from 1 to 9. Is the bug found?

# %%
positive = st.lists(st.integers(1, 40) | st.lists(st.integers(1, 9), min_size=1, max_size=6), min_size=1, max_size=30)
assert not any(failed for _, failed in search(Buggy, positive))

# %% [markdown]
# Never. The pager is as wrong as before, but it is wrong in the same way with and without the shift. A test is worth
# what it has been seen to catch, which is why this project keeps [a gallery of planted
# bugs](../docs/testing.md#planted-bugs).
#
# A stronger test knows the rules. `check_pager` mixes appends, reselects and pins, and has every move judged. It
# numbers the calls as lines:

# %%
try:
    check_pager(Buggy)
except BrokenRule as broken:
    print(broken, broken.__notes__[0], sep="\n")
else:
    raise AssertionError("that should have been caught")

# %% [markdown]
# ## Exercise: write a pager
#
# The bookkeeping and the pins are here. Fill in the four gaps, and let `check_pager` find what you missed.
#
# - The sinks, the head, the `tail` chunks before it and the pinned chunks are protected.
# - First to leave are the chunks scored NaN, then the lowest scores, then the chunks with no score, oldest first. A
#   score may be infinite.
# - When a chunk opens, it is the head already. If no block is free, one chunk leaves.
# - A reselect is skipped while every chunk is resident. Otherwise it replaces `scores` with those of the unprotected
#   chunks, and fills the blocks that are not protected with the best. Page-outs go first.


# %%
class MyPager:
    def __init__(self, blocks, chunk, sinks, tail):
        self.blocks, self.chunk, self.sinks, self.tail = blocks, chunk, sinks, tail
        self.length = self.chunks = 0  # tokens written, and chunks opened
        self.block_of, self.free, self.pinned, self.scores = {}, list(range(blocks)), set(), {}

    def is_protected(self, chunk):
        raise NotImplementedError("write is_protected")

    def worth(self, chunk):
        """A key to sort by: the least leaves first."""
        raise NotImplementedError("write worth")

    def append(self, count):
        """Open the chunks that `count` more tokens need, and return the list of moves."""
        raise NotImplementedError("write append")

    def reselect(self, scores):
        """Given one score for each chunk, return the list of moves."""
        raise NotImplementedError("write reselect")

    def pin(self, start, stop):
        pinned = self.pinned | {position // self.chunk for position in range(start, stop)}
        if self.sinks + self.tail + 2 + len(pinned) > self.blocks:
            raise ValueError("that would leave nothing to evict")
        self.pinned, moves = pinned, []
        for chunk in sorted(pinned):
            if chunk < self.chunks and chunk not in self.block_of:
                moves += [*self.make_room(), self.place("page_in", chunk)]
        return moves

    def make_room(self):
        unprotected = [chunk for chunk in self.block_of if not self.is_protected(chunk)]
        return [] if self.free else [self.page_out(min(unprotected, key=self.worth))]

    def place(self, kind, chunk):
        """`kind` is "open" or "page_in"."""
        self.block_of[chunk] = self.free.pop()
        return kind, chunk, self.block_of[chunk]

    def page_out(self, chunk):
        self.free.append(self.block_of.pop(chunk))
        return "page_out", chunk, self.free[-1]


print(check_my_pager(MyPager))
