"""A chat over one context, which reads only what each turn adds."""

from collections.abc import Generator, Sequence
from typing import Any

from refimpl.app.serving.events import Piece
from refimpl.app.serving.held_text import HeldText, Progress, Reading
from refimpl.app.serving.reply import Reply
from refimpl.checkpoints.markers import tag_offsets, untagged
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.context import Context
from refimpl.prefix_cache import PrefixCache
from refimpl.prompts import opening, user_turn
from refimpl.support.errors import FilePath, KVFlashError


def _migrated(message: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """A chat that an earlier release saved says only which special tokens an answer has, and not where."""
    if message["role"] != "assistant" or "marker_offsets" in message:
        return message
    unwritten = set(tokenizer.special_among(tokenizer.markers)) - set(message.get("control_tokens", ()))
    text, spelled = message["content"], tuple(tokenizer.markers[id_] for id_ in unwritten)
    offsets = [offset for offset in tag_offsets(tokenizer.tag(text)) if not text.startswith(spelled, offset)]
    return {"role": "assistant", "content": text, "marker_offsets": offsets}


class Conversation:
    """A chat's messages, and a context that is made to hold the template's text for them.

    Some templates rewrite an answer once it is history (they drop its reasoning, or trim it). Each turn
    therefore leaves a mark just before its question, and a rewrite costs only what follows the mark.
    """

    def __init__(
        self,
        context: Context,
        system: str | None = None,
        document: str = "",
        cache: PrefixCache | None = None,
        variables: dict[str, Any] | None = None,
    ) -> None:
        """`variables` go to the template. A context that was saved from a conversation continues it, and `system` and
        `document` do not apply.
        """
        if context.model.tokenizer is None:
            raise KVFlashError(f"{context.model.name} has no tokenizer.json, so it cannot chat")
        self.context, self.tokenizer = context, context.model.tokenizer
        saved = context.notes.get("conversation")
        if len(context) and not saved:
            raise KVFlashError("this snapshot holds a text but no conversation; load it with Context.load")
        saved = saved or {"messages": [{"role": "system", "content": system}] if system else [], "document": document}
        self.messages = [_migrated(message, self.tokenizer) for message in saved["messages"]]
        self._document: str = saved["document"]  # goes in front of the next question
        self._variables: dict[str, Any] = saved.get("variables", {}) | (variables or {})
        self._text = HeldText(context, self.tokenizer, cache, saved.get("spelling", []), most_marks=2)

    def next_opening(self) -> list[int]:
        """Less its last tokens, which could still merge with the first letters of the question."""
        return opening(self.tokenizer, self.messages, self._document, **self._variables)[:-2]

    def prepare(self, progress: Progress = None) -> Reading:
        """Read all that is known of the next turn already: the document, or the last answer as history."""
        system = opening(self.tokenizer, self.messages, **self._variables) if self._document else []
        return self._text.read(self.next_opening(), 0, progress, shared=len(system) if self.messages else 0)

    def prompt_for(self, question: str) -> list[int]:
        self.tokenizer.check_length(question, self.context.settings.max_ctx)
        return self.tokenizer.encode_chat([*self.messages, user_turn(self._document, question)], **self._variables)

    def ask(self, question: str, progress: Progress = None) -> Reading:
        """Read a question, with a lookahead. Call `answer` next; until then the question can be replaced."""
        ids, known = self.prompt_for(question), self.next_opening()
        self.context.check_room(len(ids))
        settling = self._settle(known, progress)
        asking = self._text.read(ids, len(ids) - len(known), progress)
        self._question = question
        return Reading(*map(sum, zip(settling, asking, strict=True)))

    def answer(self, stops: Sequence[str] = (), **sampling: Any) -> Generator[Piece, None, None]:
        """The pieces of a `Reply`, which is then `reply`. However that ends, what was written is kept."""
        self.reply = Reply(self.context, sampling, stops)
        try:
            yield from self.reply
        finally:
            ids = [token for token in self.reply.tokens if token not in self.context.model.stop_ids]
            tagged = self.tokenizer.decode_tagged(ids)
            written = untagged(tagged)
            if self.reply.stopped_at and self.reply.stopped_at in written:
                written = written.rpartition(self.reply.stopped_at)[0]
            offsets = [offset for offset in tag_offsets(tagged) if offset < len(written)]
            message = {"role": "assistant", "content": written, "marker_offsets": offsets}
            self.messages += [user_turn(self._document, self._question), message]
            self._document = ""

    def pin(self, start: int, stop: int) -> None:
        self._settle(self.next_opening())
        self.context.pin(start, stop)

    def save(self, path: FilePath) -> None:
        self._settle(self.next_opening())
        state = {"messages": self.messages, "document": self._document, "variables": self._variables}
        self.context.notes["conversation"] = state | {"spelling": self._text.ids}
        self.context.save(path)

    def _settle(self, known: list[int], progress: Progress = None) -> Reading:
        """Make the template's rewrite of the last turn, and forget the marks, as a snapshot holds none.

        Whatever follows a turn does this first. So it is done in the same way whether or not there is a save.
        """
        reading = Reading(0, 0, 0)
        if len(known) <= self.context.settings.max_ctx and self._text.covered(known) is None:
            reading = self._text.read(known, 0, progress)
        self._text.marks = []
        return reading
