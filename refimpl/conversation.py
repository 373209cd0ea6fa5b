"""A chat over one context, which reads only what each turn adds."""

from bisect import bisect_left
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple

from refimpl.context import Context
from refimpl.errors import KVFlashError
from refimpl.models.chat_template import Messages
from refimpl.models.tokenizer import Tokenizer, shared_length
from refimpl.paging.snapshot import FilePath
from refimpl.prefix_cache import PrefixCache
from refimpl.sequence import START, Mark

Progress = Callable[[int], object] | None


def opening(tokenizer: Tokenizer, messages: Messages, document: str = "") -> list[int]:
    """The tokens that the next turn will start with, whatever the user goes on to ask."""
    prompts = [tokenizer.encode_chat([*messages, user_turn(document, question)]) for question in ("a", "7")]
    return prompts[0][: shared_length(*prompts)]


def user_turn(document: str, question: str) -> dict[str, str]:
    return {"role": "user", "content": "\n\n".join(part for part in (document.rstrip("\n"), question) if part)}


class Reading(NamedTuple):
    """What it took to bring the context up to date, in tokens."""

    read: int
    cached: int  # supplied by the prefix cache
    undone: int  # taken back, because the chat template now writes earlier text differently


class Conversation:
    """The template decides what the text is; this class makes the context hold that text at the least cost.

    Some templates rewrite an answer once it is history (they drop its reasoning, or trim it). Each turn
    therefore leaves a mark just before its lookahead window, and a rewrite costs only what follows the mark.
    """

    def __init__(
        self, context: Context, system: str | None = None, document: str = "", cache: PrefixCache | None = None
    ) -> None:
        """A context that was saved from a conversation continues it, and `system` and `document` do not apply."""
        if context.model.tokenizer is None:
            raise KVFlashError(f"{context.model.name} has no tokenizer.json, so it cannot chat")
        self.context, self.tokenizer, self._cache = context, context.model.tokenizer, cache
        saved = context.notes.get("conversation")
        if len(context) and not saved:
            raise KVFlashError("this snapshot holds a text but no conversation; load it with Context.load")
        saved = saved or {"messages": [{"role": "system", "content": system}] if system else [], "document": document}
        self.messages: list[dict[str, Any]] = saved["messages"]
        self._document: str = saved["document"]  # goes in front of the next question

        # A model may spell a word in other tokens than the tokenizer would. So beside the context's own tokens
        # we keep the template's: `_spelling` stands for the first `_spelled` tokens of the context.
        self._spelling: list[int] = saved.get("spelling", [])
        self._spelled: int = len(context)
        self._marks: list[tuple[Mark, list[int]]] = []  # each with its spelling

    def next_opening(self) -> list[int]:
        """Less its last tokens, which could still merge with the first letters of the question."""
        return opening(self.tokenizer, self.messages, self._document)[:-2]

    def prepare(self, progress: Progress = None) -> Reading:
        """Read all that is known of the next turn already: the document, or the last answer as history."""
        return self._read(self.next_opening(), lookahead=False, progress=progress)

    def prompt_for(self, question: str) -> list[int]:
        return self.tokenizer.encode_chat([*self.messages, user_turn(self._document, question)])

    def ask(self, question: str, progress: Progress = None) -> Reading:
        """Read a question, with a lookahead. Call `answer` next; until then the question can be replaced."""
        reading = self._read(self.prompt_for(question), lookahead=True, progress=progress)
        self._question = question
        return reading

    def answer(self, **sampling: Any) -> Generator[str, None, None]:
        """The answer's text as it is written. However that ends, what was written is kept."""
        start, stop_ids = len(self.context), self.context.model.stop_ids
        try:
            yield from self.tokenizer.stream(t for t in self.context.generate(**sampling) if t not in stop_ids)
        finally:
            ids = [token for token in self.context.tokens[start:] if token not in stop_ids]
            reply: dict[str, Any] = {"role": "assistant", "content": self.tokenizer.decode(ids, special=True)}
            if control_tokens := self.tokenizer.special_among(ids):  # Gemma's template finds its reasoning by them
                reply["control_tokens"] = control_tokens
            self.messages += [user_turn(self._document, self._question), reply]
            self._document = ""

    def save(self, path: FilePath) -> None:
        ids = self.next_opening()
        if self._marks and len(ids) <= self.context.settings.max_ctx and self._covered(ids) is None:
            self.prepare()  # a snapshot holds no mark, so make the template's rewrite now, while it is cheap
        state = {"messages": self.messages, "document": self._document, "spelling": self._held()}
        self.context.notes["conversation"] = state
        self.context.save(path)

    def _read(self, ids: list[int], lookahead: bool, progress: Progress) -> Reading:
        context, before = self.context, len(self.context)
        context.sequence.check_room(len(ids))
        covered = self._take_back_to_a_prefix_of(ids[:-1] if lookahead else ids)
        self._spelling, self._spelled = ids[:covered], len(context)
        cached = self._cache.prefill(context, ids, progress=progress) if self._cache and not len(context) else 0

        rest = ids[len(self._held()) :]
        window = context.settings.lookahead if lookahead else 0
        if body := rest[: max(len(rest) - window, 0)]:
            self._leave_mark()  # in case this is interrupted, and the question is never answered
            context.feed(body, progress=progress)
        self._leave_mark()
        if lookahead:
            context.feed(rest[-window:], lookahead=True, progress=progress)
        return Reading(len(context) - self._spelled - cached, cached, undone=before - self._spelled)

    def _take_back_to_a_prefix_of(self, ids: list[int]) -> int:
        """Undo as little as possible, and return how many of the ids the context then stands for."""
        covered = self._covered(ids)
        if covered is not None:
            return covered
        while self._marks and ids[: len(self._marks[-1][1])] != self._marks[-1][1]:
            self._marks.pop()
        mark, spelling = self._marks[-1] if self._marks else (START, [])
        self.context.rewind(mark)
        return len(spelling)

    def _covered(self, ids: list[int]) -> int | None:
        """How many of the ids spell exactly the text that the context holds; None if no prefix of them does."""
        held = self._held()
        same = shared_length(held, ids)
        spell = partial(self.tokenizer.decode, special=True)
        text, whole = spell(held[same:]), spell(ids[same:])
        if not text:
            return same
        if not whole.startswith(text):
            return None
        first = bisect_left(range(len(ids) + 1), len(text), lo=same, key=lambda end: len(spell(ids[same:end])))
        ends = range(first, min(first + 3, len(ids)) + 1)  # the last character may take up to three tokens more
        return next((end for end in ends if spell(ids[end:]) == whole[len(text) :]), None)

    def _held(self) -> list[int]:
        return self._spelling + self.context.tokens[self._spelled :]

    def _leave_mark(self) -> None:
        self._marks = [*self._marks[-1:], (self.context.sequence.mark(), self._held())]  # two are enough
