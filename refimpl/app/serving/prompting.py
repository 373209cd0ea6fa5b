"""From a request to its prompt's tokens, within the server's limits. This may run on any thread."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from refimpl.app.serving.engine import Engine
from refimpl.app.serving.history import ASSISTANT, USER, History
from refimpl.app.serving.request import Chat
from refimpl.checkpoints.chat_template import time_limit
from refimpl.checkpoints.markers import untagged
from refimpl.checkpoints.tokenizer import shared_length, strings_in
from refimpl.prompts import split_question, user_turn
from refimpl.support.errors import KVFlashError, token_ids

RENDERING_SECONDS = 1.0  # of CPU time, for the chat template
SPARE_CHARACTERS, CHARACTERS_PER_TOKEN = 1_000_000, 8  # prose has about 4
COUNTED_AT_ONCE = re.compile(r".{1,200000}(?:.{0,50000}?\w(?= \w)|.{0,50000})", re.DOTALL)  # ends between two words


class TooLong(KVFlashError):
    """A prompt that leaves no room for an answer, or that the host cannot hold. Clients look for these words."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"prompt is too long: {reason}")


class Prompt(NamedTuple):
    """A request's tokens, and where its parts end."""

    ids: list[int]
    asked: int  # the tokens before the template's opening of the reply
    question: int  # the last tokens, which get the lookahead
    system: int = 0  # the first tokens, which other conversations may share
    instructions: Sequence[tuple[int, int]] = ()  # where the system prompt and the tools are: no policy may lose them
    first_turn: bool = True


def _lacking(ids: list[int], fewer: list[int]) -> tuple[int, int]:
    """The start and stop of the part of `ids` that `fewer` does not have."""
    start = shared_length(ids, fewer)
    return start, len(ids) - shared_length(ids[start:][::-1], fewer[start:][::-1])


class Prompter:
    def __init__(self, engine: Engine, max_ctx: int) -> None:
        self._engine, self._tokenizer, self._max_ctx = engine, engine.tokenizer, max_ctx
        self._history = History(engine.tokenizer)

    def chat(self, chat: Chat) -> Prompt:
        messages, variables = self._for_template(chat)
        self.check_size([messages, variables, chat.begun])

        def encoded(turns: list[dict[str, Any]], **changes: Any) -> list[int]:
            text = self._rendered(turns, variables | changes)
            self._check_text(untagged(text))
            return self._tokenizer.encode_tagged(text)

        def tokens_before(index: int) -> int:
            return split_question(ids, lambda words: encoded([*messages[:index], user_turn("", words)]))

        self._check_text(chat.begun)
        ids, roles = encoded(messages), [message["role"] for message in messages]
        if (without_tools := encoded(messages, tools=None) if variables.get("tools") else None) == ids:
            raise KVFlashError("tools: this model's chat template leaves them out, so it would never see them")
        turn = max((index + 1 for index, role in enumerate(roles[:-1]) if role in ("assistant", "system")), default=0)
        systems = len(list(takewhile("system".__eq__, roles[:-1])))
        question, system = tokens_before(turn), tokens_before(systems)
        asked = shared_length(ids, encoded(messages, add_generation_prompt=False))

        instructions = [(0, system)] if systems or without_tools or self._engine.options.pin_system else []
        if instructions and self._engine.keeps_instructions:  # some templates move them to the last turn
            instructions += [_lacking(ids, encoded(messages[systems:]))] if systems else []
            instructions += [_lacking(ids, without_tools)] if without_tools else []
        ids, first_turn = ids + self._tokenizer.encode(chat.begun), not {"assistant", "tool"} & set(roles)
        return Prompt(ids, asked, max(len(ids) - question, 1), system, instructions, first_turn)

    def next_turn(self, chat: Chat) -> Prompt:
        """What the user's next turn will start with, whatever the answer and the next question are."""
        one, other = (
            self.chat(replace(chat, messages=[*chat.messages, ASSISTANT | {"content": answer}, USER], begun=""))
            for answer in "a7"
        )
        return one._replace(ids=one.ids[: shared_length(one.ids, other.ids)])

    def count(self, chat: Chat) -> int:
        """The prompt's tokens, however many. It is encoded in slices, to bound the memory."""
        text, encode = self._rendered(*self._for_template(chat)) + chat.begun, self._tokenizer.encode_tagged
        bos = len(encode(""))  # which only the first slice needs
        return bos + sum(len(encode(part[0])) - bos for part in COUNTED_AT_ONCE.finditer(text))

    def raw(self, prompt: str | list[int]) -> Prompt:
        if isinstance(prompt, str):
            self._check_text(prompt)
        ids = self._tokenizer.encode_raw(prompt) if isinstance(prompt, str) else prompt
        if not ids:
            raise KVFlashError("the prompt is empty")
        if len(ids) > self._engine.longest_prompt:
            self.check_length(len(ids))
        return Prompt(token_ids(ids, self._engine.model.vocab_size), len(ids), len(ids))

    def check_size(self, parts: object) -> None:
        """Refuse, without reading them, nested strings that are too long together. The template may drop some."""
        most = SPARE_CHARACTERS + CHARACTERS_PER_TOKEN * self._engine.longest_prompt
        if (size := sum(map(len, strings_in(parts)))) > most:
            raise TooLong(f"the request has {size:,} characters of text, and at this max-ctx the limit is {most:,}")

    def check_length(self, tokens: int, note: str = "") -> None:
        if tokens >= self._max_ctx:
            raise TooLong(f"{tokens} tokens > {self._max_ctx - 1} maximum{note}; max-ctx must leave room for an answer")

    def _check_text(self, text: str) -> None:
        if about := self._tokenizer.excess_length(text, self._engine.longest_prompt):
            self.check_length(about, ", by an estimate")

    def _for_template(self, chat: Chat) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        tools = [tool.for_template() for tool in chat.tools if tool.listed]
        variables = self._engine.variables | chat.variables | ({"tools": tools} if tools else {})
        return self._history.fitted(chat.messages), variables

    def _rendered(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        with time_limit(RENDERING_SECONDS):
            return self._tokenizer.render_tagged(messages, **variables)
