"""From generated tokens to what a reader gets: reasoning apart from the answer, stop strings and tool calls."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from refimpl.app.serving.calls.forms import GEMMA_QUOTE, MARKUP, THOUGHTS, Thought
from refimpl.app.serving.calls.reader import CallReader, NoCall
from refimpl.app.serving.calls.tools import Tool
from refimpl.app.serving.events import Arguments, CallStart, Piece, Reasoning, Text, ToolCall, Withdrawn
from refimpl.app.serving.scanner import Scanner
from refimpl.checkpoints.markers import TAG, untagged
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.context import Context
from refimpl.support.errors import KVFlashError

HELD_ARGUMENTS = 128  # characters of a call that are held back, so that a short one is never withdrawn


class Run(NamedTuple):
    """The fewest tokens that spell whole characters."""

    start: int  # in the reply's tagged text
    text: str
    positions: list[int]  # of the tokens, in the context


def prompt_ending(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    return tokenizer.decode_tagged(ids[-16:]).rstrip()


def opened_thought(tokenizer: Tokenizer, ids: Sequence[int]) -> Thought | None:
    """The reasoning that a prompt leaves open. Some templates start it for the model."""
    ending = prompt_ending(tokenizer, ids)
    return next((each for each in THOUGHTS if ending.endswith(tokenizer.tag(each.opening) + each.label)), None)


class Reply:
    """One answer, as it is written. Iterate over it for its pieces, which `events.py` describes.

    Where the vocabulary has a token for a marker, only that token counts. Its mere spelling is a quotation.

    sampling   arguments for `Context.generate`
    stops      strings that end the answer, and are left out of it. Reasoning and calls may hold them
    raw        the text continues a prompt with no chat template, so it has no reasoning
    tools      those that were offered; their calls also go to `calls`. With `one_call`, the first ends the reply
    budget     tokens of reasoning, after which it is closed for the model
    on_token   called with each token once it is in the context
    """

    def __init__(
        self,
        context: Context,
        sampling: dict[str, Any],
        stops: Sequence[str] = (),
        *,
        raw: bool = False,
        tools: Sequence[Tool] = (),
        one_call: bool = False,
        budget: int | None = None,
        on_token: Callable[[int], object] = lambda token: None,
    ) -> None:
        if context.model.tokenizer is None:
            raise KVFlashError(f"{context.model.name} has no tokenizer, so it cannot write text")
        self._context, self._tokenizer, self._sampling = context, context.model.tokenizer, sampling
        self._raw, self._one_call, self._budget, self._on_token = raw, one_call, budget, on_token
        self._start, self._prompt_end = len(context), context.tokens_from(-16)
        self._text, tag = Scanner(self._decoded()), self._tokenizer.tag
        self._stops = [*stops, *map(tag, stops)]
        self._reader = CallReader(self._text, tools, tag, lambda: context.stop_reason != "stop")
        self._thoughts = {} if raw else {tag(thought.opening): thought for thought in THOUGHTS}
        self._thought: Thought | None = None  # while one lasts
        self.runs: list[Run] = []
        self.calls: list[ToolCall] = []
        self.stopped_at: str | None = None  # the stop string
        self.reasoning_tokens = 0
        self.still_thinking = False  # when it ended

    @property
    def tokens(self) -> list[int]:
        return self._context.tokens_from(self._start)

    @property
    def ending(self) -> str | None:
        """As `Context.stop_reason`, in which a stop string or a tool call counts as "stop"."""
        return "stop" if self._is_over else self._context.stop_reason

    @property
    def _is_over(self) -> bool:
        return bool(self.stopped_at or (self.calls and self._one_call))

    @property
    def _ran_out(self) -> bool:
        return self._text.exhausted and self._context.stop_reason != "stop"

    def __iter__(self) -> Iterator[Piece]:
        text, fences = self._text, self._reader.fences
        thought = None if self._raw else opened_thought(self._tokenizer, self._prompt_end)
        if thought := thought or self._thoughts.get(text.take(*self._thoughts) or ""):
            yield from self._reasoning(thought, tokens_before=0)

        closings = [self._tokenizer.tag(each) for each in [*(t.closing for t in THOUGHTS), GEMMA_QUOTE]]
        strays = [] if self._raw else [m for m in [*self._thoughts, *closings, *fences.values()] if m[0] == TAG]
        calls = [newlines + opening for opening in fences for newlines in ("", "\n", "\n\n")]
        part_start = text.at
        while not self._is_over:
            start = text.at
            for piece in text.until([*self._stops, *calls, *strays]):
                yield from self._shown(start, start := start + len(piece))
            if (found := text.found) is None or found in self._stops:
                self.stopped_at = found and untagged(found)
                return
            if found in calls:
                yield from self._call(found.lstrip("\n"), start)
            elif not self._is_markup(found, before=text.text[part_start:start]):
                yield from self._shown(start, text.at)
                continue
            elif found in self._thoughts:
                yield from self._reasoning(self._thoughts[found], len(self.tokens) - 1)
            else:
                text.skip("\n")
            part_start = text.at

    def _is_markup(self, marker: str, before: str) -> bool:
        """In mid-sentence, a marker such as <think> is being talked about. A special token never is."""
        id_ = self._tokenizer.id_of(untagged(marker))
        return not before.strip() or before.endswith("\n") or bool(self._tokenizer.special_among([id_ or -1]))

    def _shown(self, start: int, stop: int) -> Iterator[Text]:
        if piece := Text(untagged(self._text.text[start:stop])):
            piece.span = start, stop
            yield piece

    def _reasoning(self, thought: Thought, tokens_before: int) -> Iterator[Piece]:
        text, (opening, closing) = self._text, map(self._tokenizer.tag, thought[:2])
        self._thought = thought
        text.take(*filter(None, [thought.label]), after="")
        while text.take(opening + thought.label, after="\n"):
            pass
        text.skip("\n")
        while True:
            pieces = text.until(["\n" + closing, closing, *self._reader.fences])
            yield from (Reasoning(shown) for piece in pieces if (shown := untagged(piece)))
            if (found := text.found) not in self._reader.fences:
                break
            tokens, text.at = len(self.tokens) - 1, text.at - len(found)
            if self._only_calls_follow():
                self._thought, self.reasoning_tokens = None, self.reasoning_tokens + tokens - tokens_before
                return
            yield Reasoning(untagged(text.read(len(found))))
        self._thought, self.still_thinking = None, found is None
        self.reasoning_tokens += len(self.tokens) - tokens_before
        text.skip("\n")

    def _only_calls_follow(self) -> bool:
        """A call inside the reasoning is a draft, unless the model ends its turn on it."""
        text, start = self._text, self._text.at
        try:
            while opening := text.take(*self._reader.fences):
                list(self._reader.read(opening))
            return text.at_end() and not self._ran_out
        except ValueError:
            return False
        finally:
            text.at = start

    def _call(self, opening: str, start: int) -> Iterator[Piece]:
        text, after, arguments, sent = self._text, self._text.at, "", 0
        try:
            name = next(pieces := self._reader.read(opening))
            for piece in pieces:
                arguments += piece
                if len(arguments) > max(sent, HELD_ARGUMENTS):
                    if not sent:
                        yield CallStart(name)
                    yield Arguments(arguments[sent:])
                    sent = len(arguments)
        except ValueError as error:
            if isinstance(error, NoCall) and not self._ran_out:
                text.at = after
            else:
                list(text.until([self._reader.fences[opening]]))
                if text.found is None and self._ran_out:
                    return  # it was cut off, and the ending says so
            if sent:
                yield Withdrawn()
            yield from self._shown(start, text.at)
            return
        if not sent:
            yield CallStart(name)
            yield Arguments(arguments)
        self.calls.append(call := ToolCall(name, arguments))
        yield call
        if not self._one_call:
            text.skip("\n")

    def _decoded(self) -> Iterator[str]:
        """The reply as a tagged text, in pieces."""
        positions: list[int] = []

        def noted() -> Iterator[int]:
            for token in self._ids():
                positions.append(len(self._context) - 1)
                yield token

        for piece in self._tokenizer.stream_tagged(noted(), after=self._prompt_end if self._raw else ()):
            self.runs.append(Run(len(self._text.text), piece, positions.copy()))
            positions.clear()
            yield piece

    def _ids(self) -> Iterator[int]:
        """The tokens that have a spelling for the reader, or that mark a part of the reply."""
        context, tokenizer = self._context, self._tokenizer
        for written, token in enumerate(context.generate(**self._sampling), start=1):
            self._on_token(token)
            if token in context.model.stop_ids:
                continue
            marks_a_part = not self._raw and tokenizer.decode([token], special=True) in MARKUP
            if marks_a_part or not tokenizer.special_among([token]):
                yield token
            if self._thought and self._budget is not None and written >= self._budget:
                bos = len(tokenizer.encode_raw(""))
                closing = tokenizer.encode_raw(f"\n{self._thought.closing}\n\n")[bos:]
                self._budget = None
                if len(context) + len(closing) < context.settings.max_ctx:
                    context.feed(closing)
                    yield from closing
