"""What a client asks for, in the same words whichever API it speaks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from refimpl.app.serving.calls.tools import Tool


class Schema(NamedTuple):
    """A JSON schema, and where in the request it stands."""

    schema: dict[str, Any]
    place: str


@dataclass(frozen=True)
class Chat:
    """A conversation, and the shape that its next answer must have."""

    messages: list[dict[str, Any]]  # as chat templates take them, which is OpenAI's shape
    variables: dict[str, Any] = field(default_factory=dict)  # the template's switches
    tools: Sequence[Tool] = ()
    must_call: bool | str = False  # any tool, or the one of this name
    one_call: bool = False
    format: Schema | None = None  # of the answer's text
    begun: str = ""  # the start of the answer, if the client has written one
    budget: int | None = None  # tokens of reasoning


@dataclass(frozen=True)
class Request:
    """All that decides an answer."""

    source: Chat | str | list[int]  # or a prompt that is continued as it stands
    sampling: dict[str, Any]  # arguments for `Context.generate`
    stops: Sequence[str] = ()
    min_p: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each chosen one
    echo: bool = False  # the answer starts with the prompt
