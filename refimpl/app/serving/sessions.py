"""Many conversations over one context. Requests do not say which they belong to, so their tokens decide."""

from dataclasses import dataclass

from refimpl.app.serving.held_text import HeldText, Landmark
from refimpl.checkpoints.tokenizer import Tokenizer, shared_length
from refimpl.context import Context
from refimpl.paging.host_store import check_host_memory
from refimpl.prefix_cache import PrefixCache
from refimpl.sequence import Parked
from refimpl.support.memory import available_host_memory

MOST_MARKS = 8  # of one conversation; each has a copy of the rings and the recurrent state
SYSTEM_TAIL, FORK_MARGIN = 256, 32  # tokens that may change at the end of a system prompt, and around a known change


@dataclass(eq=False)
class Session:
    """One conversation, in the context or parked."""

    text: HeldText
    asked: list[int]  # its last prompt, without the template's opening of the reply
    parked: Parked | None = None

    def reach(self, ids: list[int]) -> int:
        """About how many of the ids it could supply."""
        return len(self.asked) if self.goes_on_with(ids) else len(self.text.latest_mark_in(ids[:-1]).ids)

    def goes_on_with(self, ids: list[int]) -> bool:
        return bool(self.asked) and ids[: len(self.asked)] == self.asked


class Sessions:
    """The conversation that is in the context, and the latest `most` others, on the host."""

    def __init__(self, context: Context, tokenizer: Tokenizer, cache: PrefixCache | None, most: int) -> None:
        self._context, self._tokenizer, self._cache, self._most = context, tokenizer, cache, most
        self.parked: list[Session] = []  # the least recently used first
        self.forget_live()

    def text_for(self, ids: list[int], asked: int) -> HeldText:
        """Bring in the conversation that these ids go on with. Their first `asked` will be known as its last prompt.

        A prompt that shares only a beginning with one gets a copy of that part, as the other may still go on.
        """
        best = self._best_for(ids)
        if not (best is self._live and best.goes_on_with(ids)):
            self._switch_to(best, ids)
        self._live.asked = ids[:asked]
        return self._live.text

    def reach(self, ids: list[int]) -> int:
        """About how many of the ids need not be read."""
        return self._best_for(ids).reach(ids)

    def fork_in(self, ids: list[int], system: int) -> int:
        """Where later prompts are likely to part from this one, so that a mark there would serve them.

        That is a little before it parts from an earlier prompt, or else before the end of its system prompt, which
        often tells the time. It is at the end of a batch, so that stopping there changes no bit.
        """
        if self._best_for(ids).goes_on_with(ids):
            return 0
        shared = max(shared_length(session.asked, ids) for session in [self._live, *self.parked])
        batch = self._context.settings.batch_positions
        fork = shared - FORK_MARGIN if shared > self.reach(ids) + SYSTEM_TAIL else system - SYSTEM_TAIL
        return max(fork, 0) // batch * batch

    def make_room(self, ids: list[int]) -> None:
        """If the host is short of memory for these ids, other conversations give way, the least recently used first.

        If that would not be enough, the ids are refused and every conversation stays.
        """
        context, best = self._context, self._best_for(ids)
        stays, (needed, taken) = best is self._live and best.goes_on_with(ids), context.host_need(len(ids))
        others = [session for session in self.parked if session is not best]
        if best.parked and best.goes_on_with(ids):
            taken += best.parked.host.reserved_bytes
        check_host_memory(needed, taken + sum(each.parked.host.reserved_bytes for each in others if each.parked))

        needed += 0 if stays else context.stats.resident_bytes  # to park the live conversation
        while others and needed - taken > available_host_memory():
            self.parked.remove(others.pop(0))
        if not stays and needed - taken > available_host_memory():
            self.forget_live()

    def forget_live(self) -> None:
        self._context.reset()
        self._live = Session(self._new_text([]), [])

    def _best_for(self, ids: list[int]) -> Session:
        return max([self._live, *self.parked[::-1]], key=lambda each: (each.reach(ids), each.goes_on_with(ids)))

    def _switch_to(self, best: Session, ids: list[int]) -> None:
        context, live = self._context, self._live
        if live.asked and len(context) >= context.settings.chunk:  # a shorter text must not oust a conversation
            live.parked = context.park()
            self.parked.append(live)
        self.forget_live()
        # A short shared beginning would keep the prefix cache, which fills only an empty context, from a longer one.
        least = max(context.settings.chunk, len(ids) // 2 if self._cache else 0)
        if best.parked and best.goes_on_with(ids):
            self.parked.remove(best)
            context.resume(best.parked, [mark for mark, _ in best.text.marks])
            self._live, best.parked = best, None
        elif best.parked and best.reach(ids) >= least:
            self._branch(best.parked, [each for each in best.text.marks if len(each.ids) <= best.reach(ids)])
        del self.parked[: max(len(self.parked) - self._most, 0)]

    def _branch(self, parked: Parked, marks: list[Landmark]) -> None:
        self._context.resume(parked.up_to(marks[-1].mark), [mark for mark, _ in marks])
        self._live.text = self._new_text(marks[-1].ids)
        self._live.text.marks = marks

    def _new_text(self, spelling: list[int]) -> HeldText:
        return HeldText(self._context, self._tokenizer, self._cache, spelling, MOST_MARKS)
