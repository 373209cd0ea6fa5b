"""Answering one request after another over one model. It knows nothing of HTTP, or of any API's field names."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from llguidance import LLMatcher

from refimpl.app.planning.memory_plan import pinned_chunks
from refimpl.app.serving.calls.tools import Tool
from refimpl.app.serving.engine import Engine
from refimpl.app.serving.events import Event, Logprob, Report
from refimpl.app.serving.grammar import Grammar, is_constrained
from refimpl.app.serving.logprobs import logprob_of, scored, with_logprobs
from refimpl.app.serving.prompting import Prompt, Prompter, TooLong
from refimpl.app.serving.reply import Reply
from refimpl.app.serving.request import Chat, Request
from refimpl.app.serving.sessions import Sessions
from refimpl.app.serving.steering import Steering, Vocabulary
from refimpl.context import Context, Stats
from refimpl.paging.page_table import smallest_pool
from refimpl.support.errors import KVFlashError, token_ids

SCORED_AT_ONCE = 128  # of a prompt's tokens, as each has a row of logits
MOST_PROMPT_LOGPROBS = 300_000  # in one reply, the likeliest tokens' included

Pulse = Callable[[int], object]


class Prepared(NamedTuple):
    """A request that has been checked, with the work done that needs no context."""

    request: Request
    prompt: Prompt
    tools: Sequence[Tool] = ()
    matcher: LLMatcher | None = None


class Service:
    """`prepare` may run on any thread. `answer` and `read_ahead` are for the one that owns the context."""

    def __init__(self, engine: Engine, context: Context, conversations: int) -> None:
        self.engine, self.context, self._tokenizer = engine, context, engine.tokenizer
        self.prompter = Prompter(engine, context.settings.max_ctx)
        self.sessions = Sessions(context, engine.tokenizer, engine.prefix_cache, conversations)
        self._vocabulary = Vocabulary(engine.tokenizer, context.model.stop_ids)

    def warm_up(self) -> None:
        """Kernels are compiled and the vocabulary is indexed at their first use, which should not be a client's."""
        self.context.feed([0] * min(4, self.context.settings.max_ctx))
        list(self.context.generate(2, stop=[]))
        self.sessions.forget_live()
        with suppress(KVFlashError):  # a request that needs it will say so
            _ = self._vocabulary.tokens

    def prepare(self, requests: Sequence[Request]) -> list[Prepared]:
        """Refuse now what would otherwise wait its turn only to fail."""
        self.prompter.check_size([request.source for request in requests if isinstance(request.source, str)])
        prepared = [self._prepared(request) for request in requests]
        scoring = [(request.logprobs, prompt) for request, prompt, *_ in prepared if request.echo]
        if sum((1 + count) * len(prompt.ids) for count, prompt in scoring if count is not None) > MOST_PROMPT_LOGPROBS:
            raise KVFlashError(f"echo: the prompts' logprobs would have over {MOST_PROMPT_LOGPROBS:,} entries")
        return prepared

    def answer(self, prepared: Prepared, pulse: Pulse) -> Iterator[Event]:
        """The report, once the prompt is read; then the reply's pieces; then the report again, complete.

        `pulse` is called with the context's length after each batch and token. It may raise
        InterruptedError, to end the work. Any other failure costs this request's conversation, and no other.
        """
        prompt, started = prepared.prompt, time.perf_counter()
        whole = max((stop for _, stop in prompt.instructions), default=0)
        if self._compresses(prepared) and len(kept := self.engine.compressed(prompt.ids, whole)) < len(prompt.ids):
            self.prompter.check_length(len(kept))
            prompt = prompt._replace(ids=kept, asked=len(kept), system=min(prompt.system, whole))
        with self._room_for(prompt):
            yield from self._answer(prepared._replace(prompt=prompt), pulse, started)

    def read_ahead(self, answered: Prepared, pulse: Pulse) -> None:
        """Many templates drop a tool loop's reasoning once the user speaks again. Read that history in the meantime.

        It goes into a copy of the conversation, and ends where a batch would end anyway. So it changes no bit.
        """
        chat, batch = answered.request.source, self.context.settings.batch_positions
        if not isinstance(chat, Chat) or not any("tool_calls" in message for message in chat.messages):
            return
        prompt, asked = self.prompter.next_turn(chat), answered.prompt.asked
        ids = prompt.ids[: min(len(prompt.ids), self.context.settings.max_ctx) // batch * batch]
        if prompt.ids[:asked] != answered.prompt.ids[:asked] and self.sessions.reach(ids) + batch < len(ids):
            with self._room_for(prompt := prompt._replace(ids=ids, asked=len(ids), question=0)):
                self._read(prompt, pulse)

    def _prepared(self, request: Request) -> Prepared:
        source = request.source
        prepared = Prepared(
            request, self.prompter.chat(source) if isinstance(source, Chat) else self.prompter.raw(source)
        )
        if not self._compresses(prepared):
            self.prompter.check_length(len(prepared.prompt.ids))
        if self.engine.options.pin_system and (shortage := self._pin_shortage(prepared.prompt)):
            raise KVFlashError(shortage)
        try:
            token_ids(request.logit_bias, self.context.model.vocab_size)
        except KVFlashError as error:
            raise KVFlashError(f"logit_bias: {error}") from error
        if request.logprobs is not None:
            _ = self._vocabulary.tokens
        if isinstance(source, Chat) and is_constrained(source):
            grammar = Grammar(source, self._tokenizer, prepared.prompt.ids)
            return prepared._replace(tools=grammar.tools, matcher=self._vocabulary.matcher(grammar.lark))
        return prepared._replace(tools=source.tools) if isinstance(source, Chat) else prepared

    def _compresses(self, prepared: Prepared) -> bool:
        prompt = prepared.prompt
        return prompt.first_turn and not prepared.request.echo and self.engine.compresses(len(prompt.ids))

    @contextmanager
    def _room_for(self, prompt: Prompt) -> Iterator[None]:
        """Around any work on the context."""
        try:
            self.sessions.make_room(prompt.ids)
        except KVFlashError as error:
            raise TooLong(str(error)) from error
        try:
            yield
        except InterruptedError:
            raise
        except Exception:
            with suppress(Exception):  # if even this fails, the next request will say so
                self.sessions.forget_live()
            raise

    def _answer(self, prepared: Prepared, pulse: Pulse, started: float) -> Iterator[Event]:
        (request, prompt, *_), context = prepared, self.context
        if request.echo and request.logprobs is not None:
            self.sessions.text_for([], 0)
            before, read = context.stats, len(prompt.ids)
            echoed = self._score(prompt.ids, request.logprobs, pulse)
        else:
            (before, read), echoed = self._read(prompt, pulse), []
        yield (report := Report(len(prompt.ids), max(len(prompt.ids) - read, 0), time.perf_counter() - started))
        if request.echo:
            text = request.source if isinstance(request.source, str) else self._tokenizer.decode(prompt.ids, True)
            yield scored(text, echoed)

        started, written = time.perf_counter(), dict[int, Logprob]()
        reply = self._reply(prepared, written, pulse)
        yield from reply if request.logprobs is None else with_logprobs(reply, written, every_token=request.echo)

        after, table, report = context.stats, context.page_table, replace(report)
        report.ending, report.stopped_at, report.calls = reply.ending, reply.stopped_at, reply.calls
        report.completion_tokens, report.reasoning_tokens = len(reply.tokens), reply.reasoning_tokens
        report.decode_seconds = time.perf_counter() - started
        report.accept_rate = (after.accepted - before.accepted) / max(after.guesses - before.guesses, 1)
        report.paging = {name: getattr(after, name) - getattr(before, name) for name in ("page_outs", "page_ins")}
        report.paging |= {"absent_chunks": table.chunks - len(table.block_of), "exact": context.settings.exact}
        report.paging["instructions_fit"] = not self._pin_shortage(prompt)
        yield report

    def _read(self, prompt: Prompt, pulse: Pulse) -> tuple[Stats, int]:
        """Bring in the prompt's conversation and read what is new. Gives the statistics before that, and the tokens."""
        context, fork = self.context, self.sessions.fork_in(prompt.ids, prompt.system)
        text = self.sessions.text_for(prompt.ids, prompt.asked)
        before = context.stats
        context.unpin()
        if shortage := self._pin_shortage(prompt):
            logging.getLogger("kvflash").warning("%s. For this request they compete with the rest", shortage)
        for start, stop in [] if shortage else self.engine.instruction_pins(prompt.instructions):
            context.pin(start, stop)
        # The same words in other tokens will not do: those that the context holds may be another client's.
        return before, text.read(prompt.ids, prompt.question, pulse, prompt.system, respell=False, fork=fork).read

    def _score(self, ids: list[int], count: int, pulse: Pulse) -> list[Logprob]:
        """Read a prompt into the empty context, and give each token's logprob. The cache keeps no logits to reuse."""
        spell = self._vocabulary.spell
        entries = [Logprob(spell(ids[0]), None)]
        for start in range(0, len(ids), SCORED_AT_ONCE):
            rows = self.context.feed(ids[start : start + SCORED_AT_ONCE], all_logits=True, progress=pulse)
            following = ids[start + 1 : start + 1 + SCORED_AT_ONCE]
            entries += [logprob_of(row, token, count, spell) for row, token in zip(rows, following, strict=False)]
        return entries

    def _reply(self, prepared: Prepared, written: dict[int, Logprob], pulse: Pulse) -> Reply:
        """If they are wanted, each token's logprob goes into `written`, by its position."""
        request, context = prepared.request, self.context
        logits = None if request.logprobs is None else context.logits

        def on_token(token: int) -> None:
            nonlocal logits
            if logits is not None:
                written[len(context) - 1] = logprob_of(logits, token, request.logprobs or 0, self._vocabulary.spell)
                logits = context.logits
            pulse(len(context))

        steering, chat = Steering(context, request, prepared.matcher), request.source
        sampling = request.sampling | {"constrain": steering if steering.is_needed else None}
        options: dict[str, Any] = {"raw": True}
        if isinstance(chat, Chat):
            options = {"tools": prepared.tools, "one_call": chat.one_call, "budget": chat.budget}
        return Reply(context, sampling, self.engine.stops(request.stops), on_token=on_token, **options)

    def _pin_shortage(self, prompt: Prompt) -> str | None:
        settings = self.context.settings
        pinned = pinned_chunks(self.engine.instruction_pins(prompt.instructions), settings)
        needed = smallest_pool(settings.sinks, settings.tail, pinned) * settings.chunk
        if settings.pool is None or needed <= settings.pool:
            return None
        return f"the system prompt and the tools stay resident only in a --pool of {needed:,} or more"
