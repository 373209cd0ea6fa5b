# %% [markdown]
# # 4. A stateful test, and shrinking
#
# Some bugs need a history: a chunk must leave, come back, and leave again. In lesson 1 we drew such a run as a list.
# But a list is drawn before anything runs, so no step can depend on the state, such as how many chunks there are by
# then.
#
# **How do you let Hypothesis drive an object, call by call?**
#
# We test lesson 1's page table again. `table.block_of` maps each resident chunk to its block, and `table.free` lists
# the other blocks. This one has a bug. When a chunk that was once recalled leaves again, its block is freed twice.

# %%
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from refimpl import KVFlashError  # noqa: F401 (for the exercise)
from refimpl.course.pictures import MARKED, canvas, show
from refimpl.course.stateful_exercise import check_machine
from refimpl.paging.page_table import PageTable


class FreesTwice(PageTable):
    recalled = frozenset()

    def _place(self, kind, chunk):
        if kind == "page_in":
            self.recalled |= {chunk}
        return super()._place(kind, chunk)

    def _vacate(self, kind, chunk):
        if chunk in self.recalled:
            self.free.append(self.block_of[chunk])
        return super()._vacate(kind, chunk)


# %% [markdown]
# ## Rules and invariants
#
# A *stateful test*, or *state machine*, is a class. For each example Hypothesis makes a new instance, and calls its
# methods in an order of its own choosing.
#
# - A `@rule` is a call that it may make. Its arguments come from strategies. With `st.data()`, a rule can draw while it
#   runs, and so can look at the state first.
# - A `@precondition` says when a rule is allowed.
# - An `@invariant` is a claim that is checked after every call.
#
# Our invariant says that every block is either free or in use, and just once. We also note each run's calls.

# %%
runs = []


class Blocks(RuleBasedStateMachine):
    Table = PageTable

    def __init__(self):
        super().__init__()
        self.table, self.run = self.Table(blocks=6, chunk=4, sinks=1, tail=2), {"calls": [], "failed": False}
        runs.append(self.run)

    @rule(chunks=st.integers(1, 8))
    def append(self, chunks):
        self.run["calls"].append(f"append {chunks} chunks")
        self.table.append(4 * chunks)

    @precondition(lambda self: not self.table.all_resident)  # before that, a reselect does nothing
    @rule(data=st.data())
    def reselect(self, data):
        wanted = data.draw(st.sampled_from(self.table.unprotected()))
        self.run["calls"].append(f"reselect, for chunk {wanted}")
        self.table.reselect([float(chunk == wanted) for chunk in range(self.table.chunks)])

    @invariant()
    def no_block_is_lost_or_doubled(self):
        self.run["failed"] = sorted([*self.table.free, *self.table.block_of.values()]) != list(range(6))
        assert not self.run["failed"]


def finds_a_bug(table, steps=12, examples=30):
    """Run the machine on this class of table, with at most so many calls in each example."""
    runs.clear()
    limits = {"max_examples": examples, "stateful_step_count": steps, "phases": [Phase.generate, Phase.shrink]}
    seeded = settings(**limits, derandomize=True, database=None, deadline=None, report_multiple_bugs=False)
    try:
        run_state_machine_as_test(type("Machine", (Blocks,), {"Table": table}), settings=seeded)
    except AssertionError:
        return True
    return False


assert not finds_a_bug(PageTable, examples=10)

# %% [markdown]
# ## Shrinking a history
#
# The real table passes. When a run fails, Hypothesis shrinks it in two ways: it leaves calls out, and it makes their
# arguments smaller. It keeps each change after which the run still fails.
#
# **Predict.** The pool has 6 blocks. What is the shortest run that shows the bug?

# %% tags=["answer"]
assert finds_a_bug(FreesTwice, examples=200)  # it stops at the first failure
first, last = next(run["calls"] for run in runs if run["failed"]), runs[-1]["calls"]
print("first failure:", *first, sep="\n    ")
print("after shrinking:", *last, sep="\n    ")
assert 3 <= len(last) <= len(first) and last[0].startswith("append")

# %% tags=["answer", "plot"]
axes = canvas()
for failing, colour, label in [(False, "0.7", "passes"), (True, MARKED, "fails")]:
    points = [(attempt, len(run["calls"])) for attempt, run in enumerate(runs) if run["failed"] == failing]
    axes.scatter(*zip(*points, strict=True), s=14, color=colour, label=label)
axes.set(xlabel="attempt", ylabel="calls made", title="A failing history is found, and then simpler ones are tried")
axes.legend()
show()

# %% [markdown] tags=["answer"]
# Three calls: overflow the pool, recall a chunk, and make that chunk leave again. Shrinking stops where no small change
# helps, so it may leave two appends where one would do. Either way, what is left reads as a description of the bug.
# Copy it into an ordinary test, so that it is tried on every run from now on.

# %% [markdown]
# ## Break it: runs that are too short
#
# A slow test tempts you to lower `stateful_step_count`, the most calls in one example.
#
# **Predict.** We allow two calls. How many examples does it take to find the bug then?

# %% tags=["answer"]
assert not finds_a_bug(FreesTwice, steps=2)

# %% [markdown] tags=["answer"]
# No number is enough, as the bug needs three. More examples never make up for a state that no example can reach. The
# same goes for a method that has no rule: this machine never pins, so it says nothing about pins.

# %% [markdown]
# ## Exercise
#
# Our invariant asked the table about itself. A stronger test keeps a *model*: its own simple record of what should be
# true. This is *model-based testing*. An engine copies bytes as the table's *events* tell it to, so your model is the
# pool as those events leave it. Each call returns a list of them, and each is `(kind, chunk, block)`.
#
# 1. `follow` applies events to `self.block_of`, in their order. A `"page_out"` must name the block that the chunk is
#    in. An `"open"` or a `"page_in"` must name an empty block.
# 2. `pin` calls `self.table.pin(4 * chunk, 4 * chunk + 1)`, and keeps `self.pinned`. If the table refuses, by raising
#    `KVFlashError`, the chunk is not pinned.
# 3. The invariant: your `block_of` and `pinned` equal the table's. And of the chunks that exist, the first, the last
#    three and the pinned ones are resident. Do not ask `table.is_protected`, which may be where the bug is.
#
# The checker runs your machine on the real table, and then on six tables with planted bugs.


# %%
class Pool(RuleBasedStateMachine):
    Table = PageTable  # the checker replaces this

    def __init__(self):
        super().__init__()
        self.table = self.Table(blocks=7, chunk=4, sinks=1, tail=2)
        self.block_of, self.pinned = {}, set()

    def follow(self, events):
        raise NotImplementedError("write follow")

    @rule(tokens=st.integers(1, 40))
    def append(self, tokens):
        self.follow(self.table.append(tokens))

    @precondition(lambda self: not self.table.all_resident)
    @rule(data=st.data())
    def reselect(self, data):
        wanted = data.draw(st.sampled_from(self.table.unprotected()))
        self.follow(self.table.reselect([float(chunk == wanted) for chunk in range(self.table.chunks)]))

    @rule(chunk=st.integers(1, 6))
    def pin(self, chunk):
        raise NotImplementedError("write pin")

    @invariant()
    def the_table_agrees(self):
        raise NotImplementedError("write the_table_agrees")


print(check_machine(Pool))

# %% [markdown]
# ## Read next
#
# - [`pager_machine.py`](../../refimpl/conformance/pagers/pager_machine.py): lesson 1's `check_pager`, which you can now
#   read.
# - [`tests/test_state_machine.py`](../../tests/test_state_machine.py): a machine that drives a whole `Context`.
# - [`stateful_exercise.py`](../../refimpl/course/stateful_exercise.py): the six bugs, once you have caught them.
# - MacIver and Donaldson, [Test-Case Reduction via Test-Case
#   Generation](https://doi.org/10.4230/LIPIcs.ECOOP.2020.13), 2020: how Hypothesis shrinks.
