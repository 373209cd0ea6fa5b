# %% [markdown]
# # 1. Property-based testing
#
# An ordinary test runs one example that its author thought of. But the bugs of a KV cache hide in orders of events that
# nobody thought of. **How do you test for those?**
#
# In *property-based testing* you state a claim that must hold for every input, and a library makes up inputs to
# refute it. Ours is [Hypothesis](https://hypothesis.readthedocs.io). You need not have used it before. The
# [glossary](../glossary.md) lists the terms.
#
# ## The thing under test
#
# If you have not taken [the part on paging](../paging/02_page_table.py), this is all that you need of it. A text is
# cut into *chunks* of a few tokens. A *pool* on the GPU has a few *blocks*, and each holds the keys and values of one
# chunk, which is then *resident*. When a new chunk finds the pool full, an old one is *evicted* to host memory. Some
# are *protected* from that: the first (the *sink*), the newest, the `tail` chunks before the newest, and any that the
# user has *pinned*, by calling `pin` on their positions. Now and then a *policy* gives each chunk a score, and a
# *reselect* makes the best ones resident, which may *recall* some from the host. The *page table* does this
# bookkeeping, on plain integers.
#
# One of its rules concerns a chunk that the last reselect did not score: it is evicted only after the scored ones. We
# plant a bug there. Our `Buggy` table counts such a chunk as having a score of 0. That looks harmless, and it passes an
# ordinary test.

# %%
from hypothesis import given, settings
from hypothesis import strategies as st

from refimpl.conformance import BrokenRule, check_pager
from refimpl.course.exercises import check_my_pager
from refimpl.course.pictures import MARKED, canvas, show
from refimpl.paging.page_table import PageTable


class Buggy(PageTable):
    def _worth(self, chunk):  # the chunk with the least is evicted first
        scored_zero = 1, 0.0, chunk
        return super()._worth(chunk) if chunk in self.scores else scored_zero


table = Buggy(blocks=6, chunk=4, sinks=1, tail=2)
table.append(40)  # 10 chunks, of which 0, 7, 8 and 9 are protected
table.reselect([0.0, 0.1, 0.9, 0.2, 0.1, 0.5, 0.3, 0.0, 0.0, 0.0])
assert table.resident() == [0, 2, 5, 7, 8, 9]

# %% [markdown]
# ## A property and a strategy
#
# The hard part of a property is to say what is right without writing the program a second time. One way is to change
# the input in a manner that should make no difference, and compare the two runs. That is called a *metamorphic*
# property. Here is one: **only the order of the scores matters**, so adding 100 to all of them changes nothing.
#
# A *strategy* describes the inputs to try. `st.integers(1, 40)` gives a number, `st.lists(...)` gives a list, and
# `a | b` gives one or the other. Our input is a *run*, which is a list of steps. A step is either a number of tokens to
# append, or a list of scores for a reselect, repeated as often as it takes to cover the chunks.


# %%
def runs_with(scores):
    return st.lists(st.integers(1, 40) | st.lists(scores, min_size=1, max_size=6), min_size=1, max_size=30)


def resident_after(run, kind, shift):
    table = kind(blocks=6, chunk=4, sinks=1, tail=2)
    for step in run:
        if isinstance(step, int):
            table.append(step)
        else:
            table.reselect([step[chunk % len(step)] + shift for chunk in range(table.chunks)])
    return table.resident()


# %% [markdown]
# `@given(strategy)` turns a function into a test that Hypothesis calls again and again, with inputs from the strategy.
# `derandomize` makes it try the same inputs every time, so that a failure can be repeated. We also keep a list of what
# it tried, in order to draw it.


# %%
def search(kind, runs, examples=200):
    """Every run that was tried, and whether it failed."""
    tried = []

    @settings(derandomize=True, database=None, deadline=None, max_examples=examples, report_multiple_bugs=False)
    @given(runs)
    def only_the_order_matters(run):
        same = resident_after(run, kind, shift=0) == resident_after(run, kind, shift=100)
        tried.append((run, not same))
        assert same

    try:
        only_the_order_matters()
        print(f"{kind.__name__} passed all {len(tried)} runs")
    except AssertionError:
        print("first failure:   ", next(run for run, failed in tried if failed))
        print("after shrinking: ", tried[-1][0])
    return tried


assert not any(failed for _, failed in search(PageTable, runs_with(st.integers(-9, 9))))

# %% [markdown]
# The real table passes. When a run does fail, it is usually long and full of steps that do not matter. So Hypothesis
# *shrinks* it: it tries ever simpler runs, keeps those that still fail, and reports the simplest.
#
# **Predict.** What is the least that a run must do to show our bug?

# %% tags=["answer"]
tried = search(Buggy, runs_with(st.integers(-9, 9)), examples=2000)  # it stops at the first failure
simplest, failed = tried[-1]
assert failed and [type(step) for step in simplest[-3:]] == [int, list, int]


# %% tags=["answer", "plot"]
def size(run):
    return sum(step if isinstance(step, int) else len(step) for step in run)


axes = canvas()
for failing, colour, label in [(False, "0.7", "passes"), (True, MARKED, "fails")]:
    points = [(attempt, size(run)) for attempt, (run, failed) in enumerate(tried) if failed == failing]
    axes.scatter(*zip(*points, strict=True), s=14, color=colour, label=label)
axes.set(xlabel="attempt", ylabel="tokens and scores in the run", title="Hypothesis finds a failure, then shrinks it")
axes.legend()
show()

# %% [markdown] tags=["answer"]
# Three things. It overflows the pool, since a reselect does nothing before that. Then it reselects. Then it opens one
# more chunk, so that a chunk leaves the tail without a score and competes with the scored ones. `Buggy` counts it as 0.
# That is no lower than the scores as they were drawn, but far below them once 100 is added, so the two runs evict
# different chunks. Shrinking takes small steps, so it may leave a few appends at the start that could have been one.

# %% [markdown]
# ## Break it: a test that cannot fail
#
# **Predict.** Real scores are usually positive, so it would have been natural to draw them from 1 to 9. Is the bug
# found then?

# %% tags=["answer"]
assert not any(failed for _, failed in search(Buggy, runs_with(st.integers(1, 9))))

# %% [markdown] tags=["answer"]
# Never. The table is as wrong as before, but now 0 is below the scores both with and without the shift, so both runs
# make the same mistake. A test that passes tells you little until you have seen it fail. That is why this project keeps
# [a gallery of planted bugs](../../docs/testing.md#planted-bugs), and checks that its tests catch each. The practice is
# known as *mutation testing*.

# %% [markdown]
# ## A test that knows the rules
#
# A stronger test says what each step should do. `check_pager` is a *stateful* test: it makes a sequence of
# appends, reselects and pins, and after each call a judge checks every move against the paging rules. The judge shares
# no code with the page table. It reports the rule that was broken, and the calls that led there.
#
# Five fixed runs come first, for cases that chance seldom finds, and one of those catches our bug. Only after them does
# Hypothesis choose the calls, and shrink a failure. In lesson 4 you write such a test.

# %%
try:
    check_pager(Buggy)
except BrokenRule as broken:
    print(broken, broken.__notes__[0], sep="\n")
    assert broken.rule == "victim" and "no score" in broken.found
else:
    raise AssertionError("that should have been caught")

# %% [markdown]
# ## Exercise: write a pager
#
# See what it is like to program against such a test. Fill in the four gaps below, and let `check_pager` find what you
# missed. This is the longest exercise of the course, and the next lessons do not depend on it.
#
# - **Protection.** The first `sinks` chunks, the newest chunk, the `tail` chunks before the newest, and the chunks in
#   `pinned` are protected.
# - **The order of eviction.** First to leave are the chunks that scored NaN. Then come the other scored chunks, lowest
#   first, where a score may be infinite. Last come the chunks that have no score, oldest first.
# - **Appending.** A chunk *opens* when its first token arrives, and counts as the newest from that moment. `append`
#   must itself keep `self.length` and `self.chunks` up to date, as `pin` relies on `self.chunks`. If no block is free,
#   one unprotected chunk leaves before it gets its block.
# - **Reselecting.** While every chunk is resident, a reselect does nothing. Otherwise it replaces `self.scores` with
#   the scores of the unprotected chunks, and fills the blocks that are not protected with the best of those chunks. All
#   its page-outs come before its page-ins.
#
# A *move* is a tuple `(kind, chunk, block)`. The helpers `make_room`, `place` and `page_out` make the moves and return
# them, and `pin` shows how to use them.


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

# %% [markdown]
# ## Read next
#
# - [`pager_machine.py`](../../refimpl/conformance/pagers/pager_machine.py): the stateful test, and
#   [`judge.py`](../../refimpl/conformance/pagers/judge.py), its judge.
# - [`refimpl/paging/page_table.py`](../../refimpl/paging/page_table.py): our pager, to compare with yours.
# - Claessen and Hughes, [QuickCheck](https://doi.org/10.1145/351240.351266), 2000: where property-based testing began.
# - MacIver, Hatfield-Dodds and others, [Hypothesis](https://doi.org/10.21105/joss.01891), 2019.
