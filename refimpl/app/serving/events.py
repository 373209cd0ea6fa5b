"""What an answer is made of, in the order in which it is written. Every API's reply is made from these events."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Logprob(NamedTuple):
    """A token's log-probability under the model, before any penalty, constraint or temperature."""

    spelling: bytes  # which may be part of a character
    logprob: float | None  # a prompt's first token has none
    likeliest: Sequence["Logprob"] = ()

    @property
    def token(self) -> str:
        return self.spelling.decode(errors="replace")


class Reasoning(str):
    """A piece of the model's thinking, which is not part of its answer."""


class Text(str):
    """A piece of the answer."""

    span = 0, 0  # where it lies in all that the model wrote, in characters
    logprobs: Sequence[Logprob] = ()  # if they were asked for. Together they spell this piece


class CallStart(str):
    """A tool's name. `Arguments` follow, and then a `ToolCall`, unless the call is cut off or `Withdrawn`."""


class Arguments(str):
    """A piece of a call's arguments. The pieces join to valid JSON only if the call is sound."""


class ToolCall(NamedTuple):
    """A whole, sound request that the caller run one of its tools."""

    name: str
    arguments: str  # a JSON object


class Withdrawn:
    """The call that was started has turned out to be garbled. Its markup follows, as text."""


@dataclass
class Report:
    """How a request went. It comes twice: once the prompt is read, and again, with an `ending`, after the answer."""

    prompt_tokens: int
    cached_tokens: int
    prefill_seconds: float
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


Piece = Reasoning | Text | CallStart | Arguments | ToolCall | Withdrawn
Event = Piece | Report
