"""Answering one request after another over one model. It knows nothing of HTTP, or of any API's field names."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from refimpl.app.planning.memory_plan import pinned_chunks
from refimpl.app.serving.engine import Engine
from refimpl.app.serving.reply import Reply
from refimpl.app.serving.sessions import Sessions
from refimpl.app.serving.tool_calls import ToolCall
from refimpl.checkpoints.chat_template import time_limit
from refimpl.checkpoints.markers import untagged
from refimpl.checkpoints.tokenizer import shared_length, strings_in
from refimpl.context import Context
from refimpl.paging.page_table import smallest_pool
from refimpl.prompts import split_question, user_turn
from refimpl.support.errors import KVFlashError, token_ids

RENDERING_SECONDS = 1.0  # of CPU time, for the chat template
SPARE_CHARACTERS, CHARACTERS_PER_TOKEN = 1_000_000, 8  # prose has about 4


class TooLong(KVFlashError):
    """A prompt that leaves no room for an answer within max_ctx, or that the pool or the host cannot hold."""


class Prompt(NamedTuple):
    """A request's tokens, and where its parts end."""

    ids: list[int]
    asked: int  # the tokens before the template's opening of the reply
    question: int  # the last tokens, which get the lookahead
    system: int = 0  # the first tokens, which other conversations may share
    instructions: Sequence[tuple[int, int]] = ()  # where the system prompt and the tools are: no policy may lose them
    chat: bool = False
    first_turn: bool = True


@dataclass(frozen=True)
class Request:
    """All that decides an answer. `Reply` explains most of it."""

    prompt: Prompt
    sampling: dict[str, Any]
    stops: Sequence[str] = ()
    tools: Sequence[dict[str, Any]] = ()
    one_call: bool = False
    budget: int | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each chosen one


class Logprob(NamedTuple):
    """A token's log-probability under the model, before any penalty or temperature."""

    token: str
    logprob: float
    likeliest: list[tuple[str, float]]


@dataclass
class Report:
    """How a request went. The first fields are known once the prompt is read, and the others at the end."""

    prompt_tokens: int
    cached_tokens: int
    prefill_seconds: float
    logprobs: list[Logprob] = field(default_factory=list)  # grows with the answer
    ending: str | None = None
    stopped_at: str | None = None
    calls: Sequence[ToolCall] = ()
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    decode_seconds: float = 0.0
    accept_rate: float = 0.0
    paging: dict[str, Any] = field(default_factory=dict)

    def figures(self) -> dict[str, Any]:
        """The part of `usage` that is the same in every API."""
        speed = self.completion_tokens / self.decode_seconds if self.decode_seconds else 0.0
        times = {"prefill_ms": 1e3 * self.prefill_seconds, "decode_ms": 1e3 * self.decode_seconds}
        timings = {name: round(value, 1) for name, value in (times | {"decode_tokens_per_sec": speed}).items()}
        return {"timings": timings, "accept_rate": self.accept_rate, "paging": self.paging}


def _lacking(ids: list[int], fewer: list[int]) -> tuple[int, int]:
    """The start and stop of the part of `ids` that `fewer` does not have."""
    start = shared_length(ids, fewer)
    return start, len(ids) - shared_length(ids[start:][::-1], fewer[start:][::-1])


class Service:
    """Prompts can be made on any thread. `answer` is for the one that owns the context."""

    def __init__(self, engine: Engine, context: Context, conversations: int) -> None:
        self.engine, self.context, self._tokenizer = engine, context, engine.tokenizer
        self.sessions = Sessions(context, engine.tokenizer, engine.prefix_cache, conversations)

    def warm_up(self) -> None:
        """Kernels are compiled at their first use, which should not be a client's."""
        self.context.feed([0] * min(4, self.context.settings.max_ctx))
        list(self.context.generate(2, stop=[]))
        self.sessions.forget_live()

    def chat_prompt(self, messages: list[dict[str, Any]], begun: str = "", **variables: Any) -> Prompt:
        """`begun` is the start of the reply, if the caller has written one."""
        variables, tokenizer = self.engine.variables | variables, self._tokenizer
        self.check_size([messages, variables, begun])

        def encoded(turns: list[dict[str, Any]], **changes: Any) -> list[int]:
            with time_limit(RENDERING_SECONDS):
                text = tokenizer.render_tagged(turns, **variables | changes)
            self._check_text(untagged(text))
            return tokenizer.encode_tagged(text)

        def tokens_before(index: int) -> int:
            return split_question(ids, lambda words: encoded([*messages[:index], user_turn("", words)]))

        self._check_text(begun)
        ids, roles = encoded(messages), [message["role"] for message in messages]
        turn = max((index + 1 for index, role in enumerate(roles[:-1]) if role in ("assistant", "system")), default=0)
        systems = len(list(takewhile("system".__eq__, roles[:-1])))
        question, system = tokens_before(turn), tokens_before(systems)
        asked = shared_length(ids, encoded(messages, add_generation_prompt=False))

        instructions = [(0, system)] if systems or variables.get("tools") or self.engine.options.pin_system else []
        if instructions and self.engine.keeps_instructions:  # some templates move them to the last turn
            instructions += [_lacking(ids, encoded(messages[systems:]))] if systems else []
            instructions += [_lacking(ids, encoded(messages, tools=None))] if variables.get("tools") else []
        ids, first_turn = ids + tokenizer.encode(begun), not {"assistant", "tool"} & set(roles)
        return Prompt(ids, asked, max(len(ids) - question, 1), system, instructions, True, first_turn)

    def check_size(self, parts: object) -> None:
        """Refuse, without reading them, nested strings that are too long together. The template may drop some."""
        most = SPARE_CHARACTERS + CHARACTERS_PER_TOKEN * self.engine.longest_prompt
        if (size := sum(map(len, strings_in(parts)))) > most:
            raise TooLong(f"the request has {size:,} characters of text, and at this max-ctx the limit is {most:,}")

    def raw_prompt(self, prompt: str | list[int]) -> Prompt:
        if isinstance(prompt, str):
            self.check_size(prompt)
            self._check_text(prompt)
        ids = self._tokenizer.encode_raw(prompt) if isinstance(prompt, str) else prompt
        if not ids:
            raise KVFlashError("the prompt is empty")
        if len(ids) > self.engine.longest_prompt:
            self._check_length(ids)
        return Prompt(token_ids(ids, self.context.model.vocab_size), len(ids), len(ids))

    def check(self, prompt: Prompt) -> None:
        """Refuse now what would otherwise wait its turn only to fail."""
        if not (prompt.first_turn and self.engine.compresses(len(prompt.ids))):
            self._check_length(prompt.ids)
        if self.engine.options.pin_system and (shortage := self._pin_shortage(prompt)):
            raise KVFlashError(shortage)

    def answer(self, request: Request, pulse: Callable[[int], object]) -> Iterator[Report | str]:
        """The report, once the prompt is read; then the reply's pieces; then the report again, complete.

        `pulse` is called with the context's length after each batch and token. It may raise
        InterruptedError, to end the work. Any other failure costs this request's conversation, and no other.
        """
        prompt, started = request.prompt, time.perf_counter()
        whole = max((stop for _, stop in prompt.instructions), default=0)
        if prompt.first_turn and len(kept := self.engine.compressed(prompt.ids, whole)) < len(prompt.ids):
            self._check_length(kept)
            prompt = prompt._replace(ids=kept, asked=len(kept), system=min(prompt.system, whole))
        try:
            self.sessions.make_room(prompt.ids)
        except KVFlashError as error:
            raise TooLong(str(error)) from error
        try:
            yield from self._answer(request, prompt, pulse, started)
        except InterruptedError:
            raise
        except Exception:
            with suppress(Exception):  # if even this fails, the next request will say so
                self.sessions.forget_live()
            raise

    def _answer(
        self, request: Request, prompt: Prompt, pulse: Callable[[int], object], started: float
    ) -> Iterator[Report | str]:
        context, text = self.context, self.sessions.text_for(prompt.ids, prompt.asked)
        before = context.stats
        context.unpin()
        if shortage := self._pin_shortage(prompt):
            logging.getLogger("kvflash").warning("%s. For this request they compete with the rest", shortage)
        for start, stop in [] if shortage else self.engine.instruction_pins(prompt.instructions):
            context.pin(start, stop)
        # The same words in other tokens will not do: those that the context holds may be another client's.
        read = text.read(prompt.ids, prompt.question, pulse, prompt.system, respell=False).read
        yield (report := Report(len(prompt.ids), max(len(prompt.ids) - read, 0), time.perf_counter() - started))

        logits, started = None if request.logprobs is None else context.logits, time.perf_counter()

        def on_token(token: int) -> None:
            nonlocal logits
            if logits is not None:
                report.logprobs.append(self._logprob(logits, token, request.logprobs or 0))
                logits = context.logits
            pulse(len(context))

        options: dict[str, Any] = {"tools": request.tools, "one_call": request.one_call, "budget": request.budget}
        stops = self.engine.stops(request.stops)
        yield from (reply := Reply(context, request.sampling, stops, raw=not prompt.chat, on_token=on_token, **options))

        after, table = context.stats, context.page_table
        report.ending, report.stopped_at, report.calls = reply.ending, reply.stopped_at, reply.calls
        report.completion_tokens, report.reasoning_tokens = len(reply.tokens), reply.reasoning_tokens
        report.decode_seconds = time.perf_counter() - started
        report.accept_rate = (after.accepted - before.accepted) / max(after.guesses - before.guesses, 1)
        report.paging = {name: getattr(after, name) - getattr(before, name) for name in ("page_outs", "page_ins")}
        report.paging |= {"absent_chunks": table.chunks - len(table.block_of), "exact": context.settings.exact}
        report.paging["instructions_fit"] = not shortage
        yield report

    def _pin_shortage(self, prompt: Prompt) -> str | None:
        settings = self.context.settings
        pinned = pinned_chunks(self.engine.instruction_pins(prompt.instructions), settings)
        needed = smallest_pool(settings.sinks, settings.tail, pinned) * settings.chunk
        if settings.pool is None or needed <= settings.pool:
            return None
        return f"the system prompt and the tools stay resident only in a --pool of {needed:,} or more"

    def _logprob(self, logits: np.ndarray, token: int, count: int) -> Logprob:
        shifted = logits.astype(np.float64) - logits.max()
        logprobs, spell = shifted - np.log(np.exp(shifted).sum()), partial(self._tokenizer.decode, special=True)
        likeliest = sorted(np.argpartition(-logprobs, count)[:count].tolist(), key=lambda other: -logprobs[other])
        return Logprob(spell([token]), float(logprobs[token]), [(spell([t]), float(logprobs[t])) for t in likeliest])

    def _check_text(self, text: str) -> None:
        try:
            self._tokenizer.check_length(text, self.engine.longest_prompt)
        except KVFlashError as error:
            raise TooLong(str(error)) from error

    def _check_length(self, ids: list[int]) -> None:
        if len(ids) >= (limit := self.context.settings.max_ctx):
            raise TooLong(f"the prompt has {len(ids):,} tokens, which leaves no room within max-ctx, {limit:,}")
