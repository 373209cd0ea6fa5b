"""An answer as a list of parts: reasoning, text and calls. Each API dresses the same parts in its own words."""

import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from refimpl.app.server.refusals import Refusal
from refimpl.app.serving.events import (
    Arguments,
    CallStart,
    Event,
    Logprob,
    Reasoning,
    Report,
    Text,
    ToolCall,
    Withdrawn,
)

Kind = Literal["reasoning", "text", "call"]


class Quiet:
    """Nothing has happened for a while, so a stream should show that it is alive."""


@dataclass(eq=False)
class Part:
    kind: Kind
    index: int
    name: str = ""  # of a call's tool
    text: str = ""  # so far; of a call, its arguments
    logprobs: list[Logprob] = field(default_factory=list)
    is_sound: bool = True  # false for a call that is not whole
    id: str = field(default_factory=lambda: secrets.token_hex(12))


class Step(NamedTuple):
    """A part opens, grows by a piece, or closes."""

    what: Literal["open", "grow", "close"]
    part: Part
    piece: str = ""


class Answer(NamedTuple):
    parts: list[Part]
    report: Report

    def text(self, kind: Kind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)


Steps = AsyncIterator[Step | Report | Quiet]


async def steps(events: AsyncIterator[Event | Quiet], is_streamed: bool) -> Steps:
    """One part is open at a time, and the last closes before its answer's final report."""
    part, count = None, 0
    async for event in events:
        if isinstance(event, Withdrawn) and is_streamed:  # some clients would run the half of it that they have
            raise Refusal(500, "the model garbled a tool call after the start of it had been sent")
        kind = "reasoning" if isinstance(event, Reasoning) else "text" if isinstance(event, Text) else None
        if part and not (isinstance(event, Arguments | Quiet) or kind == part.kind):
            part.is_sound = part.kind != "call" or isinstance(event, ToolCall)
            yield Step("close", part)
            part = None
        if isinstance(event, Report | Quiet):
            yield event
        elif isinstance(event, CallStart):
            yield Step("open", part := Part("call", count, name=str(event)))
            count += 1
        elif isinstance(event, str):
            if part is None:
                yield Step("open", part := Part("reasoning" if kind == "reasoning" else "text", count))
                count += 1
            part.text += event
            part.logprobs += logprobs_of(event)
            yield Step("grow", part, event)


def logprobs_of(piece: str) -> list[Logprob]:
    return list(piece.logprobs) if isinstance(piece, Text) else []


async def answers(all_steps: Steps) -> list[Answer]:
    """One for each prompt, without the calls that are not whole."""
    done, parts = [], []
    async for step in all_steps:
        if isinstance(step, Step) and step.what == "close" and step.part.is_sound:
            parts.append(step.part)
        elif isinstance(step, Report) and step.ending:
            done.append(Answer(parts, step))
            parts = []
    return done
