"""Making a context hold a given text at the least cost: keep what it has, go back if need be, and read the rest."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from refimpl.checkpoints.tokenizer import Tokenizer, shared_length
from refimpl.context import Context
from refimpl.prefix_cache import PrefixCache
from refimpl.sequence import START, Mark

Progress = Callable[[int], object] | None


class Reading(NamedTuple):
    """What it took to bring the context up to date, in tokens."""

    read: int
    cached: int  # supplied by the prefix cache
    undone: int  # taken back, because the text now differs from what the context held


class Landmark(NamedTuple):
    """A mark, and the caller's ids for the text before it."""

    mark: Mark
    ids: list[int]


class HeldText:
    """Tracks which prompt a context has read. An edited prompt restarts from a saved mark, since sliding windows and
    recurrent state cannot be cut at any position.

    A model may spell a word in other tokens than the tokenizer would. So beside the context's own tokens we keep the
    caller's: `_spelling` stands for the first `_spelled` tokens of the context.
    """

    def __init__(
        self,
        context: Context,
        tokenizer: Tokenizer,
        cache: PrefixCache | None,
        spelling: Sequence[int],
        most_marks: int,
    ) -> None:
        self._context, self._tokenizer, self._cache, self._most_marks = context, tokenizer, cache, most_marks
        self._spelling, self._spelled = list(spelling), len(context)
        self.marks: list[Landmark] = []

    @property
    def ids(self) -> list[int]:
        return self._spelling + self._context.tokens_from(self._spelled)

    def read(
        self,
        ids: list[int],
        question: int,
        progress: Progress = None,
        shared: int = 0,
        respell: bool = True,
        fork: int = 0,
    ) -> Reading:
        """Hold these ids, of which the last `question` get a lookahead.

        Other texts may begin with the first `shared` or `fork` too, so marks are left there. Without `respell`, the
        same words in other tokens will not do.
        """
        context, before, scores = self._context, len(self._context), self._context.scores
        context.check_room(len(ids))
        covered = self._take_back_to_a_prefix_of(ids[:-1] if question else ids, respell)
        self._spelling, self._spelled, cached = ids[:covered], len(context), 0
        if self._cache and not len(context):
            cached = self._cache.prefill(context, ids, shared or None, lookahead=question, progress=progress)

        question_start = len(ids) - context.settings.probed(question)
        for stop in sorted(min(end, question_start) for end in (fork, shared, question_start)):
            if body := ids[len(self.ids) : max(stop, 0)]:
                self._leave_mark()  # in case this is interrupted, and the question is never answered
                context.feed(body, progress=progress)
        if self._spelled < min(before, len(context)):  # a rewrite took back what the last turn had recalled
            unchanged = self._spelled // context.settings.chunk
            context.keep_best({chunk: score for chunk, score in scores.items() if chunk < unchanged})
        if question:
            self._leave_mark()
            context.feed(ids[len(self.ids) :], lookahead=True, progress=progress)
        return Reading(len(context) - self._spelled - cached, cached, undone=before - self._spelled)

    def latest_mark_in(self, ids: list[int]) -> Landmark:
        return next((each for each in self.marks[::-1] if ids[: len(each.ids)] == each.ids), Landmark(START, []))

    def covered(self, ids: list[int], respell: bool = True) -> int | None:
        """How many of the ids spell exactly the text that the context holds; None if no prefix of them does."""
        held = self.ids
        same = shared_length(held, ids)
        if same == len(held) or not respell:
            return same if same == len(held) else None
        spell, markers = partial(self._tokenizer.decode, special=True), self._tokenizer.markers
        text, whole = spell(held[same:]), spell(ids[same:])
        if not whole.startswith(text) or not all(map(self._tokenizer.is_spelled, held[same:])):
            return None
        first = bisect_left(range(len(ids) + 1), len(text), lo=same, key=lambda end: len(spell(ids[same:end])))
        ends = range(first, min(first + 3, len(ids)) + 1)  # the last character may take up to three tokens more
        end = next((end for end in ends if spell(ids[end:]) == whole[len(text) :]), None)
        if end is None:
            return None
        ours, theirs = ([token for token in part if token in markers] for part in (held[same:], ids[same:end]))
        return end if ours == theirs else None  # a marker is not the text that spells it

    def _take_back_to_a_prefix_of(self, ids: list[int], respell: bool) -> int:
        """Undo as little as possible, and return how many of the ids the context then stands for."""
        if (covered := self.covered(ids, respell)) is not None:
            return covered
        mark, spelling = self.latest_mark_in(ids)
        self._context.rewind(mark)
        self.marks = [each for each in self.marks if each.mark.length <= mark.length]
        return len(spelling)

    def _leave_mark(self) -> None:
        """Too many lose one from the middle: the earliest serve other texts, and the latest serve edits."""
        if len(self._context) > (self.marks[-1].mark.length if self.marks else 0):
            self.marks.append(Landmark(self._context.mark(), self.ids))
        if len(self.marks) > self._most_marks:
            del self.marks[self._most_marks // 3]
