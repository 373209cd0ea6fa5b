"""A solution to the exercise of testing lesson 4."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from refimpl import KVFlashError
from refimpl.course.stateful_exercise import check_machine
from refimpl.paging.page_table import PageTable


class Pool(RuleBasedStateMachine):
    Table = PageTable

    def __init__(self):
        super().__init__()
        self.table = self.Table(blocks=7, chunk=4, sinks=1, tail=2)
        self.block_of, self.pinned = {}, set()

    def follow(self, events):
        for kind, chunk, block in events:
            if kind == "page_out":
                assert self.block_of.pop(chunk) == block
            else:
                assert block not in self.block_of.values()
                self.block_of[chunk] = block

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
        try:
            events = self.table.pin(4 * chunk, 4 * chunk + 1)
        except KVFlashError:
            return
        self.pinned.add(chunk)
        self.follow(events)

    @invariant()
    def the_table_agrees(self):
        assert self.block_of == self.table.block_of
        assert self.pinned == self.table.pinned
        chunks = range(self.table.chunks)
        protected = {*chunks[:1], *chunks[-3:], *self.pinned.intersection(chunks)}
        assert protected <= self.block_of.keys()


print(check_machine(Pool))
