"""From generated tokens to what a reader gets: reasoning apart from the answer, stop strings and tool calls."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from refimpl.app.serving.tool_calls import CALL_FENCES, GEMMA_QUOTE, ToolCall, parse_call
from refimpl.checkpoints.markers import untagged
from refimpl.context import Context
from refimpl.support.errors import KVFlashError

THOUGHT_FENCES = {"<think>": "</think>", "<|channel>thought": "<channel|>"}  # Qwen's and Laguna's; Gemma's
MARKUP = {*THOUGHT_FENCES, *THOUGHT_FENCES.values(), *CALL_FENCES, *CALL_FENCES.values(), "<|channel>", GEMMA_QUOTE}


class Reasoning(str):
    """A piece of the model's thinking, which is not part of its answer."""


class Scanner:
    """A text that arrives in pieces, read up to one marker after another. It never takes a piece early."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._held = pieces, ""
        self.found: str | None = None

    def until(self, markers: Sequence[str]) -> Iterator[str]:
        """The text before the first marker, which is then `found`. What may be the start of one is held back."""
        self.found = None
        while True:
            if hits := [(at + len(marker), at) for marker in markers if (at := self._held.find(marker)) >= 0]:
                stop, start = min(hits)  # the first to be complete, however the text was cut into pieces
                text, self.found, self._held = self._held[:start], self._held[start:stop], self._held[stop:]
                yield from filter(None, [text])
                return
            starts = range(max(len(self._held) - max(map(len, markers), default=0), 0), len(self._held) + 1)
            safe = next((at for at in starts if any(m.startswith(self._held[at:]) for m in markers)), len(self._held))
            text, self._held = self._held[:safe], self._held[safe:]
            yield from filter(None, [text])
            if not self._take():
                text, self._held = self._held, ""
                yield from filter(None, [text])
                return

    def opening(self, markers: Sequence[str]) -> str | None:
        """The marker that comes next, white space aside. If there is none, nothing is consumed."""
        while True:
            text = self._held.lstrip()
            if found := next((marker for marker in markers if text.startswith(marker)), None):
                self._held = text[len(found) :]
                return found
            if not any(marker.startswith(text) for marker in markers) or not self._take():
                return None

    def skip_newlines(self) -> None:
        while not (text := self._held.lstrip("\n")) and self._take():
            pass
        self._held = text

    def _take(self) -> bool:
        piece = next(self._pieces, None)
        self._held += piece or ""
        return piece is not None


class Reply:
    """One answer, as it is written. Iterate over it for the pieces of text; some are `Reasoning`.

    Where the vocabulary has a token for a marker, only that token counts. Its mere spelling is a quotation.

    stops      strings that end the answer, and are left out of it. Reasoning may hold them
    raw        the text continues a prompt with no chat template, so it has no reasoning
    tools      those that were offered; their calls go to `calls`. With `one_call`, the first ends the reply
    budget     tokens of reasoning, after which it is closed for the model
    on_token   called with each token once it is in the context, a stop token aside
    """

    def __init__(
        self,
        context: Context,
        sampling: dict[str, Any],
        stops: Sequence[str] = (),
        *,
        raw: bool = False,
        tools: Sequence[dict[str, Any]] = (),
        one_call: bool = False,
        budget: int | None = None,
        on_token: Callable[[int], object] = lambda token: None,
    ) -> None:
        if context.model.tokenizer is None:
            raise KVFlashError(f"{context.model.name} has no tokenizer, so it cannot write text")
        self._context, self._tokenizer, self._sampling = context, context.model.tokenizer, sampling
        self._stops, self._raw, self._tools, self._one_call = list(stops), raw, tools, one_call
        self._budget, self._on_token = budget, on_token
        self._start, self._fence = len(context), ""  # that will close the reasoning, while it lasts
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
        return "stop" if self.stopped_at or (self.calls and self._one_call) else self._context.stop_reason

    def __iter__(self) -> Iterator[str]:
        return (type(piece)(text) for piece in self._tagged_pieces() if (text := untagged(piece)))

    def _tagged_pieces(self) -> Iterator[str]:
        prompt, tag = self._context.tokens_from(-16), self._tokenizer.tag
        thoughts, calls = ({tag(a): tag(b) for a, b in fences.items()} for fences in (THOUGHT_FENCES, CALL_FENCES))
        stops = [*self._stops, *map(tag, self._stops)]
        text = Scanner(self._tokenizer.stream_tagged(self._ids(), after=prompt if self._raw else ()))
        if not self._raw:
            ending = self._tokenizer.decode_tagged(prompt).rstrip()  # a template may open the reasoning itself
            opened = next((fence for fence in thoughts if ending.endswith(fence)), None)
            if opened := opened or text.opening([*thoughts]):
                yield from self._reasoning(text, thoughts[opened])
        while True:
            yield from text.until([*stops, *(calls if self._tools else ())])
            if (found := text.found) is None or found in stops:
                self.stopped_at = found and untagged(found)
                return
            body = "".join(text.until([calls[found]]))
            if not (text.found and (call := parse_call(body, self._tools, tag(GEMMA_QUOTE)))):
                yield found + body + (text.found or "")  # cut off or garbled, so it stays text
                continue
            self.calls.append(call)
            if self._one_call:
                return
            text.skip_newlines()

    def _reasoning(self, text: Scanner, fence: str) -> Iterator[str]:
        self._fence = untagged(fence)
        text.skip_newlines()
        yield from map(Reasoning, text.until(["\n" + fence, fence]))
        self._fence, self.reasoning_tokens, self.still_thinking = "", len(self.tokens), text.found is None
        text.skip_newlines()

    def _ids(self) -> Iterator[int]:
        """The tokens that have a spelling for the reader, or that mark a part of the reply."""
        context, tokenizer = self._context, self._tokenizer
        for written, token in enumerate(context.generate(**self._sampling), start=1):
            if token in context.model.stop_ids:
                continue
            self._on_token(token)
            marks_a_part = not self._raw and tokenizer.decode([token], special=True) in MARKUP
            if marks_a_part or not tokenizer.special_among([token]):
                yield token
            if self._fence and self._budget is not None and written >= self._budget:
                closing = tokenizer.encode_raw(f"\n{self._fence}\n\n")[len(tokenizer.encode_raw("")) :]  # less any BOS
                self._budget = None
                if len(context) + len(closing) < context.settings.max_ctx:
                    context.feed(closing)
                    yield from closing
