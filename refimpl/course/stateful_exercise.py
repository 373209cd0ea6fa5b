"""Page tables with planted bugs, by which a learner's stateful test is graded. Each docstring is its bug's hint."""

from collections.abc import Iterable, Sequence
from functools import partial

from hypothesis import Phase, settings
from hypothesis.stateful import RuleBasedStateMachine, run_state_machine_as_test

from refimpl.conformance.search import seeded
from refimpl.course.grading.verdicts import exercise
from refimpl.course.property_exercises import failure_of, grade
from refimpl.paging.page_table import Event, PageTable

HONEST_EXAMPLES, MOST_EXAMPLES = 15, 100  # a search for a bug stops at its first failure, so it can afford more


class _SilentRecall(PageTable):
    """Compare your own `block_of`, built from the events, with the table's."""

    def reselect(self, scores: Sequence[float]) -> list[Event]:
        return [event for event in super().reselect(scores) if event.kind != "page_in"]


class _InBeforeOut(PageTable):
    """The end state is right, but a chunk is overwritten on the way. Is a block empty when a chunk goes into it?"""

    def make_resident(self, chunks: Iterable[int]) -> list[Event]:
        return sorted(super().make_resident(chunks), key=lambda event: event.kind == "page_out")


class _WrongBlockOut(PageTable):
    """Check the block of each page-out against your own `block_of`."""

    def append(self, count: int) -> list[Event]:
        return [event._replace(block=0) if event.kind == "page_out" else event for event in super().append(count)]


class _PinsIgnored(PageTable):
    """Work out for yourself which chunks must be resident, the pinned ones among them."""

    def is_protected(self, chunk: int) -> bool:
        return chunk < self.sinks or chunk >= self.newest - self.tail


class _SinkUnprotected(PageTable):
    """The first chunk must be resident too, whatever `is_protected` says."""

    def is_protected(self, chunk: int) -> bool:
        return chunk >= self.newest - self.tail or chunk in self.pinned


class _RefusedPinStays(PageTable):
    """After a refusal, nothing may have changed. Compare your own `pinned` with the table's."""

    def pin(self, start: int, stop: int) -> list[Event]:
        self.pinned |= {position // self.chunk for position in range(start, stop)}
        return super().pin(start, stop)


TABLES: dict[str, type[PageTable]] = {
    "a recall is not reported": _SilentRecall,
    "page-ins come before page-outs": _InBeforeOut,
    "a page-out names the wrong block": _WrongBlockOut,
    "a pinned chunk is evicted": _PinsIgnored,
    "the sink is evicted": _SinkUnprotected,
    "a refused pin stays": _RefusedPinStays,
}


@exercise
def check_machine(machine: type[RuleBasedStateMachine]) -> None:
    def failure_with(bug: str | None) -> Exception | None:
        on_table = type(machine.__name__, (machine,), {"Table": TABLES[bug] if bug else PageTable})
        limits = settings(
            seeded(MOST_EXAMPLES if bug else HONEST_EXAMPLES), stateful_step_count=15, phases=[Phase.generate]
        )
        return failure_of(partial(run_state_machine_as_test, on_table, settings=limits))

    grade(failure_with, {name: str(table.__doc__) for name, table in TABLES.items()})
